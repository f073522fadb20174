from collections import defaultdict

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_lite.pipeline.schedule import Exchange, Pass, schedule


def simulate(actions, chunks):
    """Play a schedule as NCCL would, and return the time at which the last stage is done.

    Each rank has one in-order queue of exchanges. A send blocks it until the matching receive is
    at the head of the peer's queue. Messages carry no tag: the nth from a rank meets the nth
    receive from it. A pass takes 1 forward and 2 backward, and messages take no time.
    """
    stages = len(actions)
    clock, next_action = [0] * stages, [0] * stages
    queues = [[] for _ in actions]  # of [time posted, sends, receives]
    arrived, made = [{} for _ in actions], [set() for _ in actions]
    free_at = [0] * stages  # when the head of each queue could start

    def depth(stage, work):
        return work.chunk * stages + stage

    def advance(stage):
        action = actions[stage][next_action[stage]]
        if isinstance(action, Exchange):
            assert all(work in made[stage] for _, work in action.sends)
            queues[stage].append([clock[stage], list(action.sends), list(action.receives)])
        else:
            is_source = depth(stage, action) == (chunks * stages - 1 if action.backward else 0)
            if not is_source and action not in arrived[stage]:
                return False
            assert not action.backward or Pass(action.chunk, action.microbatch) in made[stage]
            clock[stage] = max(clock[stage], arrived[stage].get(action, 0)) + 1 + action.backward
            made[stage].add(action)
        next_action[stage] += 1
        return True

    def deliver(stage):
        posted, sends, _ = queues[stage][0]
        for peer, work in sends:
            waiting = [r for r in queues[peer][0][2] if r[0] == stage] if queues[peer] else []
            if waiting:
                taken = waiting[0][1]
                assert (taken.microbatch, taken.backward) == (work.microbatch, work.backward)
                assert depth(peer, taken) - depth(stage, work) == (-1 if work.backward else 1)
                time = max(posted, queues[peer][0][0], free_at[stage], free_at[peer])
                arrived[peer][taken] = time
                sends.remove((peer, work))
                queues[peer][0][2].remove(waiting[0])
                for rank in (stage, peer):
                    if not any(queues[rank][0][1:]):
                        queues[rank].pop(0)
                        free_at[rank] = time
                return True
        return False

    progressed = True
    while progressed:
        progressed = False
        for stage in range(stages):
            while next_action[stage] < len(actions[stage]) and advance(stage):
                progressed = True
            while queues[stage] and deliver(stage):
                progressed = True
    assert next_action == [len(each) for each in actions] and not any(queues), "deadlock"
    return max(clock)


def passes(actions):
    return [action for action in actions if isinstance(action, Pass)]


@given(st.integers(1, 16), st.integers(1, 4), st.integers(1, 64), st.booleans())
@example(16, 4, 64, True)
@example(2, 3, 5, True)  # both directions go to one peer, and the last round is short
def test_a_schedule_runs_each_pass_once_and_never_deadlocks(stages, chunks, microbatches, training):
    chunks = chunks if stages > 1 else 1
    actions = schedule(stages, chunks, microbatches, training)
    simulate(actions, chunks)
    for each in actions:
        done = passes(each)
        assert len(done) == len(set(done)) == chunks * microbatches * (1 + training)
        order = defaultdict(list)
        for work in done:
            order[work.chunk, work.backward].append(work.microbatch)
        assert all(numbers == list(range(microbatches)) for numbers in order.values())


@given(st.integers(2, 16), st.integers(1, 4), st.integers(1, 64))
@example(16, 4, 64)
def test_the_bubble_is_that_of_the_megatron_paper(stages, chunks, microbatches):
    if chunks > 1:  # the paper's interleaving takes whole rounds
        microbatches = max(stages, microbatches - microbatches % stages)
    busy = 3 * chunks * microbatches
    idle = simulate(schedule(stages, chunks, microbatches, True), chunks) - busy
    assert idle / busy == pytest.approx((stages - 1) / (chunks * microbatches))


@given(st.integers(1, 16), st.integers(1, 64))
def test_a_stage_holds_no_more_microbatches_than_1f1b_needs(stages, microbatches):
    for stage, actions in enumerate(schedule(stages, 1, microbatches, True)):
        held = most = 0
        for work in passes(actions):
            held += -1 if work.backward else 1
            most = max(most, held)
        assert most == min(stages - stage, microbatches)


def test_the_simulator_notices_a_deadlock():
    first, second = (list(each) for each in schedule(2, 1, 2, True))
    exchanges = [n for n, action in enumerate(first) if isinstance(action, Exchange)]
    first.insert(0, first.pop(exchanges[-1]))  # a receive that blocks the sends behind it
    with pytest.raises(AssertionError, match="deadlock"):
        simulate([first, second], 1)
