"""Whether a run is compiled: on CPUs, only if it is long enough to repay the compiler.

The rule reads the model and the whole length of the run. It reads no clock, no layout, and not the
step that a start resumes at, so every start of a run uses the same kernels and rounds alike.
"""

from dataclasses import replace

import torch

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.model_spec import architecture_of, model_spec
from megatron_lite.model.recipe import Recipe
from megatron_lite.planning.parameters import parameter_count
from megatron_lite.training.settings import Settings

# docs/performance.md has the measurements behind these two.
FLOPS_THAT_REPAY_COMPILING = 10**13
# What a block counts for in each step, besides its own FLOPs. Compiling saves more for each FLOP
# in a small block, where the dispatcher and elementwise operators take much of an eager step.
OVERHEAD_FLOPS = 10**9


def with_compilation(settings: Settings, device: torch.device) -> Settings:
    """Return the settings with `model.compile` as the run has it on this device.

    A GPU always compiles unless it is told not to. An eager step there needs more memory, and a
    short run is often the trial of a long one's memory and speed.
    """
    options = settings.model
    if not options.compile or options.force_compile or device.type != "cpu":
        return settings
    if _repays_compiling(settings):
        return settings
    return replace(settings, model=replace(options, compile=False))


def _repays_compiling(settings: Settings) -> bool:
    training = settings.training
    if training.skip_train and settings.data.full_validation:
        return True  # its length is not known before the data is open
    if training.skip_train:
        steps = training.eval_iters
        samples = steps * training.global_batch_size
    elif training.is_uncounted:
        return True
    else:
        steps, samples = training.end()

    per_token = _forward_flops(settings.architecture, settings.recipe, training.seq_length)
    if not training.skip_train:
        per_token *= 3  # backward takes twice the FLOPs of forward
    if settings.teacher:
        teacher = architecture_of(settings.teacher.spec)
        per_token += _forward_flops(teacher, settings.teacher.recipe, training.seq_length)
    overhead = steps * settings.architecture.num_layers * OVERHEAD_FLOPS
    return samples * training.seq_length * per_token + overhead >= FLOPS_THAT_REPAY_COMPILING


def _forward_flops(architecture: Architecture, recipe: Recipe, seq_length: int) -> int:
    """Roughly the FLOPs of one token. An exact count would run a recipe's untried layers."""
    spec = model_spec(architecture)
    in_blocks = parameter_count(architecture, recipe, active=True, role="matrix")
    in_output_layer = spec.vocab_size * spec.hidden_size
    keys = sum(layer.window or seq_length for layer in spec.layers if layer.attention)
    return 2 * (in_blocks + in_output_layer + keys * spec.hidden_size)
