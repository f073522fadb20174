"""The command line: Megatron's flags, their parser, and their translation into plain options.

Each flag is declared once, as a field of a frozen dataclass in `flags/`; `flag.py` shows how.
`parser.py` reads a command line against those declarations. Nothing here imports torch, so
`--help` and a mistyped flag are answered at once.
"""
