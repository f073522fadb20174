"""Reading a corpus of raw text or conversations, for the tools that tokenize or score it.

`sources.py` finds the files that the flags name, `file_source.py` turns each into records through
`formats/`, `batches.py` groups the records' texts, and `reporting.py` reports faults in order.
"""
