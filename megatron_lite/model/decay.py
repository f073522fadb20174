"""How fast each head of a recurrent layer forgets. Gated DeltaNet takes this from Mamba-2."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.model.layer import LayerConfig

FIRST_RATES = (1.0, 16.0)


class Decay(nn.Module):
    """A head's state shrinks by exp(-A dt) at each token, for its rate A and the token's step dt.

    Both parameters stay in fp32, since an error in them compounds over all of a sequence's tokens.
    """

    def __init__(self, layer: LayerConfig, heads: int, *, draws_steps: bool) -> None:
        super().__init__()
        self.A_log = layer.parameter(heads, split=True, fp32=True, init=_draw_log_rates)
        init = _draw_step_biases if draws_steps else nn.init.ones_
        self.dt_bias = layer.parameter(heads, split=True, fp32=True, init=init)

    def time_step(self, x: Tensor) -> Tensor:
        """Turn the input projection's x [s, b, heads] into positive steps, in fp32."""
        return F.softplus(x.float() + self.dt_bias)

    def forward(self, time_step: Tensor) -> Tensor:
        """The logarithm of each token's decay, as [s, b, heads]."""
        return -self.A_log.exp() * time_step


def _draw_log_rates(values: Tensor) -> None:
    values.uniform_(*FIRST_RATES).log_()


def _draw_step_biases(values: Tensor) -> None:
    """Draw biases whose steps, at an input of 0, are log-uniform from 0.001 to 0.1."""
    steps = 10 ** torch.empty_like(values).uniform_(-3, -1)
    values.copy_(steps.expm1().log())  # the inverse of softplus
