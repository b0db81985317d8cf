"""What the hand-offs share: epochs, prefetch and the position. It needs no framework."""

import json

import pytest
from support import numbers

import mdpipe as ds
from mdpipe.dataset._handoff import Batches


@pytest.fixture(autouse=True)
def in_process(fresh_config):
    ds.config.set_debug_mode(True)
    ds.config.set_seed(1)


def handed(dataset, prefetch=3):
    return Batches(dataset, lambda item: item[0].tolist, prefetch, False)


def test_a_state_is_that_of_the_last_item_delivered():
    dataset = numbers(70).shuffle(8).batch(2)
    batches, seen, states = handed(dataset), [], []
    for item in batches:
        seen.append(item)
        states.append(json.dumps(batches.state_dict()))
    seen += batches
    assert seen[:35] != seen[35:]
    for step, state in enumerate(states, 1):
        resumed = handed(dataset, prefetch=step % 3)
        resumed.load_state_dict(json.loads(state))
        assert [*resumed, *resumed] == seen[step:]


@pytest.mark.parametrize("size", [2, 20])
def test_a_loop_after_a_break_is_the_next_epoch(size):
    whole, broken = handed(numbers(size, shuffle=True)), handed(numbers(size, shuffle=True))
    assert next(iter(broken)) == next(iter(list(whole)))
    assert [*broken, *broken] == [*whole, *whole]


def test_an_error_comes_after_the_items_before_it():
    seen = []
    with pytest.raises(ds.PipelineError, match="row 4"):
        seen.extend(handed(numbers(9).map(lambda x: x + 0 // (int(x) - 4))))
    assert seen == [0, 1, 2, 3]


def test_a_foreign_state_is_refused():
    batches = handed(numbers(3))
    with pytest.raises(ValueError, match="not from"):
        batches.load_state_dict({"version": 1})
    with pytest.raises(ValueError, match="version is 2"):
        batches.load_state_dict(batches.state_dict() | {"version": 2})
