"""A rank's process: its launcher, its device, joining the other ranks, failing and stopping."""
