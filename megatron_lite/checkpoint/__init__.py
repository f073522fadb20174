"""Checkpoints that any parallel layout can load, and that no kill can leave half written.

Start with `format.py`, which says what a checkpoint holds. `save.py` writes one, `reading.py` opens
and verifies one, and `load.py` reshards its tensors. `folder.py` lists a run's checkpoints, and
`owned.py` adds and deletes them.
"""
