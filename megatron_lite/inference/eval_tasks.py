"""--eval-tasks: lm-eval's tasks on a copy of a running model, at each validation."""

import contextlib
import random
from collections.abc import Callable, Iterator
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.inference.flags import DTYPES, ScoringConfig, SourceConfig, TaskConfig
from megatron_lite.inference.tasks import (
    check_own_tasks,
    find_tasks,
    naming_failures,
    require_lm_eval,
    split_at_commas,
)
from megatron_lite.inference.trained import Trained
from megatron_lite.messages import renaming_flags
from megatron_lite.parallel.pieces import WeightSource
from megatron_lite.training.settings import Settings
from megatron_lite.training.start.readers import RunningReader

# The tool's flags that refusals name, each with the one that a run has in its place.
RUNS_FLAGS = {"--tasks": "--eval-tasks", "--chat": "--eval-tasks-chat"}
# lm-eval's defaults, so that a score is the one that its command gives.
PYTHON_SEED = 0
OTHER_SEEDS = 1234


class _Interrupted(BaseException):
    """Ends the scoring from within a pass. No handler of lm-eval's catches it."""


class RunTasks:
    """The tasks of a run's --eval-tasks, which are read once and scored many times."""

    def __init__(self, settings: Settings) -> None:
        training = settings.training
        self._settings = settings
        self._names = split_at_commas(training.eval_tasks)
        self._config = TaskConfig(trust_tasks=training.trust_tasks, chat=training.eval_tasks_chat)
        check_own_tasks(self._names, self._config)

    def score(
        self,
        weights: WeightSource,
        device: torch.device,
        limit: int | None,
        is_interrupted: Callable[[], bool],
    ) -> dict[str, float]:
        """Score a model of these weights on `limit` documents of each task, in this process.

        Returns each metric by name, and none if it was interrupted.
        """

        def stop_if_interrupted(*_: object) -> None:
            if is_interrupted():
                raise _Interrupted

        with renaming_flags(RUNS_FLAGS), _generators_of_lm_eval():
            require_lm_eval()
            from lm_eval.evaluator import evaluate

            from megatron_lite.inference.harness import HarnessModel

            batch_size = self._settings.training.eval_micro_batch_size
            scoring = ScoringConfig(micro_batch_size=batch_size)
            model = HarnessModel(self._trained(weights, device), scoring, self._config.chat)
            model.gpt.word_embeddings.register_forward_pre_hook(stop_if_interrupted)
            with naming_failures(self._names), contextlib.suppress(_Interrupted):
                for task in self._loaded["tasks"].values():
                    task.set_fewshot_seed(OTHER_SEEDS)
                results = evaluate(
                    model,
                    self._loaded,
                    limit=limit,
                    bootstrap_iters=0,
                    log_samples=False,
                    apply_chat_template=self._config.chat,
                    fewshot_as_multiturn=True,
                    confirm_run_unsafe_code=self._config.trust_tasks,
                )
                return _scores_in(results["results"])
        return {}

    @cached_property
    def _loaded(self) -> dict[str, Any]:
        """lm-eval's tasks and groups, with their datasets."""
        manager, names = find_tasks(self._names, self._config)
        return manager.load(names)

    def _trained(self, weights: WeightSource, device: torch.device) -> Trained:
        """The model as the tools would open it from a checkpoint of this step."""
        settings = self._settings
        spec = model_spec(settings.architecture)
        source = RunningReader(spec, settings.given, settings.tokenizer, weights)
        (dtype,) = [short for short, name in DTYPES.items() if name == settings.precision.name]
        config = SourceConfig(load=Path(), dtype=dtype, device=device.type)
        return Trained(config, source, spec, settings.tokenizer, settings.recipe)


def _scores_in(results: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Name each figure of lm-eval's results by its task, its metric and any filter."""
    scores = {}
    for task, figures in results.items():
        for key, value in figures.items():
            metric, has_filter, _ = key.partition(",")
            if has_filter and not metric.endswith("_stderr") and isinstance(value, Real):
                scores[f"{task} {key.removesuffix(',none')}"] = float(value)
    return scores


@contextlib.contextmanager
def _generators_of_lm_eval() -> Iterator[None]:
    """Seed the global generators as lm-eval does, and afterwards give the run its own back."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(PYTHON_SEED)
            np.random.seed(OTHER_SEEDS)
            torch.default_generator.manual_seed(OTHER_SEEDS)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
