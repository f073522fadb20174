"""gloo forgives what NCCL does not. These wrappers make it as strict, and take NCCL's branches.

An asynchronous output holds NaN until it is waited for, an input must not change meanwhile, every
handle must be waited for, and the ranks of a group must issue the same calls in the same order.
Each rank's calls are also recorded for the model of streams in `tests/streams.py`.
"""

import dataclasses
from collections import defaultdict

import torch

from megatron_lite.parallel import groups as groups_module
from megatron_lite.parallel.collectives import Group, Work
from tests.faults import inject, replace
from tests.streams import Timeline, stuck_calls


def _bits(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).clone()


def install(nccl_branches=True, timeline=None):
    """Wrap every collective of `Group` on this rank in the checks.

    Returns the function that ends the check, and gives each group's calls and the timeline.
    """
    calls = defaultdict(list)  # by the group's ranks
    unfinished = set()  # the numbers, on the timeline, of calls that nothing has waited for
    inside = []  # not empty within a collective, whose own messages are not checked again
    timeline = timeline or Timeline()

    def guard(name, outputs_and_inputs):
        def call(real, group, *arguments):
            if group.handle is None or inside:
                return real(group, *arguments)
            outputs, inputs = outputs_and_inputs(*arguments)
            if name != "exchange":
                is_uneven = len(arguments) > 2  # an all-to-all whose rows differ among the ranks
                kinds = [(x.shape[1:] if is_uneven else x.shape, x.dtype) for x in outputs + inputs]
                calls[group.ranks].append((name, kinds))
            # The collective runs on copies, so that the caller's tensors can be spoiled.
            copies = {id(x): x.detach().clone() for x in outputs + inputs}
            inside.append(name)
            work = real(group, *(_with_copies(argument, copies) for argument in arguments))
            inside.pop()
            for output in outputs:
                output.data.fill_(torch.nan if output.is_floating_point() else -(2**30))
            posted = [_bits(x) for x in outputs + inputs]
            number = timeline.post(name, group.handle.group_name, _parties(name, group, arguments))
            unfinished.add(number)

            def finish():
                unfinished.remove(number)
                timeline.wait(number)
                for x, before in zip(outputs + inputs, posted, strict=True):
                    assert torch.equal(_bits(x), before), f"a tensor of {name} changed in flight"
                for output in outputs:
                    output.data.copy_(copies[id(output)])

            return Work(work, then=finish)

        inject(Group, name, instead=call)

    for name in ("all_reduce", "all_reduce_max"):
        guard(name, lambda x: ([x], []))
    for name in ("all_gather", "reduce_scatter", "all_to_all"):
        guard(name, lambda output, source, *rows: ([output], [source]))
    guard("exchange", lambda sends, receives: ([x for _, x in receives], [x for _, x in sends]))
    if nccl_branches:
        replace(
            groups_module,
            "Group",
            lambda *fields: dataclasses.replace(Group(*fields), is_gloo=False),
        )

    def conclude():
        assert not unfinished, f"{len(unfinished)} collectives were never waited for"
        return dict(calls), timeline

    return conclude


def _parties(name, group, arguments):
    """Return the ranks that must meet for a call: the group's, or two for each message."""
    if name != "exchange":
        return [group.ranks]
    me = group.ranks[group.index]
    sends, receives = arguments
    sent = [(me, group.ranks[peer], me) for peer, _ in sends]  # unlike any group's ranks
    return sent + [(group.ranks[peer], me, group.ranks[peer]) for peer, _ in receives]


def _with_copies(argument, copies):
    """Replace each tensor in a collective's argument (tensor, splits or messages) by its copy."""
    if isinstance(argument, torch.Tensor):
        return copies[id(argument)]
    return [each if isinstance(each, int) else (each[0], copies[id(each[1])]) for each in argument]


def assert_keeps_order(run):
    """Within each group the ranks agree, and across groups no order of the streams deadlocks."""
    calls_by_rank, timelines = zip(*run.results, strict=True)
    for rank, calls in enumerate(calls_by_rank):
        assert calls, f"rank {rank} issued no collective"
        for ranks, issued in calls.items():
            assert issued == calls_by_rank[ranks[0]][ranks], f"rank {rank} differs in {ranks}"
    assert stuck_calls(timelines, one_queue=False) == []
    assert stuck_calls(timelines, one_queue=True) == []
