"""The help of `--overwrite`, which every tool that writes files takes. See `outputs.py`."""

OVERWRITE = "replace files that this tool did not write from the same input; never the input itself"
