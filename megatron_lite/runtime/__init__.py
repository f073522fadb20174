"""The process: its device and allocator, joining the other ranks, and when to stop."""
