"""Each flag, declared once in a frozen dataclass, and the parser. Nothing here imports torch."""
