"""A reader for each format of corpus: plain text, JSON, CSV or TSV, Excel, and Parquet or Arrow.

Each yields records one at a time, in bounded memory. A broken record becomes a `BadRecord` if
reading can go on after it, and raises `UserError` if not.
"""
