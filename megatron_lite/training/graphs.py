"""Deciding whether a run's steps become CUDA graphs, and what those hold."""

from megatron_lite.allocation import host_memory
from megatron_lite.arguments.flags.checkpoint import GuardConfig
from megatron_lite.arguments.flags.experts import BALANCING_LOSSES
from megatron_lite.arguments.flags.graphs import GraphConfig
from megatron_lite.messages import log
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.moe import MixtureOfExperts
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.planning.workload import Workload
from megatron_lite.runtime.job import Job
from megatron_lite.step.runner import GraphPlan

# Above these bytes of state, the update keeps a GPU busy for longer than it keeps the host.
LARGEST_CAPTURED_UPDATE = 2.5e9
# Attention's backward pass adds in any order, and coarse types magnify the differences.
GRADIENT_TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2, "fp8": 0.25}


def can_capture(config: GraphConfig, guards: GuardConfig, model: GPTModel) -> bool:
    """Whether the flags allow CUDA graphs, and every rank can capture its passes.

    Every rank calls this.
    """
    if not config.is_allowed:
        return False
    if model.groups.device.type != "cuda":
        if config.is_asked_for:
            log.warning("the flags of CUDA graphs have no effect on a CPU")
        return False
    obstacles = model.groups.host.all_gather_object(_obstacle(config, guards, model))
    if any(obstacles):
        tell = log.warning if config.is_asked_for else log.info
        tell("CUDA graphs: none, since %s", max(obstacles))
        return False
    return True


def _obstacle(config: GraphConfig, guards: GuardConfig, model: GPTModel) -> str:
    """Say why this rank's passes cannot be captured, or return "" if they can.

    The reason is always something that may need the host in the middle of them.
    """
    if model.groups.world.is_gloo:
        return "gloo's collectives run on the host"
    if guards.log_straggler:
        return "--log-straggler times each collective"
    if guards.rerun_mode == "validate_results":
        return "--rerun-mode validate_results records each collective"
    if model.changing_state:
        return f"the recipe changes {model.changing_state} as it runs"
    # No check could find a Python variable that the recipe changes only in some later step.
    runs_recipe = model.recipe.runs_in_blocks or model.recipe.objective
    if runs_recipe and config.cuda_graph_impl is None:
        return (
            "a replay would skip the recipe's Python; if that keeps no state from one pass to the "
            "next, give --cuda-graph-impl local"
        )
    modules = list(model.modules())
    if model.teacher:
        if model.teacher.model.recipe.changes_model:
            return "a replay would skip the Python of the teacher's recipe"
        modules += model.teacher.model.modules()
    for module in modules:
        if not isinstance(module, MixtureOfExperts):
            continue
        if module.dispatcher.exchanges:
            return "the host must learn how many tokens go to each rank's experts"
        if not module.experts.is_grouped:
            return "this GPU has no grouped product for experts of this type and width"
    return ""


def plan_graphs(
    config: GraphConfig, workload: Workload, optimizer: Optimizer, job: Job
) -> GraphPlan:
    """Decide what each CUDA graph holds, and how closely its first replay is checked."""
    groups = optimizer.store.groups
    # A pipeline's microbatches overlap, and the global auxiliary loss carries counts between them.
    has_global_aux_loss = BALANCING_LOSSES["global_aux_loss"] in workload.model.routing.losses
    needs_whole_step = groups.pipeline.size > 1 or has_global_aux_loss
    captures_update = _captures_update(config, workload.optimizer.adam_impl, optimizer, job)
    update_bytes = workload.matrix_workspace(workload.buckets(groups.pipeline.index))
    precision = "fp8" if workload.model.fp8.fp8_format else workload.precision.name
    return GraphPlan(
        warmup_steps=config.cuda_graph_warmup_steps,
        holds_whole_step=config.holds_whole_step or needs_whole_step,
        captures_update=captures_update,
        update_bytes=0 if captures_update else update_bytes,
        tolerance=GRADIENT_TOLERANCES[precision],
    )


def _captures_update(config: GraphConfig, adam_impl: str, optimizer: Optimizer, job: Job) -> bool:
    """Agree with the other ranks on whether the optimizer's step gets a CUDA graph too."""
    is_asked_for = config.optimizer_cuda_graph
    state_bytes = sum(tensor.nbytes for tensor in optimizer.changed_tensors())
    too_large, no_room = optimizer.store.groups.host.count(
        state_bytes > LARGEST_CAPTURED_UPDATE,
        2 * state_bytes > host_memory(job.local_size),
    )
    if adam_impl == "apex":
        obstacle = "--adam-impl apex waits for the device"
    elif no_room:
        obstacle = "the host has no room for the copy of the optimizer's states that checks it"
    else:
        return is_asked_for or not too_large
    if is_asked_for:
        log.warning("--optimizer-cuda-graph has no effect: %s", obstacle)
    return False
