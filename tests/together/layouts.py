"""A random layout, with other flags that must not change a run's curve."""

from typing import NamedTuple

from megatron_lite.arguments.flags.model_options import RECOMPUTED_MODULES
from megatron_lite.parallel.pipeline.stages import stages_by_depth
from tests.together.dice import joined, value_of

FSDP = "--use-megatron-fsdp --data-parallel-sharding-strategy"
SHARDINGS = "--use-distributed-optimizer", f"{FSDP} optim_grads", f"{FSDP} optim_grads_params"


class Layout(NamedTuple):
    ranks: int
    flags: str


def draw_layout(dice, layers, model):
    """A layout of two to eight ranks, for a model with these flags."""
    tensor, context, pipeline, data = _sizes(dice, layers)
    flags = [
        f"--tensor-model-parallel-size {tensor} --context-parallel-size {context}",
        _recomputation(dice),
        dice.some(
            0.2,
            "--no-overlap",
            "--async-save",
            "--rollback-on-spike",
            "--rerun-mode validate_results",
            "--check-weight-hash-across-dp-replicas-interval 1",
            "--log-layers --log-params-norm",
            "--save-interval 1",
        ),
    ]
    if pipeline > 1:
        flags.append(_pipeline(dice, pipeline, layers, model))
    if dice.rolls(0.8):
        flags.append(dice.choice(SHARDINGS))
        if context * data > 1:
            flags.append(dice.maybe(0.3, "--num-distributed-optimizer-instances 2"))
    if "--num-experts" in model:
        flags.append(_experts(dice, tensor * context * data))
    else:
        flags.append(dice.maybe(0.5, "--sequence-parallel"))
    return Layout(tensor * context * pipeline * data, joined(*flags))


def _sizes(dice, layers):
    most_ranks = dice.choice([2, 4, 4, 8])
    while True:
        tensor = dice.choice([1, 2])
        context = dice.choice([1, 1, 2])
        pipeline = dice.choice([1, 1, 2, 3])
        data = dice.choice([1, 2, 4])
        if 1 < tensor * context * pipeline * data <= most_ranks and pipeline <= layers:
            return tensor, context, pipeline, data


def _recomputation(dice):
    if dice.rolls(0.3):
        method = dice.choice(["uniform", "block"])
        return f"""--recompute-granularity full --recompute-method {method}
            --recompute-num-layers {dice.randint(1, 2)}"""
    modules = " ".join(dice.sample(RECOMPUTED_MODULES, 4))
    return dice.maybe(0.5, f"--recompute-granularity selective --recompute-modules {modules}")


def _pipeline(dice, stages, layers, model):
    """A schedule, and perhaps two chunks for each stage, which may be uneven or empty."""
    schedule = dice.choice(["1f1b", "zero-bubble", "zero-bubble-v"])
    symbols = list("t" * layers + "|" * (2 * stages - 1))
    dice.shuffle(symbols)
    mtp = "m" * value_of("--mtp-num-layers", model)
    chunks = f"E{''.join(symbols)}{mtp}L"
    chunkings = [f"--pipeline-model-parallel-layout {chunks}"]
    owners = zip(stages_by_depth(stages, 2, schedule), chunks.split("|"), strict=True)
    if len({stage for stage, chunk in owners if chunk}) < stages:
        chunkings = [""]  # a stage with nothing would be refused
    if layers >= 2 * stages:
        chunkings.append("--num-virtual-stages-per-pipeline-rank 2")
    return joined(
        f"--pipeline-model-parallel-size {stages} --pipeline-schedule {schedule}",
        dice.maybe(0.5, *chunkings),
    )


def _experts(dice, ranks_of_stage):
    sizes = [(expert, tensor) for expert in (1, 2, 4) for tensor in (1, 2)]
    expert, tensor = dice.choice([(e, t) for e, t in sizes if ranks_of_stage % (e * t) == 0])
    return f"""--sequence-parallel --expert-model-parallel-size {expert}
        --expert-tensor-parallel-size {tensor}"""
