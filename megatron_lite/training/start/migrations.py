"""What a run that release 989b845 or ef12454 saved needs, in order to go on with its own curve.

The checkpoint's format is migrated as it is read. These functions cover the rest: the places where
such a run's flags meant something else, or where it recorded too little.
"""

from collections.abc import Sequence
from typing import Any

from megatron_lite.arguments.flag import dashed
from megatron_lite.arguments.flags.optimizer import ScheduleConfig
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.arguments.schedule import schedule_of
from megatron_lite.checkpoint.format import Manifest
from megatron_lite.messages import log
from megatron_lite.optim.schedule import Schedule
from megatron_lite.tokenizer.merges import TruncatedMerges

# Faults in a tokenizer's files that those releases accepted. A run that began with such files goes
# on with the tokenizer in its checkpoint.
ACCEPTED_TOKENIZER_FAULTS = (TruncatedMerges,)


def without_ignored_flags(
    manifest: Manifest, given: dict[str, Any], *, continues_run: bool
) -> dict[str, Any]:
    """Drop the flags that release 989b845 accepted with no effect, from a run that began so.

    Its script may still have them, and they would change its model or its curve. No checkpoint of
    such a run records the two that change the model, whichever release wrote it.
    """
    is_of_first_release = not manifest.run
    names = []
    if continues_run or is_of_first_release:
        names += ["use_te_activation_func", "padded_vocab_size"]
    if continues_run and is_of_first_release:
        names.append("result_rejected_tracker_filename")
    ignored = [name for name in names if name in given and name not in manifest.flags]
    if ignored:
        options = " ".join(map(dashed, ignored))
        log.warning("these flags have no effect in a run that began without: %s", options)
    return {name: value for name, value in given.items() if name not in ignored}


def mtp_loss_mean(manifest: Manifest) -> str:
    """A saved run's --mtp-loss-mean. With no record, it took the mean over each microbatch."""
    return manifest.flags.get("mtp_loss_mean", "microbatch")


def has_unrecorded_bos(manifest: Manifest) -> bool:
    """Whether a saved run's model saw start tokens, though its tokenizer's settings do not say so.

    That is assumed of a run that began from a Hugging Face model.
    """
    return "init_from_hf" in manifest.flags


def began_with_transitions(manifest: Manifest, words: Sequence[str]) -> bool:
    """Whether a saved run was given this very --phase-transition-iterations.

    If its steps are out of order, the run has sorted them, and goes on doing so.
    """
    return manifest.flags.get("phase_transition_iterations") == list(words)


def counts_steps_at_final_batch_size(
    manifest: Manifest, config: ScheduleConfig, training: TrainingConfig
) -> bool:
    """Whether these flags give a saved run's schedule, if a ramp of the batch size is ignored.

    Such a run turned each step of its -iters flags into samples at the final batch size.
    """
    size = manifest.progress["schedule_batch_size"]
    if not training.batch_varies or size != training.global_batch_size:
        return False
    return Schedule(**manifest.schedule) == schedule_of(config, size, training.planned_samples)
