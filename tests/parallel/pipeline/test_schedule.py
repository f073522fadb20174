from collections import defaultdict
from itertools import accumulate

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_lite.parallel.pipeline.schedule import (
    BACKWARD,
    FORWARD,
    SCHEDULES,
    WEIGHTS,
    Exchange,
    Pass,
    Pipeline,
    actions_of,
    in_flight,
)


def simulate(actions, chunks, schedule="1f1b"):
    """Play a schedule as NCCL would, and return the time at which the last stage is done.

    Each rank has one in-order queue of exchanges. A send blocks it until the matching receive is
    at the head of the peer's queue. Messages carry no tag: the nth from a rank meets the nth
    receive from it. A pass takes 1 and a whole backward pass 2, and messages take no time.
    """
    stages = len(actions)
    clock, next_action = [0] * stages, [0] * stages
    queues = [[] for _ in actions]  # of [time posted, sends, receives]
    arrived, made = [{} for _ in actions], [set() for _ in actions]
    free_at = [0] * stages  # when the head of each queue could start

    def depth(stage, work):
        is_going_up = schedule == "zero-bubble-v" and work.chunk
        return work.chunk * stages + (stages - 1 - stage if is_going_up else stage)

    def has_input(stage, work):
        if work.kind == WEIGHTS:
            return work._replace(kind=BACKWARD) in made[stage]
        source = depth(stage, work) + (1 if work.kind == BACKWARD else -1)
        is_own = any(
            depth(stage, work._replace(chunk=n)) == source and work._replace(chunk=n) in made[stage]
            for n in range(chunks)
        )
        return is_own or not 0 <= source < chunks * stages or work in arrived[stage]

    def advance(stage):
        action = actions[stage][next_action[stage]]
        if isinstance(action, Exchange):
            assert all(work in made[stage] for _, work in action.sends)
            queues[stage].append([clock[stage], list(action.sends), list(action.receives)])
        else:
            if not has_input(stage, action):
                return False
            assert action.kind == FORWARD or Pass(action.chunk, action.microbatch) in made[stage]
            time = 1 + (action.kind == BACKWARD and schedule == "1f1b")
            clock[stage] = max(clock[stage], arrived[stage].get(action, 0)) + time
            made[stage].add(action)
        next_action[stage] += 1
        return True

    def deliver(stage):
        posted, sends, _ = queues[stage][0]
        for peer, work in sends:
            waiting = [r for r in queues[peer][0][2] if r[0] == stage] if queues[peer] else []
            if waiting:
                taken = waiting[0][1]
                assert (taken.microbatch, taken.kind) == (work.microbatch, work.kind)
                assert depth(peer, taken) - depth(stage, work) == (
                    -1 if work.kind == BACKWARD else 1
                )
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


def idle_time(stages, chunks, microbatches, schedule="1f1b"):
    """In units of a stage's forward pass through all its chunks."""
    actions = actions_of(Pipeline(stages, chunks, microbatches, schedule))
    return simulate(actions, chunks, schedule) / chunks - 3 * microbatches


def most_held(actions, released_by):
    change = {FORWARD: 1, released_by: -1}
    return max(accumulate(change.get(work.kind, 0) for work in passes(actions)))


@pytest.mark.parametrize("schedule", SCHEDULES)
@given(st.integers(1, 16), st.integers(1, 4), st.integers(1, 64), st.booleans())
@example(16, 4, 64, True)
@example(2, 3, 5, True)  # both directions go to one peer, and the last round is short
def test_a_schedule_runs_each_pass_once_and_never_deadlocks(
    schedule, stages, chunks, microbatches, training
):
    chunks = 2 if schedule == "zero-bubble-v" else chunks if stages > 1 else 1
    actions = actions_of(Pipeline(stages, chunks, microbatches, schedule, training))
    simulate(actions, chunks, schedule)
    kinds = 1 + training * (1 + (schedule != "1f1b"))
    for each in actions:
        done = passes(each)
        assert len(done) == len(set(done)) == chunks * microbatches * kinds
        order = defaultdict(list)
        for work in done:
            order[work.chunk, work.kind].append(work.microbatch)
        assert all(numbers == list(range(microbatches)) for numbers in order.values())


@given(st.integers(2, 16), st.integers(1, 4), st.integers(1, 64))
@example(16, 4, 64)
def test_the_bubble_is_that_of_the_megatron_paper(stages, chunks, microbatches):
    if chunks > 1:  # the paper's interleaving takes whole rounds
        microbatches = max(stages, microbatches - microbatches % stages)
    assert idle_time(stages, chunks, microbatches) == pytest.approx(3 * (stages - 1) / chunks)


def test_the_zero_bubble_schedules_meet_their_targets_on_8_stages_of_16_microbatches():
    assert idle_time(8, 1, 16, "zero-bubble") == 7 <= 0.4 * idle_time(8, 1, 16)
    idle = idle_time(8, 2, 16, "zero-bubble-v")
    assert idle == 3.5 and idle / (idle + 3 * 16) < 0.08


@given(st.integers(2, 16), st.integers(1, 64))
def test_a_stage_holds_no_more_microbatches_than_1f1b_needs(stages, microbatches):
    for stage, actions in enumerate(actions_of(Pipeline(stages, 1, microbatches))):
        assert most_held(actions, BACKWARD) == min(stages - stage, microbatches)
    for schedule, chunks in (("zero-bubble", 1), ("zero-bubble-v", 2)):
        for actions in actions_of(Pipeline(stages, chunks, microbatches, schedule)):
            assert most_held(actions, WEIGHTS) <= chunks * min(stages, microbatches)


def test_the_simulator_notices_a_deadlock():
    first, second = (list(each) for each in actions_of(Pipeline(2, 1, 2)))
    exchanges = [n for n, action in enumerate(first) if isinstance(action, Exchange)]
    first.insert(0, first.pop(exchanges[-1]))  # a receive that blocks the sends behind it
    with pytest.raises(AssertionError, match="deadlock"):
        simulate([first, second], 1)


@given(st.sampled_from(list(SCHEDULES)), st.integers(1, 4), st.integers(1, 9), st.data())
def test_the_counts_in_flight_hold_the_peak_of_memory_for_any_sizes(
    schedule, stages, microbatches, data
):
    pipeline = Pipeline(stages, 2, microbatches, schedule)
    sizes = data.draw(st.lists(st.integers(0, 9), min_size=4, max_size=4))
    saved = sizes[:2]
    deferred = sizes[2:] if pipeline.defers_weights else [0, 0]
    for stage in range(stages):
        changes = []
        for chunk, _, kind in pipeline.order(stage):
            backward = deferred[chunk] - saved[chunk]
            by_kind = {FORWARD: saved[chunk], BACKWARD: backward, WEIGHTS: -deferred[chunk]}
            changes.append(by_kind[kind])
        assert (in_flight(pipeline, stage) @ sizes).max() == max(accumulate(changes))
