"""Reading a corpus of raw text or conversations, for the tools that tokenize or score it.

`sources.py` finds the files that the flags name, `compression.py` and `formats/` turn each file
into records, `batches.py` groups the records' texts, and `reporting.py` reports faults in order.
"""
