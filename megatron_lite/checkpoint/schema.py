"""The keys, types and ranges of a manifest in the current format, which msgspec checks.

A manifest is checked when it is written and when it is read. So a field that is renamed in the code
fails at the first save, and stored checkpoints then need a step in `migrations/`.
"""

import re
import sys
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta

from megatron_lite import limits

Count = Annotated[int, Meta(ge=0, le=limits.COUNT)]
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]  # refuses NaN too

_MESSAGE_LENGTH = 200  # of a message that may quote a hostile file
_MISSING_KEY = re.compile(r"Object missing required field `(\w+)`")  # msgspec's words

# The values that each of the schedule's styles may take.
_STYLES = {
    "lr_decay_style": ("WSD", "constant", "cosine", "inverse-square-root", "linear"),
    "lr_wsd_decay_style": ("cosine", "exponential", "linear", "minus_sqrt"),
    "weight_decay_incr_style": ("constant", "cosine", "linear"),
}


class InvalidManifest(ValueError):
    """A manifest does not follow the format. The message says where."""


class StoredLossScale(TypedDict):
    """The state of fp16's dynamic loss scaling."""

    value: Finite
    good_steps: Finite
    overflows: Finite


class StoredProgress(TypedDict):
    """How far a run has come, in steps and in samples."""

    iteration: Count
    optimizer_steps: Count
    consumed_samples: Count
    consumed_valid_samples: Count
    schedule_samples: Count
    schedule_batch_size: Count
    loss_scale: StoredLossScale | None


class StoredSchedule(TypedDict):
    """The schedules of the learning rate and the weight decay: the fields of optim's `Schedule`."""

    lr: Finite
    min_lr: Finite
    lr_warmup_init: Finite
    decoupled_lr: Finite
    decoupled_min_lr: Finite
    train_samples: Finite
    lr_warmup_samples: Finite
    lr_decay_samples: Finite
    lr_wsd_decay_samples: Finite
    weight_decay: Finite
    end_weight_decay: Finite
    # These are checked against `_STYLES`, so that the message can list the choices.
    lr_decay_style: object
    lr_wsd_decay_style: object
    weight_decay_incr_style: object


class StoredShare(TypedDict):
    """One dataset's part in a phase, and the position in it: the fields of data's `Share`."""

    name: str
    fingerprint: str
    first: Count
    last: Count
    tokens: Count
    weight: Finite
    planned: Count
    used: Count
    taken: Count


class StoredReadOptions(TypedDict):
    """How a phase read its files: the fields of data's `ReadOptions`."""

    kind: str
    token_bits: Literal[0, 8, 16, 32, 64]
    sft: bool
    unpacked: bool


class _OptionalInPhase(TypedDict, total=False):
    """The keys that a phase of the data may lack."""

    cycle: tuple[Count, Count, Count, Count]  # data's `Cycle`, for a cyclic order


class StoredPhase(_OptionalInPhase):
    """What fixes one split's samples in one phase of training: the fields of data's `Plan`."""

    seed: Count
    seq_length: Count
    bounds: tuple[Finite, Finite, Finite, Finite] | None
    sources: list[StoredShare]
    options: StoredReadOptions
    once: bool
    iteration: Count
    begins: Count
    ends: Count


# Each is the first iteration, the first sample and the batch size of steps with one batch size.
Stretches = list[tuple[Count, Count, Count]]


class StoredCustomData(TypedDict):
    """The state of the datasets that a recipe supplies."""

    stretches: Stretches
    custom: str  # the fingerprint of the training split


class _OptionalInRecipe(TypedDict, total=False):
    """The keys that a recipe's record may lack."""

    has_only_adapters: bool  # which an export can merge into the usual model


class StoredRecipe(_OptionalInRecipe):
    """Which recipe a run was trained with. Its code is never stored."""

    name: str
    crc32: str
    changes_model: bool


class StoredRollback(TypedDict):
    """One automatic rollback after a loss spike, and the batches that it skips."""

    iteration: Count
    went_to: Count
    skipped: list[Count]


class StoredHealth(TypedDict):
    """The recent losses and gradient norms, by which a run detects a spike."""

    losses: list[Finite]
    norms: list[Finite]
    best: Finite | None
    last_batch: Count | None
    good: Count | None
    on_trial: Count | None
    rollbacks: list[StoredRollback]


class StoredFlags(TypedDict, total=False):
    """The flags whose stored values are used without being parsed again. Others may be present."""

    global_batch_size: Count
    seq_length: Count
    seed: Count
    teacher_step: Count
    save_retain_interval: Count
    iterations_to_skip: list[Count]
    phase_transition_iterations: list[str]
    mtp_loss_mean: Literal["global", "microbatch"]
    init_method_std: Finite
    hidden_dropout: Finite
    attention_dropout: Finite
    freeze: list[str]
    lr_scale: list[str]


# One shard of a tensor: the file that holds it, its start in the global tensor, and its shape.
StoredBox = tuple[str, list[Count], list[Count]]


class StoredTensor(TypedDict):
    """One global tensor, and the shards that tile it."""

    shape: list[Count]
    rule: str | None  # the update rule's name; None for a buffer or a frozen parameter
    states: list[str]  # "weight", and the optimizer's states, which all have the same boxes
    boxes: list[StoredBox]


class _Uploaded(TypedDict, total=False):
    """What only a file that was saved to a store has."""

    etag: str  # the store's tag of its content, as uploaded


class StoredFile(_Uploaded):
    """The size and checksum of one file of a checkpoint."""

    bytes: Count
    crc32: str


class StoredManifest(TypedDict):
    """The sections of `manifest.json` that follow its checksum, format and version."""

    progress: StoredProgress
    model: dict[str, Any]  # a `ModelSpec`, which is checked as it is decoded
    schedule: StoredSchedule
    data: dict[str, Any]  # see `_validate_data`
    tokenizer: dict[str, Any]  # which the tokenizer checks as it is restored
    flags: dict[str, Any]  # see `StoredFlags`
    origin: dict[str, Any]
    recipe: StoredRecipe | None
    has_optimizer_states: bool
    run: str
    health: StoredHealth
    tensors: dict[str, StoredTensor]
    files: dict[str, StoredFile]


def validate(sections: dict[str, Any]) -> None:
    """Raise `InvalidManifest` unless a manifest's parsed JSON has the right keys, types and ranges.

    The converted values are thrown away. The caller keeps its own, with the keys in their stored
    order, on which the digests of `lineage.py` depend.
    """
    _require_exactly(sections, StoredManifest, "manifest")
    convert(sections["flags"], StoredFlags, "manifest.flags")
    _validate_data(sections["data"])
    for name, choices in _STYLES.items():
        if sections["schedule"][name] not in choices:
            raise InvalidManifest(f"manifest.schedule.{name} is not one of {', '.join(choices)}")


def convert(value: object, kind: Any, place: str) -> Any:
    """Convert parsed JSON to the type `kind`, or raise `InvalidManifest`, naming the `place`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        fault, _, path = str(error).partition(" - at `$")
        place += path.removesuffix("`")
        missing = _MISSING_KEY.fullmatch(fault)
        if missing:
            raise InvalidManifest(f"{place:.{_MESSAGE_LENGTH}}.{missing[1]} is missing") from None
        raise InvalidManifest(f"{place:.{_MESSAGE_LENGTH}}: {fault:.{_MESSAGE_LENGTH}}") from None


def _validate_data(data: dict[str, Any]) -> None:
    """Check the data's state: a recipe's fingerprint, or else a list of phases for each split."""
    if isinstance(data.get("custom"), str):
        _require_exactly(data, StoredCustomData, "manifest.data")
        return
    splits = dict(data)
    convert(splits.pop("stretches", None), Stretches, "manifest.data.stretches")
    for name, phases in splits.items():
        _require_exactly(phases, list[StoredPhase], f"manifest.data.{name}")


def _require_exactly(value: object, kind: Any, place: str) -> None:
    """Check that `value` has the type `kind`, and no key that the type lacks."""
    _refuse_dropped_keys(value, convert(value, kind, place), place)


def _refuse_dropped_keys(given: Any, converted: Any, place: str) -> None:
    """Refuse the keys that a TypedDict does not declare, which msgspec drops in silence."""
    if converted is given:  # an untyped value, which may nest to any depth
        return
    if isinstance(converted, dict):
        for key, value in given.items():
            inner_place = f"{place}.{key}"
            if key not in converted:
                raise InvalidManifest(f"{inner_place:.{_MESSAGE_LENGTH}} is unknown")
            _refuse_dropped_keys(value, converted[key], inner_place)
    elif isinstance(converted, list):
        for value, converted_value in zip(given, converted, strict=True):
            _refuse_dropped_keys(value, converted_value, place)
