from dataclasses import replace

import pytest
from tune_support import MIB, ROOMY, changes, op, window

from mdpipe._tune import classic

WORKERS, DEPTH = "num_parallel_workers", "prefetch_size"


def chain(source=None, middle=None, last=None, **fields):
    """Three ops that no rule applies to, unless told otherwise; data is the bottleneck."""
    return window(
        op("source", **{"full": 0.7, **(source or {})}),
        op("map", ["source"], **(middle or {})),
        op("batch", ["map"], **(last or {})),
        **fields,
    )


def decided(epoch, budget=ROOMY):
    return changes(classic.decide(classic.ClassicState(), epoch, budget)[1])


@pytest.mark.parametrize(("full", "verdict"), [(0.74, "data"), (0.75, "network"), (3.0, "network")])
def test_the_verdict_turns_at_three_quarters(full, verdict):
    state, _ = classic.decide(classic.ClassicState(), chain(last={"full": full}), ROOMY)
    assert state.bottleneck == verdict


@pytest.mark.parametrize(("full", "expected"), [(0.34, {("map", WORKERS): 4}), (0.36, {})])
def test_an_op_with_a_fuller_input_gains_two_workers(full, expected):
    assert decided(chain(middle={"full": full}, last={"full": 0.3})) == expected


def test_a_source_has_a_full_input():
    assert decided(chain(source={"full": 0.6})) == {("source", WORKERS): 4}


@pytest.mark.parametrize(("cpu", "expected"), [(0.76, {("map", WORKERS): 4}), (0.74, {})])
def test_busy_workers_gain_two_more(cpu, expected):
    assert decided(chain(middle={"cpu": cpu})) == expected


@pytest.mark.parametrize(
    ("cpu", "fed", "deeper"), [(0.34, 0.49, True), (0.36, 0.49, False), (0.34, 0.51, False)]
)
def test_an_idle_op_with_a_low_input_gains_four_slots(cpu, fed, deeper):
    expected = {("batch", DEPTH): 8} if deeper else {}
    assert decided(chain(middle={"full": fed}, last={"cpu": cpu, "full": 0.4})) == expected


def test_an_idle_op_with_a_fuller_output_gains_four_slots():
    found = decided(chain(source={"full": 0.55}, middle={"cpu": 0.1, "full": 0.95}, last={"full": 0.7}))
    assert found["map", DEPTH] == 8


@pytest.mark.parametrize(
    ("middle", "budget", "workers", "limit"),
    [
        ({"workers": 15}, ROOMY, 16, None),
        ({"workers": 16}, ROOMY, None, "the CPU count"),
        ({"max_workers": 3}, ROOMY, 3, None),
        ({"min_workers": 2, "max_workers": 2}, ROOMY, None, "its own limit"),
        ({"workers": 1, "sequential": True}, ROOMY, None, "its own limit"),
        ({}, replace(ROOMY, processes=6), None, "the process budget"),
        ({"worker_bytes": 10 * MIB}, replace(ROOMY, memory_bytes=25 * MIB), None, "the memory budget"),
    ],
)
def test_workers_stay_within_limits_and_a_refusal_says_why(middle, budget, workers, limit):
    state, actions = classic.decide(classic.ClassicState(), chain(middle={"cpu": 0.9, **middle}), budget)
    assert changes(actions).get(("map", WORKERS)) == workers
    assert [limit in note for note in state.notes] == ([True] if limit else [])


def test_queues_stop_at_128_and_at_the_memory_budget():
    starved = {"cpu": 0.1, "full": 0.4}
    assert decided(chain(middle={"full": 0.4}, last={**starved, "depth": 126})) == {("batch", DEPTH): 128}
    heavy = chain(middle={"full": 0.4}, last={**starved, "slot_bytes": MIB})
    assert decided(heavy, replace(ROOMY, memory_bytes=7 * MIB)) == {("batch", DEPTH): 5}


def test_it_acts_only_at_an_epochs_end_and_on_the_whole_epoch():
    state, actions = classic.decide(
        classic.ClassicState(), chain(middle={"cpu": 1.0}, epoch_end=False), ROOMY
    )
    assert not actions
    _, actions = classic.decide(state, chain(middle={"cpu": 0.6}), ROOMY)
    assert changes(actions) == {("map", WORKERS): 4}


def test_memory_phase_halves_one_queue_at_a_time_and_undoes_a_harmful_cut():
    def epoch(state, source, middle, full):
        depths = chain(source={"depth": source}, middle={"depth": middle}, last={"full": full})
        state, actions = classic.decide(state, depths, ROOMY)
        return state, changes(actions)

    state, found = epoch(classic.ClassicState(), 8, 4, 0.95)
    assert found == {("source", DEPTH): 4}
    state, found = epoch(state, 4, 4, 0.94)
    assert found == {("source", DEPTH): 2}
    state, found = epoch(state, 2, 4, 0.91)
    assert found == {("source", DEPTH): 4}
    state, found = epoch(state, 4, 4, 0.94)
    assert found == {("map", DEPTH): 2}
    state, found = epoch(state, 4, 1, 0.94)
    assert found == {("batch", DEPTH): 2}
