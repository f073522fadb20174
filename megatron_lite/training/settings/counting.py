"""What a run counts: the samples of its epochs, its conversations, and the labels of its loss.

These follow from the flags together with the data and the checkpoint that the run resumes.
"""

from collections.abc import Sized
from dataclasses import replace
from fractions import Fraction
from typing import TYPE_CHECKING

from megatron_lite import limits
from megatron_lite.arguments.flag import spell
from megatron_lite.arguments.schedule import schedule_of_run
from megatron_lite.checkpoint.format import Manifest
from megatron_lite.data.epochs import as_written, samples_in_epoch
from megatron_lite.data.plan import Plan
from megatron_lite.messages import UserError

if TYPE_CHECKING:
    from megatron_lite.training.settings import Settings


def with_counts(settings: "Settings", resumed: Manifest | None) -> "Settings":
    """The settings, with the length of the run in samples where it was given in epochs."""
    settings = _with_mtp_labels(settings, resumed)
    if settings.data.sft and settings.data.sft_packing:
        settings = _with_packing(settings, resumed)
    if settings.training.skip_train:
        return settings
    if settings.training.train_epochs:
        settings = _with_epochs(settings, resumed)
    if settings.training.train_samples and not resumed:
        _require_a_step(settings, "train_samples")
    schedule_of_run(settings.schedule, settings.training)  # which checks the warm-up's length
    return settings


def _with_mtp_labels(settings: "Settings", resumed: Manifest | None) -> "Settings":
    """A run records its --mtp-loss-mean, and keeps it unless the flag is given."""
    depths = settings.architecture.mtp_num_layers
    if not depths:
        return settings
    mean = settings.training.mtp_loss_mean
    if resumed and "mtp_loss_mean" not in settings.given:
        # A checkpoint with no record is from a release that knew only the microbatch's mean.
        mean = resumed.flags.get("mtp_loss_mean", "microbatch")
    training = replace(settings.training, mtp_depths=depths, mtp_loss_mean=mean)
    return replace(settings, training=training, given=settings.given | {"mtp_loss_mean": mean})


def _with_packing(settings: "Settings", resumed: Manifest | None) -> "Settings":
    """Under --train-samples a sample is one conversation, as in Megatron. So the batch and the
    schedule's -samples flags count conversations too. A resumed run keeps its packing."""
    counts_conversations = bool(settings.training.train_samples)
    phases = resumed.data.get("train") if resumed else None
    if resumed and phases:
        is_packed = not Plan.from_state(phases[-1]).options.unpacked
        is_new_flag = not resumed.flags.get("train_samples") and not settings.training.skip_train
        if is_packed and counts_conversations and is_new_flag:
            raise UserError(
                "--train-samples counts conversations, but the checkpoint's run packs several "
                "into a sample; give its length with --train-epochs or --train-iters"
            )
    else:
        is_packed = not counts_conversations
    meanings = settings.meanings
    if counts_conversations and not is_packed:
        meaning = "with --train-samples each conversation is a sample; --train-epochs packs them"
        meanings = [*meanings, meaning]
    return replace(settings, data=replace(settings.data, sft_packing=is_packed), meanings=meanings)


def _with_epochs(settings: "Settings", resumed: Manifest | None) -> "Settings":
    training = settings.training
    if training.transitions or (resumed and len(resumed.data.get("train", [])) > 1):
        raise UserError(
            "--train-epochs counts passes over one blend, and a run with "
            "--phase-transition-iterations has several; give --train-iters or --train-samples"
        )
    try:
        epoch = _samples_in_epoch(settings, resumed)
    except (UserError, OSError):
        if settings.preview.dry_run:  # which needs no data
            return settings
        raise
    samples = int(as_written(training.train_epochs or 0) * epoch)
    if samples > limits.SAMPLES:
        raise UserError(
            f"--train-epochs {training.train_epochs:g} is over {limits.SAMPLES:,} samples; lower it"
        )
    settings = replace(settings, training=replace(training, epoch_samples=samples))
    if not resumed or not samples:
        _require_a_step(settings, "train_epochs")
    return settings


def _samples_in_epoch(settings: "Settings", resumed: Manifest | None) -> Fraction:
    training = settings.training
    tokenizer = settings.tokenizer
    if not settings.recipe.dataset:
        saved = resumed.data if resumed else {}
        return samples_in_epoch(settings.data, tokenizer, training.seq_length, saved)
    make = settings.recipe.dataset
    dataset = make("train", training.seq_length, tokenizer.vocab_size, training.seed)
    if not isinstance(dataset, Sized):
        raise UserError("--train-epochs needs an end; give the recipe's dataset a __len__")
    return Fraction(len(dataset))


def _require_a_step(settings: "Settings", name: str) -> None:
    """Refuse a length, given by the flag `name`, that would leave the weights as they began."""
    training = settings.training
    size = training.batch_size_at(0)
    if training.sample_limit < size:
        raise UserError(
            f"{spell(training, name, getattr(training, name))} comes to {training.sample_limit} "
            f"samples, too few for one step of {size}; raise it, or lower --global-batch-size"
        )
