"""AdamW through the FusedAdam kernel of NVIDIA's apex, which is an optional extra."""

import torch

from megatron_lite.messages import UserError
from megatron_lite.optim.adamw import AdamW, has_bf16_states
from megatron_lite.optim.step import Step, copy_to_model
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT, FlatShard


class ApexAdamW(AdamW):
    """AdamW that steps its shards by apex's FusedAdam.

    FusedAdam takes its step number from the host. So this rule waits for the device once a step,
    and a CUDA graph cannot capture it.
    """

    def step_shards(self, shards: list[FlatShard], step: Step) -> None:
        from apex.optimizers import FusedAdam

        if has_bf16_states(shards):
            super().step_shards(shards, step)
            return
        if step.overflow.item():
            return

        # The shards own the moments, so a new FusedAdam borrows them for each step.
        adam = FusedAdam(
            [shard.states[WEIGHT] for shard in shards],
            lr=step.lr.item(),
            betas=self.betas,
            eps=self.eps,
            weight_decay=step.weight_decay.item(),
        )
        adam.param_groups[0]["step"] = int(step.number) - 1  # its `step()` adds the 1 back
        for shard in shards:
            weight = shard.states[WEIGHT]
            weight.grad = shard.states[GRADIENT].div_(step.divisor)
            adam.state[weight] = {name: shard.states[name] for name in self.states}
        adam.step()
        copy_to_model(shards)


def require_apex(device: torch.device) -> None:
    """Refuse a run that asks for apex's AdamW, unless apex is installed and the device is a GPU."""
    try:
        from apex.optimizers import FusedAdam  # noqa: F401
    except ImportError:
        raise UserError(
            "--adam-impl apex needs NVIDIA's apex, built from https://github.com/NVIDIA/apex "
            "with APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation . (the "
            "`apex` on PyPI is another project); or use --adam-impl torch"
        ) from None
    if device.type != "cuda":
        raise UserError("--adam-impl apex runs only on GPUs; use --adam-impl torch")
