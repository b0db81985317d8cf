import json
from itertools import islice

import numpy as np
import pytest
from support import numbers

import mdpipe as ds
from mdpipe import vision


@pytest.fixture(autouse=True)
def in_process():
    ds.config.set_debug_mode(True)
    ds.config.set_seed(9)


def augmented(rows):
    """The whole part of a value is its row, and the fraction is its draw."""
    return numbers(rows, True).map(lambda x: x + np.random.random())


def start(make, count, rank, batch=8):
    return make(
        lambda dataset, **more: dataset.shard(count, rank, **more), batch // count
    ).create_tuple_iterator()


def global_batches(make, count, state=None):
    """What is left of this epoch, and all of the next."""
    ranks = []
    for rank in range(count):
        with start(make, count, rank) as batches:
            if state is not None:
                batches.load_state_dict(json.loads(json.dumps(state)))
            ranks.append([batch[0].tolist() for _ in range(2) for batch in batches])
    return [sorted(value for batch in step for value in batch) for step in zip(*ranks, strict=True)]


def states(make, count, rank, steps):
    with start(make, count, rank) as batches:
        return [batches.state_dict(), *(batches.state_dict() for _ in islice(batches, steps))]


ELASTIC = {
    "plain": lambda shard, size: shard(augmented(32)).batch(size),
    "a short last batch": lambda shard, size: shard(augmented(28)).batch(size),
    "dropped remainder": lambda shard, size: shard(augmented(35)).batch(size, True),
    "repeat after": lambda shard, size: shard(augmented(12)).batch(size).repeat(3).skip(1),
    "repeat before": lambda shard, size: shard(augmented(12)).repeat().batch(size).take(5),
    "concat": lambda shard, size: shard(augmented(12) + augmented(20)).batch(size),
    "zip": lambda shard, size: shard(augmented(24).zip(numbers(24).rename("x", "y"))).batch(size),
    "take": lambda shard, size: shard(augmented(50).take(24)).batch(size),
    "steps_per_epoch": lambda shard, size: shard(augmented(20), steps_per_epoch=5).batch(size),
}


@pytest.mark.parametrize(("before", "after"), [(4, 2), (1, 4)])
@pytest.mark.parametrize("name", ELASTIC)
def test_maxtext_1760_the_remaining_global_batches_are_the_same_from_every_step(name, before, after):
    expected = global_batches(ELASTIC[name], before)
    for step, state in enumerate(states(ELASTIC[name], before, before - 1, len(expected) // 2)):
        assert global_batches(ELASTIC[name], after, state) == expected[step:], step


def test_a_state_from_pools_that_had_read_ahead_to_the_short_batch():
    make = ELASTIC["a short last batch"]
    expected = global_batches(make, 4)
    ds.config.set_debug_mode(False)
    state = states(make, 4, 0, 3)[-1]
    assert global_batches(make, 1, state) == expected[3:]


def test_only_the_padding_of_the_last_batch_follows_the_new_size():
    def make(shard, size):
        return shard(augmented(21)).batch(size)

    expected, found = global_batches(make, 4)[1:3], global_batches(make, 2, states(make, 4, 0, 1)[-1])[:2]
    assert found[0] == expected[0]
    assert (len(found[1]), len(expected[1])) == (6, 8) and set(found[1]) < set(expected[1])


def test_one_ranks_state_serves_a_job_of_the_same_size():
    def make(shard, size):
        return shard(augmented(21) + augmented(6)).skip(1).shuffle(3).batch(size)

    assert global_batches(make, 4, states(make, 4, 0, 2)[-1]) == global_batches(make, 4)[2:]


def images():
    return ds.NumpySlicesDataset(np.zeros((32, 4, 4, 3), np.uint8))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda shard, size: shard(augmented(32)).batch(2), "global batch would change from 8 to 4"),
        (lambda shard, size: shard(augmented(32)), "global batch would change from 4 to 2"),
        (lambda shard, size: shard(augmented(32)).filter(bool).batch(size), r"FilterOp\(ID:3\)"),
        (lambda shard, size: shard(augmented(32)).shuffle(4).batch(size), "ShuffleOp holds rows"),
        (lambda shard, size: shard(augmented(32)).take(6).batch(size), "TakeOp counts"),
        (lambda shard, size: shard(augmented(30)).repeat(2).batch(size), "30 rows .* RepeatOp"),
        (lambda shard, size: shard(augmented(30)).batch(size, True), "3 steps, not 4"),
        (lambda shard, size: shard(augmented(32)).batch(size).batch(1), "one BatchOp"),
        (lambda shard, size: shard(augmented(32)).map(abs, stateful=True).batch(size), "MapOp"),
        (
            lambda shard, size: shard(ds.GeneratorDataset(lambda: iter(range(32)), "x")).batch(size),
            "Generator",
        ),
        (
            lambda shard, size: shard(images()).batch(size).map(vision.RandomVerticalFlip()),
            "RandomVerticalFlip",
        ),
    ],
)
def test_where_the_promise_cannot_hold_it_is_refused_by_name(make, message):
    state = states(make, 4, 1, 1)[-1]
    with start(make, 2, 0) as batches, pytest.raises(ValueError, match=f"shard 1 of 4.*0 of 2.*{message}"):
        batches.load_state_dict(state)


def test_skipped_rows_are_refused():
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
    with start(ELASTIC["plain"], 2, 0) as batches, pytest.raises(ValueError, match="SKIP"):
        batches.load_state_dict(states(ELASTIC["plain"], 4, 0, 1)[-1])


def test_a_function_on_batches_gets_a_warning(caplog):
    def make(shard, size):
        return shard(augmented(32)).batch(size, collate_fn=np.array)

    assert global_batches(make, 2, states(make, 4, 0, 1)[-1]) == global_batches(make, 4)[1:]
    assert "BatchOp calls on whole batches gets other random draws" in caplog.text


def test_between_epochs_any_pipeline_can_change_size():
    def make(shard, size):
        return shard(augmented(32), steps_per_epoch=3).filter(lambda x: x > 4).shuffle(4).batch(size)

    with start(make, 4, 0) as batches:
        list(batches)
        state = batches.state_dict()
    assert global_batches(make, 2, state)[:3] == global_batches(make, 2)[3:]
