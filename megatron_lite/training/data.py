"""Opening the data for the samples that this start will ask of it. No torch here."""

from dataclasses import dataclass, replace

from megatron_lite.allocation import allocating
from megatron_lite.arguments.batch_schedule import Stretch
from megatron_lite.arguments.flag import dashed
from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.arguments.phases import parse_transitions
from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.data import checks
from megatron_lite.data.custom import open_custom_datasets
from megatron_lite.data.datasets import Datasets, fingerprints_in, open_datasets
from megatron_lite.data.sources import IndexedSource, Source
from megatron_lite.messages import UserError
from megatron_lite.model.recipe import Recipe
from megatron_lite.storage import AnyPath
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.training.progress import Progress


@dataclass(frozen=True)
class RunData:
    """A run's data before it is opened: where it comes from, and how training will read it."""

    data: DataConfig
    training: TrainingConfig
    tokenizer: Tokenizer
    recipe: Recipe  # whose dataset, if it has one, takes the place of the files

    @allocating("the datasets' indexes")
    def open(
        self, progress: Progress, resumed: Checkpoint | None, is_restart: bool = False
    ) -> Datasets:
        """Open the training, validation and test data, up to the next phase transition or the end.

        `resumed` is the checkpoint whose place in the data the run goes on from. `is_restart` says
        that a launcher, and no person, has started the job again.
        """
        config = self.training
        iteration = progress.iteration
        scored = None
        if config.skip_train:  # which scores the checkpoint, and does not go on with its data
            scored = resumed
            resumed = None
        last_iteration, _ = config.end(iteration, progress.consumed_samples)
        transition = config.next_transition(iteration, last_iteration)
        if resumed:
            _check_past_transitions(config.transitions, resumed)

        stretches = config.stretches(iteration, progress.consumed_samples, transition)
        # A last batch that would not be full is left out.
        train_end = stretches[-1].consumed_samples
        samples = _samples_to_plan(config, progress)
        if transition and not config.skip_train:
            samples["train"] = train_end

        if self.recipe.dataset:
            samples["train"] = min(samples["train"], train_end)  # it has no order to plan
            datasets = open_custom_datasets(
                self.recipe.dataset,
                samples,
                self.data.full_validation,
                resumed.manifest.data if resumed else None,
                config.seq_length,
                self.tokenizer.vocab_size,
                config.seed,
            )
        else:
            datasets = self._open_files(iteration, samples, train_end, resumed, scored)
            if is_restart:
                self._refuse_unplanned_phase(datasets, iteration)

        # Which samples each step took, and will take, for tools/inspect_dataset.py.
        saved_stretches = [Stretch(*stored) for stored in datasets.saved.get("stretches", [])]
        past = [stretch for stretch in saved_stretches if stretch.iteration < iteration]
        return replace(datasets, saved={**datasets.saved, "stretches": past + stretches})

    def _open_files(
        self,
        iteration: int,
        samples: dict[str, int],
        train_end: int,
        resumed: Checkpoint | None,
        scored: Checkpoint | None,
    ) -> Datasets:
        """Open the blends that the flags name, in the phase that `iteration` belongs to."""
        config = self.training
        if resumed and "custom" in resumed.manifest.data:
            raise UserError(
                "the checkpoint's run read its recipe's dataset; restore that in the recipe"
            )
        micro_batch, data_ranks = config.full_size or (config.micro_batch_size, config.data_ranks)
        datasets = open_datasets(
            self.data,
            self.tokenizer,
            seq_length=config.seq_length,
            seed=config.seed,
            samples=samples,
            saved=resumed.manifest.data if resumed else None,
            iteration=iteration,
            at_transition=resumed is not None and iteration in config.transitions,
            phase=sum(step <= iteration for step in config.transitions),
            micro_batch=micro_batch,
            data_ranks=data_ranks,
            train_end=train_end,
            has_same_names=_has_same_validation_names(self.data, resumed),
            scored=scored.manifest.data if scored else None,
        )
        if not self.data.allow_missing_eod:
            self._check_end_tokens(datasets, resumed)
        return datasets

    def _check_end_tokens(self, datasets: Datasets, resumed: Checkpoint | None) -> None:
        """Refuse training text that lacks the end token, unless the checkpoint's run had it so."""
        known = fingerprints_in(datasets.saved, "train")
        for source in datasets.trained:
            names = self._masks_that_need_eod(source)
            if resumed and source.fingerprint in known:
                names = [name for name in names if not resumed.manifest.flags.get(name)]
            elif not self.data.sft:  # there the conversations teach the model where to stop
                checks.require_same_end_token(source, self.tokenizer)
            flags = [dashed(name) for name in names]
            checks.require_end_token(source, self.tokenizer, flags)

    def _masks_that_need_eod(self, source: Source) -> list[str]:
        """The run's flags that can find this source's documents only by their end token."""
        config = self.training
        names = ["eod_mask_loss"]
        if not config.dataloader_inter_document_masking:
            names += ["reset_attention_mask", "reset_position_ids"]
        elif not isinstance(source, IndexedSource) and not self.data.sft:
            # Shards have no index that shows where a document ends.
            names.append("dataloader_inter_document_masking")
        return [name for name in names if getattr(config, name)]

    def _refuse_unplanned_phase(self, datasets: Datasets, iteration: int) -> None:
        """Stop a launcher's restart from beginning the next phase with the last phase's blend."""
        if iteration not in self.training.transitions or self.data.phase_data_path:
            return
        if datasets.train and datasets.train.plan.iteration < iteration:
            raise UserError(
                f"the launcher restarted this job at the transition at iteration {iteration}, with "
                "the old blend; start it yourself, with the next phase's data or the same, or give "
                "--phase-data-path"
            )


def require_save_at_transition(
    training: TrainingConfig, progress: Progress, save: AnyPath | None
) -> None:
    """Refuse to train up to a phase transition with no --save for the next phase to begin from."""
    last_iteration, _ = training.end(progress.iteration, progress.consumed_samples)
    transition = training.next_transition(progress.iteration, last_iteration)
    if transition and not training.skip_train and not save:
        raise UserError(
            f"--phase-transition-iterations ends this start at iteration {transition}, and the "
            "next phase needs a checkpoint to begin from; add --save"
        )


def _samples_to_plan(config: TrainingConfig, progress: Progress) -> dict[str, int]:
    """How many samples of each split the run will have read by its end."""
    per_evaluation = config.eval_iters * config.eval_global_batch_size
    if config.skip_train:
        return {"train": 0, "valid": per_evaluation, "test": per_evaluation}
    last_iteration, consumed = config.end(progress.iteration, progress.consumed_samples)
    valid = 0
    if per_evaluation:
        done = config.validations_until(progress.iteration)
        left = config.validations_until(last_iteration) - done + 1  # one more at the end
        valid = progress.consumed_valid_samples + left * per_evaluation
    return {"train": max(config.planned_samples, consumed), "valid": valid, "test": per_evaluation}


def _has_same_validation_names(data: DataConfig, resumed: Checkpoint | None) -> bool:
    """Whether --validation-set-names is the checkpoint's, perhaps with more names at its end."""
    names = list(data.validation_set_names)
    before = resumed.manifest.flags.get("validation_set_names") if resumed else None
    if not isinstance(before, list):
        return not names
    return names[: len(before)] == before


def _check_past_transitions(transitions: list[int], resumed: Checkpoint) -> None:
    """Refuse a phase transition behind the checkpoint, unless its run has made that one."""
    manifest = resumed.manifest
    made = parse_transitions(manifest.flags.get("phase_transition_iterations", ()))
    made += [phase["iteration"] for phase in manifest.data.get("train", [])]
    for step in transitions:
        if step >= resumed.iteration or step in made:
            continue
        held = sorted(RunFolder(resumed.folder.parent).iterations())
        if step in held:
            remedy = f"add --ckpt-step {step} to go back there"
        else:
            remedy = (
                f"it has no checkpoint there, only at {', '.join(map(str, held))}; give one "
                "of those, with --ckpt-step if it is not the newest"
            )
        raise UserError(
            f"--phase-transition-iterations has {step}, but {resumed.folder.parent} reached "
            f"iteration {resumed.iteration} without that transition; {remedy}"
        )
