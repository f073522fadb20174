"""The command-line tools. Each is a module or folder with its own flags and a `main`."""
