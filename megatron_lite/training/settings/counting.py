"""What a run counts: the samples of its epochs, its conversations, and the labels of its loss.

These follow from the flags together with the data and the checkpoint that the run resumes.
"""

from collections.abc import Sized
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from megatron_lite import limits
from megatron_lite.arguments.flag import spell
from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.arguments.schedule import schedule_of_run
from megatron_lite.checkpoint.format import Manifest
from megatron_lite.data.epochs import as_written, samples_in_epoch
from megatron_lite.data.plan import Plan
from megatron_lite.messages import UserError
from megatron_lite.model.recipe import Recipe
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.training.settings.definition import Settings
from megatron_lite.training.start import migrations


class Corpus(NamedTuple):
    """A run's training data: the blend that its flags name, or else its recipe's dataset."""

    data: DataConfig
    tokenizer: Tokenizer
    recipe: Recipe

    def count_samples(
        self, seq_length: int, seed: int, resumed: Manifest | None
    ) -> Fraction | None:
        """The samples of one pass, or None for a recipe's dataset that has no end."""
        if not self.recipe.dataset:
            saved = resumed.data if resumed else {}
            return samples_in_epoch(self.data, self.tokenizer, seq_length, saved)
        dataset = self.recipe.dataset("train", seq_length, self.tokenizer.vocab_size, seed)
        if not isinstance(dataset, Sized):
            return None
        return Fraction(len(dataset))


def with_counts(settings: Settings) -> Settings:
    """Settle what the run counts, and turn a length that is given in epochs into samples."""
    checkpoint = settings.start.resumed
    resumed = checkpoint.manifest if checkpoint else None
    if settings.architecture.mtp_num_layers:
        settings = _with_mtp_loss_mean(settings, resumed)
    if settings.data.sft and settings.data.sft_packing:
        settings = _with_packing(settings, resumed)
    if settings.training.skip_train:
        return settings
    if settings.training.train_epochs:
        settings = _with_epochs(settings, resumed)
    if settings.training.train_samples and not resumed:
        _require_a_step(settings.training, "train_samples")
    schedule_of_run(settings.schedule, settings.training)  # which checks the warm-up's length
    return settings


def _with_mtp_loss_mean(settings: Settings, resumed: Manifest | None) -> Settings:
    """Settle over which labels the MTP loss is averaged, and record that for the checkpoints.

    A resumed run keeps its own --mtp-loss-mean, unless the flag is given.
    """
    mean = settings.training.mtp_loss_mean
    if resumed and "mtp_loss_mean" not in settings.given:
        mean = migrations.mtp_loss_mean(resumed)
    depths = settings.architecture.mtp_num_layers
    training = replace(settings.training, mtp_depths=depths, mtp_loss_mean=mean)
    return replace(settings, training=training, given=settings.given | {"mtp_loss_mean": mean})


def _with_packing(settings: Settings, resumed: Manifest | None) -> Settings:
    """Decide whether SFT packs several conversations into a sample.

    Under --train-samples a sample is one conversation, as in Megatron. So the batch and the
    schedule's -samples flags count conversations too. A resumed run keeps its packing.
    """
    counts_conversations = bool(settings.training.train_samples)
    is_packed = not counts_conversations
    if resumed and resumed.data.get("train"):
        is_packed = not Plan.from_state(resumed.data["train"][-1]).options.unpacked
        is_new_flag = not resumed.flags.get("train_samples") and not settings.training.skip_train
        if is_packed and counts_conversations and is_new_flag:
            raise UserError(
                "--train-samples counts conversations, but the checkpoint's run packs several "
                "into a sample; give its length with --train-epochs or --train-iters"
            )
    meanings = list(settings.meanings)
    if counts_conversations and not is_packed:
        meanings.append(
            "with --train-samples each conversation is a sample; --train-epochs packs them"
        )
    return replace(settings, data=replace(settings.data, sft_packing=is_packed), meanings=meanings)


def _with_epochs(settings: Settings, resumed: Manifest | None) -> Settings:
    """Turn --train-epochs into a number of samples, by counting the training data."""
    training = settings.training
    has_passed_a_transition = resumed and len(resumed.data.get("train", [])) > 1
    if training.transitions or has_passed_a_transition:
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
        _require_a_step(settings.training, "train_epochs")
    return settings


def _samples_in_epoch(settings: Settings, resumed: Manifest | None) -> Fraction:
    """The samples of one pass over the blend, or over the recipe's dataset."""
    training = settings.training
    corpus = Corpus(settings.data, settings.tokenizer, settings.recipe)
    samples = corpus.count_samples(training.seq_length, training.seed, resumed)
    if samples is None:
        raise UserError("--train-epochs needs an end; give the recipe's dataset a __len__")
    return samples


def _require_a_step(training: TrainingConfig, name: str) -> None:
    """Refuse a length, given by the flag `name`, that would leave the weights as they began."""
    size = training.batch_size_at(0)
    if training.sample_limit < size:
        raise UserError(
            f"{spell(training, name, getattr(training, name))} comes to {training.sample_limit} "
            f"samples, too few for one step of {size}; raise it, or lower --global-batch-size"
        )
