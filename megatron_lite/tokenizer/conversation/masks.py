"""Which turns of a conversation are in the loss, by the keys that other trainers have for that."""

from collections.abc import Sequence

from megatron_lite.tokenizer.base import UnencodableText
from megatron_lite.tokenizer.conversation.keys import refusal
from megatron_lite.tokenizer.conversation.messages import Message
from megatron_lite.tokenizer.conversation.values import is_blank

# For each key, the value that puts a turn in the loss. That of "mask" differs between trainers.
_IN_LOSS_AT = {
    "weight": True,
    "train": True,
    "training": True,
    "trainable": True,
    "learn": True,
    "loss": True,
    "loss_mask": True,
    "step_loss_mask": True,
    "masked": False,
}
MASK_KEYS = (*_IN_LOSS_AT, "mask")
_OF_ANSWERS_ALONE = ("weight", "step_loss_mask")  # their trainers read them on no other turn
_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


def truth_of(value: object) -> bool | None:
    """Read 0 or 1, or false or true, also from text. Returns None for any other value."""
    return _TRUTH.get(str(value).strip().lower())


def turns_in_loss(messages: Sequence[Message]) -> list[bool]:
    """For each message, whether it is the assistant's and no key takes it out of the loss."""
    in_loss_at = _IN_LOSS_AT | _meaning_of_mask(messages)
    return [
        _is_in_loss(message, f"message {number}", in_loss_at)
        for number, message in enumerate(messages, 1)
    ]


def _meaning_of_mask(messages: Sequence[Message]) -> dict[str, bool]:
    """The value of "mask" that puts a turn in the loss, if the user's turns all have the other."""
    of_user = {truth_of(message.get("mask")) for message in messages if message["role"] == "user"}
    if of_user in ({True}, {False}):
        return {"mask": not of_user.pop()}
    return {}


def _is_in_loss(message: Message, name: str, in_loss_at: dict[str, bool]) -> bool:
    says = {}
    for key in message:
        if key not in MASK_KEYS or is_blank(message[key]):
            continue
        if key not in in_loss_at:
            raise refusal(name, key, "trainers differ on which value counts, so call it 'weight'")
        truth = truth_of(message[key])
        if truth is None:
            raise refusal(name, key, f"it is {message[key]!r:.40}, and only 0 and 1 can be used")
        says[key] = truth == in_loss_at[key]

    if message["role"] != "assistant":
        for key, is_in_loss in says.items():
            if is_in_loss and key not in _OF_ANSWERS_ALONE:
                raise refusal(name, key, "the loss is only ever on the assistant's turns")
        return False
    if len(set(says.values())) > 1:
        raise UnencodableText(f"{name} has the keys {' and '.join(says)}, and they disagree")
    return all(says.values())
