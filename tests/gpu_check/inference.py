"""python -m tests.gpu_check.inference DEVICE FOLDER: a loaded model, against the CPU's."""

import sys

import torch

from megatron_lite import api
from tests.cuda import driver
from tests.kernels.twins import assert_near

PROMPTS = [[5], [7, 8, 9, 10, 11, 12, 13], [7, 8, 3]]  # of different lengths, in one batch
BF16_TOLERANCE = 0.05  # for the logits' error over their norm


def results_of(model):
    """The logits, a gradient, and the greedy continuations of a batch."""
    ids = torch.arange(40, device=model.device).view(2, 20)
    logits = model(ids)
    logits.float().logsumexp(2).mean().backward()
    gradient = next(model.parameters()).grad
    continuations = model.generate(PROMPTS, 8, temperature=0, ignore_eod=True)
    return logits.detach().float().cpu(), gradient.cpu(), continuations


def compare(folder, device):
    """The checkpoint gives the CPU's results on the device, and nearly the CPU's logits in bf16."""
    logits, gradient, continuations = results_of(api.load(folder, device=device))
    cpu_logits, cpu_gradient, cpu_continuations = results_of(api.load(folder, device="cpu"))
    assert_near(logits, cpu_logits, torch.float32)
    assert_near(gradient, cpu_gradient, torch.float32)
    assert continuations == cpu_continuations, (continuations, cpu_continuations)

    bf16_model = api.load(folder, device=device, dtype="bf16")
    assert_logits_are_near(bf16_model, cpu_logits)
    assert_a_seed_repeats_its_samples(bf16_model)


def assert_logits_are_near(bf16_model, expected):
    logits, _, _ = results_of(bf16_model)
    error = (logits - expected).norm() / expected.norm()
    assert error < BF16_TOLERANCE, error


def assert_a_seed_repeats_its_samples(model):
    samples = [model.generate(PROMPTS, 8, top_k=5, top_p=0.9, seed=1) for _ in range(2)]
    assert samples[0] == samples[1], "one seed gave two samples"


if __name__ == "__main__":
    device, folder = sys.argv[1:]
    if driver.lacks_values():
        results_of(api.load(folder, device=device))
    else:
        compare(folder, device)
