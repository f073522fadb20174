"""Observing a group's collectives, and telling live groups of equal sizes apart."""

import time
from datetime import timedelta

import torch

from megatron_lite.api import parallel_groups
from megatron_lite.parallel.collectives import Observer
from megatron_lite.parallel.context import ContextRegion
from megatron_lite.parallel.experts import Dispatcher
from megatron_lite.parallel.groups import CPU, make_groups
from megatron_lite.parallel.labels import label_of
from megatron_lite.parallel.layout import Layout
from megatron_lite.training.guards.wait_timer import WaitTimer
from megatron_lite.training.stopwatch import Stopwatch
from tests.ranks import Job


class Recorder(Observer):
    def __init__(self):
        self.events = []

    def before_sending(self, sent):
        self.events.append(("sent", [x.tolist() for x in sent]))

    def wait_for(self, work, received):
        work.wait()
        self.events.append(("received", [x.tolist() for x in received]))


def _observe_some_collectives():
    recorder = Recorder()
    with parallel_groups(device="cpu") as groups:
        x = torch.tensor([1.0, 2.0]) + 10 * groups.rank
        groups.world.all_reduce(x.clone()).wait()
        with groups.observed_by(recorder):
            groups.world.all_reduce(x.clone()).wait()
            work = groups.world.reduce_scatter(torch.empty(1), x)
        work.wait()
        work.wait()
        groups.world.all_reduce(x.clone()).wait()
    return recorder.events


def test_an_observer_sees_once_each_transfer_that_starts_while_it_is_attached():
    first, _ = Job(2, _observe_some_collectives).wait().succeeded().results
    assert first == [
        ("sent", [[1, 2]]),
        ("received", [[12, 14]]),
        ("sent", [[2]]),
        ("received", [[11]]),
    ]


def _time_a_wait_for_a_late_rank():
    waiting = Stopwatch(CPU)
    elapsed = Stopwatch(CPU)
    with parallel_groups(device="cpu") as groups:
        groups.world.all_reduce(torch.zeros(1)).wait()
        time.sleep(0.5 * groups.rank)
        with groups.observed_by(WaitTimer(waiting)), elapsed.timing():
            groups.world.reduce_scatter(torch.empty(1), torch.ones(2)).wait()
    return waiting.take_seconds(), elapsed.take_seconds()


def test_a_wait_for_a_collective_made_of_messages_is_timed_once():
    (waiting, elapsed), _ = Job(2, _time_a_wait_for_a_late_rank).wait().succeeded().results
    assert 0 < waiting <= elapsed


def _use_the_first_of_two_equal_groups():
    layout = Layout(context=2, expert=2, expert_tensor=1)
    with parallel_groups(device="cpu"):
        both = [make_groups(layout, CPU, "gloo", timedelta(minutes=1)) for _ in range(2)]
        dispatchers = [Dispatcher.of(groups, experts=2) for groups in both]
        regions = [ContextRegion(groups.context) for groups in both]
        recorders = [Recorder(), Recorder()]
        with both[0].observed_by(recorders[0]), both[1].observed_by(recorders[1]):
            x = torch.ones(2, 4)
            choices = torch.tensor([[0], [1]])
            dispatchers[0].apply(lambda rows, *_: rows, x, choices, torch.ones(2, 1), None)
            dispatchers[0].sum_over_batch(x)
            regions[0].enter(torch.ones(1, 1, 2, 1))
    labels = [dispatcher.label for dispatcher in dispatchers]
    return labels, [len(recorder.events) for recorder in recorders]


def test_operators_tell_equal_groups_apart_by_labels_that_all_ranks_agree_on():
    first, second = Job(2, _use_the_first_of_two_equal_groups).wait().succeeded().results
    assert first == second
    labels, (events_of_first, events_of_second) = first
    assert labels[0] != labels[1]
    assert events_of_first > 0
    assert events_of_second == 0


def _label_in_an_order_of_the_ranks_own():
    with parallel_groups(device="cpu"):
        groups = make_groups(Layout(context=2, expert=2, expert_tensor=1), CPU, "gloo")
        axes = sorted(["context", "replicas", "experts"], reverse=groups.rank == 1)
        return {axis: label_of(getattr(groups, axis)) for axis in axes}


def test_labels_do_not_depend_on_which_group_a_rank_uses_first():
    first, second = Job(2, _label_in_an_order_of_the_ranks_own).wait().succeeded().results
    assert first == second
    assert len(set(first.values())) == 3
