"""Opening the data for the samples that this start will ask of it. No torch here."""

from dataclasses import replace

from megatron_lite.allocation import allocating
from megatron_lite.arguments.phases import parse_transitions
from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.data import checks
from megatron_lite.data.custom import open_custom_datasets
from megatron_lite.data.datasets import Datasets, fingerprints_in, open_datasets
from megatron_lite.data.sources import IndexedSource, Source
from megatron_lite.messages import UserError
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import Settings


@allocating("the datasets' indexes")
def open_data(
    settings: Settings, progress: Progress, resumed: Checkpoint | None, is_restart: bool = False
) -> Datasets:
    config, now = settings.training, progress.iteration
    scored = resumed.manifest.data if resumed and config.skip_train else None
    resumed = None if config.skip_train else resumed
    last, consumed = config.end(now, progress.consumed_samples)
    transition = config.next_transition(now, last)
    stretches = config.stretches(now, progress.consumed_samples, transition)
    evaluation = config.eval_iters * config.eval_global_batch_size
    evaluations_left = config.validations_until(last) - config.validations_until(now) + 1
    samples = {
        "train": stretches[-1][1] if transition else max(config.planned_samples, consumed),
        "valid": evaluation and progress.consumed_valid_samples + evaluations_left * evaluation,
        "test": evaluation,
    }
    if config.skip_train:
        samples = {"train": 0, "valid": evaluation, "test": evaluation}
    elif transition and not settings.checkpoint.save and not settings.preview.build_indexes_only:
        raise UserError(
            f"--phase-transition-iterations ends this start at iteration {transition}, and the "
            "next phase needs a checkpoint to begin from; add --save"
        )
    if resumed:
        _check_past_transitions(config.transitions, resumed)
    saved, tokenizer = resumed.manifest.data if resumed else None, settings.tokenizer
    train_end = stretches[-1][1]  # a last batch that would not be full is left out
    if settings.recipe.dataset:
        samples["train"] = min(samples["train"], train_end)  # it has no order to plan
        datasets = open_custom_datasets(
            settings.recipe.dataset, samples, settings.data.full_validation, saved,
            config.seq_length, tokenizer.vocab_size, config.seed,
        )  # fmt: skip
    elif saved and "custom" in saved:
        raise UserError(
            "the checkpoint's run read its recipe's dataset; restore that in the recipe"
        )
    else:
        datasets = open_datasets(
            settings.data, tokenizer, seq_length=config.seq_length, seed=config.seed,
            samples=samples, saved=saved, iteration=now,
            at_transition=bool(resumed) and now in config.transitions,
            phase=sum(step <= now for step in config.transitions),
            micro_batch=config.micro_batch_size, data_ranks=config.data_ranks,
            train_end=train_end, has_same_names=_has_same_names(settings, resumed), scored=scored,
        )  # fmt: skip
        if not settings.data.allow_missing_eod:
            _check_end_tokens(settings, datasets, resumed)
        is_unplanned = now in config.transitions and not settings.data.phase_data_path
        if is_unplanned and is_restart and datasets.train and datasets.train.plan.iteration < now:
            raise UserError(
                f"the launcher restarted this job at the transition at iteration {now}, with the "
                "old blend; start it yourself, with the next phase's data or the same, or give "
                "--phase-data-path"
            )
    # Which samples each step took, and will take, for tools/inspect_dataset.py.
    past = [each for each in datasets.saved.get("stretches", []) if each[0] < now]
    return replace(datasets, saved={**datasets.saved, "stretches": past + stretches})


def _has_same_names(settings: Settings, resumed: Checkpoint | None) -> bool:
    """Whether --validation-set-names is the checkpoint's, perhaps with more names at its end."""
    names = list(settings.data.validation_set_names)
    before = resumed.manifest.flags.get("validation_set_names") if resumed else None
    if not isinstance(before, list):
        return not names
    return names[: len(before)] == before


def _check_end_tokens(settings: Settings, datasets: Datasets, resumed: Checkpoint | None) -> None:
    """Refuse training text that lacks the end token, unless the checkpoint's run had it so."""
    known = fingerprints_in(datasets.saved, "train")
    for source in datasets.trained:
        names = _masks_that_need_eod(settings, source)
        if resumed and source.fingerprint in known:
            names = [name for name in names if not resumed.manifest.flags.get(name)]
        elif not settings.data.sft:  # there the conversations teach the model where to stop
            checks.require_same_end_token(source, settings.tokenizer)
        flags = [f"--{name.replace('_', '-')}" for name in names]
        checks.require_end_token(source, settings.tokenizer, flags)


def _masks_that_need_eod(settings: Settings, source: Source) -> list[str]:
    """The run's flags that can find this source's documents only by their end token."""
    config = settings.training
    names = ["eod_mask_loss"]
    if not config.dataloader_inter_document_masking:
        names += ["reset_attention_mask", "reset_position_ids"]
    elif not isinstance(source, IndexedSource) and not settings.data.sft:
        # Shards have no index that shows where a document ends.
        names.append("dataloader_inter_document_masking")
    return [name for name in names if getattr(config, name)]


def _check_past_transitions(transitions: list[int], resumed: Checkpoint) -> None:
    """A transition behind the checkpoint must be one that the run has made."""
    manifest = resumed.manifest
    made = parse_transitions(manifest.flags.get("phase_transition_iterations", ()))
    made += [phase["iteration"] for phase in manifest.data.get("train", [])]
    for step in transitions:
        if step < resumed.iteration and step not in made:
            held = sorted(RunFolder(resumed.folder.parent).iterations())
            remedy = (
                f"add --ckpt-step {step} to go back there"
                if step in held
                else f"it has no checkpoint there, only at {', '.join(map(str, held))}; give one "
                "of those, with --ckpt-step if it is not the newest"
            )
            raise UserError(
                f"--phase-transition-iterations has {step}, but {resumed.folder.parent} reached "
                f"iteration {resumed.iteration} without that transition; {remedy}"
            )
