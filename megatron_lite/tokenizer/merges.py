"""Detecting a truncated merges.txt, with which a BPE still encodes any text, but to other ids."""

from collections.abc import Mapping

from megatron_lite.files import decode
from megatron_lite.limits import parse_json
from megatron_lite.messages import UserError

# A token that was added by hand may happen to be two others joined.
_MOST_ADDED_BY_HAND = 8


class TruncatedMerges(UserError):
    """A merges.txt lacks merges that its vocabulary needs."""


def require_complete_merges(files: Mapping[str, bytes], name: object) -> None:
    """Refuse a merges.txt that stops before the vocab.json beside it does.

    The sign of that is a token that no merge makes, though two tokens that are made spell it.
    """
    ids: dict[str, int] = parse_json(files["vocab.json"])
    lines = decode(files["merges.txt"], "replace").splitlines()
    made = {"".join(line.split()) for line in lines} & ids.keys()
    made |= {token for token in ids if len(token) == 1}  # the bytes, which need no merge
    lost = [token for token in ids.keys() - made if _joins_two_of(token, made)]
    # Ids mostly follow the order of the merges, and then the loss of even one shows.
    next_id = max((ids[token] for token in made), default=-1) + 1
    if len(lost) > _MOST_ADDED_BY_HAND or any(ids[token] == next_id for token in lost):
        first = min(lost, key=ids.__getitem__)
        raise TruncatedMerges(
            f"{name} is cut short, so text would get other ids: no merge makes {first!r}, which "
            f"is token {ids[first]:,} of its vocabulary; copy it again"
        )


def _joins_two_of(token: str, parts: set[str]) -> bool:
    """Whether a token is the concatenation of two of `parts`."""
    return any(token[:cut] in parts and token[cut:] in parts for cut in range(1, len(token)))
