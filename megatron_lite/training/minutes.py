"""`--train-minutes`: choosing a preset's size and length by timing steps on this machine."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from megatron_lite.arguments.preset_rules import Preset
from megatron_lite.messages import UserError, log
from megatron_lite.parallel.groups import Groups
from megatron_lite.runtime import allocator
from megatron_lite.runtime.job import Job
from megatron_lite.training.batches import Batches
from megatron_lite.training.compilation import with_compilation
from megatron_lite.training.data import RunData
from megatron_lite.training.guards.memory import require_memory
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import Settings
from megatron_lite.training.settings.preset import fitting_layers
from megatron_lite.training.settings.workload import workload_of
from megatron_lite.training.setup import build_loaded_model, build_runner, choose_compilation
from megatron_lite.training.start.inheritance import FLAGS, as_command_line

TRIALS = 4  # at most; each corrects the speed that the one before predicted for its size
TIMED_SECONDS = 1.0  # of each trial
MOST_TIMED_STEPS = 50

# Reads the command line again, with these flags in the place of --train-minutes.
Reread = Callable[[Mapping[str, Any]], Settings]


def fit_to_minutes(untimed: Settings, reread: Reread, groups: Groups, job: Job) -> Settings:
    """Return the settings of the run that takes --train-minutes. Every rank calls this."""
    minutes = untimed.given["train_minutes"]
    log.info("timing some steps, to choose a run of %g minutes", minutes)
    trial = with_compilation(untimed, groups.device)
    with _without_notices():
        for number in range(TRIALS):
            tokens = int(60 * minutes * _tokens_per_second(trial, groups, job))
            following = with_compilation(reread(_best_size(untimed, trial, tokens)), groups.device)
            has_same_step = _step_of(following, untimed) == _step_of(trial, untimed)
            has_converged = has_same_step and following.model.compile == trial.model.compile
            if has_converged or number == TRIALS - 1:
                break
            trial = following

        training = trial.training
        assert trial.preset
        used_tokens = min(tokens, trial.preset.corpus_tokens or tokens)
        if used_tokens < training.global_batch_size * training.seq_length:
            raise UserError(
                f"--train-minutes {minutes:g} allows less than one step of this model on this "
                "machine and corpus; raise it, or lower --num-layers or --global-batch-size"
            )
        chosen = _step_of(trial, untimed) | {"train_samples": used_tokens // training.seq_length}
        settings = reread(chosen)

    words = []
    for name, value in chosen.items():
        if value != FLAGS[name].default:
            words += as_command_line(FLAGS[name], value)
    log.info(
        "chose %s, for about %.3g minutes of steps%s",
        " ".join(words),
        minutes * used_tokens / tokens,
        ", since the corpus ends there" if used_tokens < tokens else "",
    )
    return settings


def _step_of(settings: Settings, untimed: Settings) -> dict[str, Any]:
    """The flags that decide how long a step takes: the layers, and what rules fit to the length."""
    assert untimed.preset
    fitted = {
        "global_batch_size": settings.training.global_batch_size,
        "bigram_embeddings": settings.architecture.bigram_embeddings,
    }
    unsettled = {name: fitted[name] for name in fitted if not untimed.preset.is_settled(name)}
    return {"num_layers": settings.architecture.num_layers} | unsettled


def _best_size(untimed: Settings, trial: Settings, tokens: int) -> dict[str, Any]:
    """The largest model that gets its usual tokens in the time in which `trial` gets `tokens`."""
    assert untimed.preset
    assert trial.preset
    vocabulary = trial.architecture.vocabulary
    budget = tokens * _multiplied_weights(trial.preset, vocabulary)

    best = untimed.preset
    if untimed.chooses_layers:
        for layers in fitting_layers(best.given, untimed.layout):
            larger = replace(best, given={**best.given, "num_layers": layers})
            cost = larger.usual_tokens * _multiplied_weights(larger, vocabulary)
            if cost > budget or larger.block_parameters > larger.usual_tokens:
                break
            best = larger

    affordable = budget // _multiplied_weights(best, vocabulary)
    samples = min(affordable, best.corpus_tokens or affordable) // best.seq_length
    return {
        "num_layers": best.given["num_layers"],
        "train_samples": max(samples, best.global_batch_size),
    }


def _multiplied_weights(preset: Preset, vocabulary: int) -> int:
    """The weights that each token is multiplied by, with which its cost grows."""
    return preset.block_parameters + vocabulary * preset.width


def _tokens_per_second(settings: Settings, groups: Groups, job: Job) -> float:
    """Build a run's model, and time its steps on the run's data. All ranks get one result."""
    settings = choose_compilation(settings, groups)
    batch_size = settings.training.global_batch_size
    training = replace(settings.training, train_samples=batch_size, eval_iters=0)
    progress = Progress.new(settings.training, settings.schedule, settings.precision)
    datasets = RunData(settings.data, training, settings.tokenizer, settings.recipe).open(
        progress, None
    )
    assert datasets.train
    batches = Batches(datasets.train, training, settings.tokenizer, groups)
    require_memory(workload_of(settings, groups.device), groups, job)
    model, optimizer = build_loaded_model(settings, groups, settings.start)

    with ExitStack() as cleanup:
        runner = build_runner(settings, model, optimizer, job, cleanup)

        def microseconds_for(steps: int) -> int:
            start = time.perf_counter()
            for _ in range(steps):
                runner.forward_backward(batches.for_training(0, batch_size, 1.0))
                norm = runner.update(*progress.rates, 1.0)
            float(norm)  # waits for the device
            return groups.host.largest(int(1e6 * (time.perf_counter() - start)))[0]

        microseconds_for(1)  # compiles
        allocator.keep_freed_memory(groups.device)
        if groups.device.type == "cuda":
            microseconds_for(settings.graphs.cuda_graph_warmup_steps + 2)  # captures the graphs
        steps = min(max(int(1e6 * TIMED_SECONDS / microseconds_for(1)), 1), MOST_TIMED_STEPS)
        seconds = microseconds_for(steps) / 1e6
        optimizer.store.finish_weights()
    return steps * batch_size * training.seq_length / seconds


@contextmanager
def _without_notices() -> Iterator[None]:
    """Keep the trials from repeating the notices that the command line has had."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
