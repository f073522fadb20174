"""The kernels that do AdamW's arithmetic: torch's, or NVIDIA apex's where the user has built it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from megatron_lite.config.optimizer import AdamConfig
from megatron_lite.messages import UserError

# ([masters, gradients, first moments, second moments], step, rate, decay, divisor, overflow)
AdamKernel = Callable[[list[list[Tensor]], Tensor, float, float, Tensor, Tensor], None]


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
    tensors: list[list[Tensor]],
    step: Tensor,
    lr: float,
    decay: float,
    divisor: Tensor,
    overflow: Tensor,
) -> None:
    masters, gradients, first, second = tensors
    torch._fused_adamw_(
        masters, gradients, first, second, [], [step] * len(masters),
        lr=lr, beta1=config.adam_beta1, beta2=config.adam_beta2, eps=config.adam_eps,
        weight_decay=decay, amsgrad=False, maximize=False, grad_scale=divisor, found_inf=overflow,
    )  # fmt: skip


def _apex_adam(
    fused_adam: type,
    config: AdamConfig,
    tensors: list[list[Tensor]],
    step: Tensor,
    lr: float,
    decay: float,
    divisor: Tensor,
    overflow: Tensor,
) -> None:
    """FusedAdam takes its step number from the host, so this waits for the device once a step."""
    masters, gradients, first, second = tensors
    if overflow.item():
        return
    torch._foreach_div_(gradients, divisor)
    betas = config.adam_beta1, config.adam_beta2
    adam = fused_adam(masters, lr=lr, betas=betas, eps=config.adam_eps, weight_decay=decay)
    adam.param_groups[0]["step"] = int(step) - 1
    for master, gradient, exp_avg, exp_avg_sq in zip(
        masters, gradients, first, second, strict=True
    ):
        master.grad = gradient
        adam.state[master] = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    adam.step()
