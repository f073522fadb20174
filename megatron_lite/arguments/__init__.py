"""From a command line to settings. Nothing here imports torch, so mistakes answer at once."""
