"""The kernels that do AdamW's arithmetic: a compiled one, torch's, or NVIDIA apex's."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.flags.optimizer import AdamConfig
from megatron_lite.kernels import compiler
from megatron_lite.messages import UserError
from megatron_lite.torch_internals import fused_adamw_, mark_length_dynamic


class Run(NamedTuple):
    """Neighbouring parameters that are stepped alike, each as [rows, 128]."""

    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    gradient: Tensor
    weight: Tensor  # the model's; in fp32, the master itself


# (runs, step, rate, decay, divisor, overflow)
AdamKernel = Callable[[list[Run], Tensor, float, float, Tensor, Tensor], None]


def adam_kernel(config: AdamConfig, device: torch.device) -> AdamKernel:
    if config.adam_impl == "torch":
        return partial(_torch_adam, config)
    try:
        from apex.optimizers import FusedAdam
    except ImportError:
        raise UserError(
            "--adam-impl apex needs NVIDIA's apex, built from https://github.com/NVIDIA/apex with "
            "APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation . (the `apex` on PyPI "
            "is another project); or use --adam-impl torch"
        ) from None
    if device.type != "cuda":
        raise UserError("--adam-impl apex runs only on GPUs; use --adam-impl torch")
    return partial(_apex_adam, FusedAdam, config)


def _torch_adam(
    config: AdamConfig,
    runs: list[Run],
    step: Tensor,
    lr: float,
    decay: float,
    divisor: Tensor,
    overflow: Tensor,
) -> None:
    if _compiles(step.device):
        # torch's kernel would write the gradients back, and leave the weights for another pass.
        rates = [step.new_full((), value) for value in (lr, decay)]
        betas = config.adam_beta1, config.adam_beta2
        corrections = (1 - torch.stack([beta ** step.double() for beta in betas])).float()
        for *tensors, weight in runs:
            tensors += [weight] * (weight.dtype != torch.float32)
            mark_length_dynamic(*tensors)
            _compiled_adam(config, corrections, *rates, divisor, overflow, *tensors)
        return
    masters, first, second, gradients, _ = zip(*runs, strict=True)
    fused_adamw_(
        masters, gradients, first, second, [], [step] * len(masters),
        lr=lr, beta1=config.adam_beta1, beta2=config.adam_beta2, eps=config.adam_eps,
        weight_decay=decay, amsgrad=False, maximize=False, grad_scale=divisor, found_inf=overflow,
    )  # fmt: skip
    _publish(runs)


def _compiles(device: torch.device) -> bool:
    return device.type == "cuda" and compiler.is_enabled()


@partial(compiler.compiled, tuned=False)
def _compiled_adam(
    config: AdamConfig,
    corrections: Tensor,
    lr: Tensor,
    decay: Tensor,
    divisor: Tensor,
    overflow: Tensor,
    master: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    gradient: Tensor,
    *weights: Tensor,
) -> None:
    beta1, beta2, gradient = config.adam_beta1, config.adam_beta2, gradient / divisor
    first = beta1 * exp_avg + (1 - beta1) * gradient
    second = beta2 * exp_avg_sq + (1 - beta2) * gradient * gradient
    size = (second / corrections[1]).sqrt() + config.adam_eps
    stepped = master * (1 - lr * decay) - lr / corrections[0] * first / size
    for old, new in ((master, stepped), (exp_avg, first), (exp_avg_sq, second)):
        old.copy_(new.where(overflow == 0, old))
    for weight in weights:
        weight.copy_(master)


def _publish(runs: list[Run]) -> None:
    for run in runs:
        if run.weight.dtype != run.master.dtype:
            run.weight.copy_(run.master)


def _apex_adam(
    fused_adam: type,
    config: AdamConfig,
    runs: list[Run],
    step: Tensor,
    lr: float,
    decay: float,
    divisor: Tensor,
    overflow: Tensor,
) -> None:
    """FusedAdam takes its step number from the host, so this waits for the device once a step."""
    masters, first, second, gradients, _ = zip(*runs, strict=True)
    if overflow.item():
        return
    betas = config.adam_beta1, config.adam_beta2
    adam = fused_adam(masters, lr=lr, betas=betas, eps=config.adam_eps, weight_decay=decay)
    adam.param_groups[0]["step"] = int(step) - 1
    for master, gradient, exp_avg, exp_avg_sq in zip(
        masters, gradients, first, second, strict=True
    ):
        master.grad = gradient.div_(divisor)
        adam.state[master] = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    adam.step()
    _publish(runs)
