"""Real exchanges between ranks. NCCL's calls are made for their checks, and gloo moves the data.

A result arrives only when its work is waited for, so code that reads it sooner gets old values.
"""

import torch
import torch.distributed as dist

from tests.cuda.simulation.graphs import launch, on_the_cpu
from tests.cuda.simulation.memory import checks_only, on_host

COLLECTIVES = (
    "all_reduce",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_to_all_single",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
)
_GLOO_TWINS = {}  # of NCCL's groups


def carry_over_gloo():
    dist.new_group = _with_a_twin(dist.new_group)
    dist.destroy_process_group = _and_its_twin(dist.destroy_process_group)
    dist.batch_isend_irecv = _carried_messages(dist.batch_isend_irecv)
    for name in COLLECTIVES:
        if hasattr(dist, name):
            setattr(dist, name, _carried(getattr(dist, name)))


class _Work:
    """NCCL's work, and gloo's beside it. `start` gives gloo's works and what they fill."""

    def __init__(self, real_works, start, targets):
        self._real_works = real_works
        self._targets = targets
        launch(lambda: self._start(start))

    def _start(self, start):
        self._works, self._landings = start()

    def wait(self):
        for work in self._real_works:
            work.wait()
        self._real_works = []  # they hold the tensors, which a graph must not
        launch(self._finish)

    def _finish(self):
        for work in self._works:
            work.wait()
        for target, landing in zip(self._targets, self._landings, strict=True):
            target.copy_(landing)
        self._works = self._landings = None


def _with_a_twin(new_group):
    def new_groups(ranks, timeout, backend, *rest, **options):
        group = new_group(ranks, timeout, backend, *rest, **options)
        if backend == "nccl":
            _GLOO_TWINS[group] = new_group(ranks, timeout, "gloo")
        return group

    return new_groups


def _and_its_twin(destroy):
    def destroy_both(group=None):
        if group in _GLOO_TWINS:
            destroy(_GLOO_TWINS.pop(group))
        destroy(group)

    return destroy_both


def _carried(collective):
    def carry(output, *rest, group=None, async_op=False, **options):
        if group not in _GLOO_TWINS:
            return collective(output, *rest, group=group, async_op=async_op, **options)
        with on_the_cpu(), checks_only():
            real_work = collective(output, *rest, group=group, async_op=True, **options)
            target, sources = on_host((output, rest))
        twin = _GLOO_TWINS[group]

        def start():
            landing = target.clone()
            copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in sources]
            return [collective(landing, *copies, group=twin, async_op=True, **options)], [landing]

        work = _Work([real_work], start, [target])
        return work if async_op else work.wait()

    return carry


def _carried_messages(exchange):
    def carry(operations):
        twin = _GLOO_TWINS.get(operations[0].group)
        if twin is None:
            return exchange(operations)
        with on_the_cpu(), checks_only():
            real_works = exchange(operations)
            messages = [(each.op, on_host(each.tensor), each.peer) for each in operations]

        def start():
            copies = [dist.P2POp(call, x.clone(), peer, twin) for call, x, peer in messages]
            return exchange(copies), [each.tensor for each in copies if each.op is dist.irecv]

        targets = [x for call, x, _ in messages if call is dist.irecv]
        return [_Work(real_works, start, targets)]

    return carry
