"""The read options of a data phase in formats 1 and 2, which packed them into one string."""

_TOKEN_BITS = (8, 16, 32, 64)  # the widths of a token id that those formats could state


def unpack_read_options(packed: str) -> dict[str, str | int | bool]:
    """The fields of format 3's "options", from a stored "kind" such as "indexed 32 sft"."""
    kind, *words = packed.split(" ")
    stated_bits = [bits for bits in _TOKEN_BITS if str(bits) in words]
    return {
        "kind": kind,
        "token_bits": stated_bits[0] if stated_bits else 0,
        "sft": "sft" in words,
        "unpacked": "unpacked" in words,
    }
