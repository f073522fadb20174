"""gloo forgives what NCCL does not. These wrappers make it as strict, and take NCCL's branches.

An asynchronous output holds NaN until it is waited for, an input must not change meanwhile, every
handle must be waited for, and the ranks of a group must issue the same calls in the same order.
"""

import dataclasses
import functools
from collections import defaultdict

import torch

from megatron_lite.parallel import groups as groups_module
from megatron_lite.parallel.comm import Group, Work


def _bits(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).clone()


def install(nccl_branches=True):
    """Returns the function that ends the check, and gives each group's calls."""
    calls, unfinished, inside = defaultdict(list), set(), []

    def guard(name, outputs_and_inputs):
        real = getattr(Group, name)

        @functools.wraps(real)
        def call(group, *arguments):
            if group.handle is None or inside:
                return real(group, *arguments)
            outputs, inputs = outputs_and_inputs(*arguments)
            if name != "exchange":
                calls[group.ranks].append((name, [(x.shape, x.dtype) for x in outputs + inputs]))
            # The collective runs on copies, so that the caller's tensors can be spoiled.
            copies = {id(x): x.detach().clone() for x in outputs + inputs}
            inside.append(name)
            work = real(group, *(_swap(argument, copies) for argument in arguments))
            inside.pop()
            for output in outputs:
                output.data.fill_(torch.nan if output.is_floating_point() else -(2**30))
            posted, token = [_bits(x) for x in outputs + inputs], object()
            unfinished.add(token)

            def finish():
                unfinished.remove(token)
                for x, before in zip(outputs + inputs, posted, strict=True):
                    assert torch.equal(_bits(x), before), f"a tensor of {name} changed in flight"
                for output in outputs:
                    output.data.copy_(copies[id(output)])

            return Work(work, then=finish)

        setattr(Group, name, call)

    guard("all_reduce", lambda x: ([x], []))
    for name in ("all_gather", "reduce_scatter", "all_to_all"):
        guard(name, lambda output, source: ([output], [source]))
    guard("exchange", lambda sends, receives: ([x for _, x in receives], [x for _, x in sends]))
    if nccl_branches:
        groups_module.Group = lambda *fields: dataclasses.replace(Group(*fields), is_gloo=False)

    def conclude():
        assert not unfinished, f"{len(unfinished)} collectives were never waited for"
        return dict(calls)

    return conclude


def _swap(argument, copies):
    if isinstance(argument, torch.Tensor):
        return copies[id(argument)]
    return [(peer, copies[id(tensor)]) for peer, tensor in argument]


def assert_same_order(run):
    for rank, calls in enumerate(run.results):
        assert calls, f"rank {rank} issued no collective"
        for ranks, issued in calls.items():
            assert issued == run.results[ranks[0]][ranks], f"rank {rank} differs in group {ranks}"
