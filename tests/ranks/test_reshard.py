"""From the states of all ranks to another number of ranks: every token of every document comes once."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from support import numbers

import mdpipe as ds


@pytest.fixture(autouse=True)
def in_process():
    ds.config.set_debug_mode(True)
    ds.config.set_seed(5)


def corpus(number, size):
    return ds.NumpySlicesDataset(1000 * number + np.arange(1, size + 1), "x")


def tokens_of(document):
    """All tokens differ, and none is 0, which pads. A few documents are empty, and a few are long."""
    return 100 * document + np.arange([3, 1, 0, 6, 2, 23, 4, 5, 2][document % 9])


def tokenise(documents):
    return [tokens_of(int(each)) for each in documents]


def is_kept(document):
    return document % 5 != 0


def mixed(shard, on_end="continue", weights=(3, 1, 2)):
    return ds.mix([shard(corpus(1, 31)), shard(corpus(2, 6)), shard(corpus(3, 17))], weights, on_end=on_end)


def text(rows):
    return rows.filter(is_kept).map(tokenise, batched=True, group_size=4)


PIPELINES = {
    "best fit": lambda shard: text(mixed(shard)).pack("x", 8, strategy="best_fit", buffer_size=4).batch(2),
    "concat": lambda shard: text(mixed(shard)).shuffle(3).pack("x", 7, False),
    "a shuffle of packed rows": lambda shard: text(mixed(shard)).pack(["x"], 4, False).shuffle(5).batch(2),
    "each corpus packed": lambda shard: ds.mix(
        [text(shard(corpus(number, 15))).pack("x", 5, False) for number in (1, 2)], on_end="continue"
    ),
    "repeats": lambda shard: text(shard(corpus(1, 7)).repeat(4) + shard(corpus(2, 9))).pack("x", 6, False),
    "packed, then repeated": lambda shard: text(shard(corpus(1, 9))).pack("x", 5, False).repeat(3).shuffle(4),
    "buckets": lambda shard: text(mixed(shard)).bucket_batch_by_length("x", [3], [3, 2]).shuffle(2),
    "shuffled batches": lambda shard: shard(corpus(1, 41)).filter(is_kept).batch(3).shuffle(3),
    "a batched map": lambda shard: shard(corpus(1, 41)).map(lambda xs: xs, batched=True, group_size=4),
    "zip": lambda shard: shard(corpus(1, 30).zip(numbers(30).rename("x", "y"))).shuffle(4),
    "rows": lambda shard: shard(corpus(1, 30)).map(abs),
}


def run(make, count, states=None, steps=None, exact=True, **sharding):
    """What each rank gets, in `steps` or to the end of the epoch, and their states after that."""
    items, saved = [], []
    for rank in range(count):
        dataset = make(lambda rows, rank=rank: rows.shard(count, rank, exact=exact, **sharding))
        with dataset.create_tuple_iterator(output_numpy=True) as rows:
            if states is not None:
                rows.load_state_dict(states)
            # In a job of the same size, a rank that had finished goes on with the next epoch.
            over = states is not None and rows.state_dict()["epoch"] > min(s["epoch"] for s in states)
            items.append([] if over else list(islice(rows, steps[rank] if type(steps) is list else steps)))
            saved.append(json.loads(json.dumps(rows.state_dict())))
    return items, saved


def tokens(ranks):
    return Counter(token for items in ranks for item in items for token in item[0].ravel().tolist() if token)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", PIPELINES)
def test_each_token_comes_once_through_several_changes(name, seed):
    make, rng = PIPELINES[name], random.Random(f"{name}{seed}")
    seen, states = Counter(), None
    for count in [rng.randint(1, 4) for _ in range(3)]:
        steps = [rng.randint(0, 4) for _ in range(count)] if seed % 2 else rng.randint(0, 3)
        items, states = run(make, count, states, steps)
        seen += tokens(items)
        if all(state["epoch"] for state in states):
            break
        rng.shuffle(states)
    else:
        seen += tokens(run(make, 5, states)[0])
    assert seen == tokens(run(make, 1)[0])


@pytest.mark.parametrize("name", ["best fit", "a shuffle of packed rows", "repeats"])
def test_a_new_rank_resumes_exactly_from_every_step_and_then_has_a_usual_epoch(name):
    make = PIPELINES[name]
    states = run(make, 3, steps=2)[1]
    with make(lambda rows: rows.shard(2, 1, exact=True)).create_tuple_iterator(output_numpy=True) as rows:
        rows.set_epoch(1)
        second = [row[0].tolist() for row in rows]
        rows.load_state_dict(states)
        steps = [(rows.state_dict(), None), *((rows.state_dict(), row[0].tolist()) for row in rows)]
        assert "handed" not in json.dumps(rows.state_dict())
        for at, (state, _) in enumerate(steps):
            rows.load_state_dict(json.loads(json.dumps(state)))
            assert [row[0].tolist() for row in rows] == [item for _, item in steps[at + 1 :]]
        assert [row[0].tolist() for row in rows] == second


@pytest.mark.slow
def test_on_pools_that_had_read_ahead():
    make = PIPELINES["a shuffle of packed rows"]
    expected = tokens(run(make, 1)[0])
    ds.config.set_debug_mode(False)
    first, states = run(make, 2, steps=2)
    second, states = run(make, 1, states, 3)
    ds.config.set_debug_mode(True)
    assert tokens(first) + tokens(second) + tokens(run(make, 3, states)[0]) == expected


def test_pieces_of_one_document_with_a_gap_between_them_are_two_segments():
    def make(shard):
        return shard(corpus(1, 1)).map(lambda x: np.arange(1, 61)).pack(["x"], 6).shuffle(4)

    gaps = 0
    for steps in range(1, 6):
        _, states = run(make, 1, steps=steps)
        for ids, segments, _ in run(make, 2, states)[0][0]:
            assert ((np.diff(ids) == 1) == (np.diff(segments) == 0)).all()
        gaps += len(states[0]["buffers"][-1][2]["held"])
    assert gaps


def test_in_an_endless_mix_each_round_of_each_corpus_is_finished_once():
    def make(shard):
        parts = [shard(corpus(1, 5)).repeat(), shard(corpus(2, 40)).repeat()]
        # The fraction, which is the row's draw, tells the rounds apart.
        return ds.mix(parts).map(lambda x: x + ds.rng().random()).filter(lambda x: x % 1 < 0.8).shuffle(4)

    first, states = run(make, 2, steps=[25, 3])
    second, states = run(make, 4, states, 2)
    third, _ = run(make, 3, states, 90)
    seen = tokens(first) + tokens(second) + tokens(third)
    assert set(seen.values()) == {1}
    assert set(tokens(run(make, 1, steps=70)[0])) <= set(seen)


def test_a_mix_that_repeats_ends_once_the_large_corpus_is_through():
    def make(shard):
        return mixed(shard, "repeat", (1, 3, 1))

    first, states = run(make, 2, steps=20)
    seen = tokens(first) + tokens(run(make, 3, states)[0])
    assert len(seen) == 31 + 6 + 17 and seen[2001] > 3


def test_changed_weights_a_schedule_and_the_counts_go_on():
    def make(shard):
        return mixed(shard, weights={0: [1, 0, 0], 12: [0, 0, 1]}).shuffle(2)

    def counts(count, states):
        found = []
        for rank in range(count):
            with make(lambda rows, rank=rank: rows.shard(count, rank)).create_tuple_iterator() as rows:
                rows.load_state_dict(states)
                found.append(rows.stats().ops[-2].drawn)
        return np.sum(found, axis=0).tolist()

    first, states = run(make, 2, steps=3, exact=False)
    assert counts(3, states) == [6, 0, 0]
    seen = tokens(first) + tokens(run(make, 3, states)[0])
    assert Counter(token // 1000 for token in seen.elements()) == {1: 12, 3: 17}

    with make(lambda rows: rows).create_tuple_iterator() as rows:
        next(rows)
        rows.set_mix_weights([0, 1, 0])
        states = [rows.state_dict()]
    assert sorted(tokens(run(make, 2, states)[0])) == list(range(2001, 2007))


@pytest.mark.parametrize("wrap", ["take", "steps_per_epoch"])
def test_a_count_of_steps_goes_on(wrap):
    def make(shard):
        packed = text(mixed(shard)).pack("x", 4).batch(1)
        return packed.take(7) if wrap == "take" else packed

    sharding = {"exact": False} | ({} if wrap == "take" else {"steps_per_epoch": 7})
    first, states = run(make, 2, steps=3, **sharding)
    second, states = run(make, 3, states, 1, **sharding)
    third, _ = run(make, 2, states, **sharding)
    assert [len(items) for items in third] == [3, 3]
    assert set((tokens(first) + tokens(second) + tokens(third)).values()) == {1}


def test_ranks_that_would_have_taken_equal_steps_still_do(caplog):
    def make(shard):
        return shard(corpus(1, 60)).shuffle(8).batch(2)

    first, states = run(make, 2, steps=4, exact=False)
    second, _ = run(make, 4, states, exact=False)
    assert len(set(map(len, second))) == 1
    assert len(tokens(first) + tokens(second)) == 60
    assert "rows a second time, so that all ranks take as many steps" in caplog.text


def test_where_one_state_would_serve_the_global_batches_stay_the_same():
    def job(count):
        return lambda shard: shard(corpus(1, 32)).batch(8 // count)

    expected = run(job(4), 4, exact=False)[0]
    found = run(job(2), 2, run(job(4), 4, steps=1, exact=False)[1], exact=False)[0]
    for step in range(3):
        assert tokens([[each[step]] for each in found]) == tokens([[each[step + 1]] for each in expected])


def test_the_same_ranks_each_go_on_with_their_own_stream_and_copies_do_no_harm():
    make = PIPELINES["best fit"]
    whole, states = run(make, 2)[0], run(make, 2, steps=2)[1]
    for rest, items in zip(run(make, 2, states + states)[0], whole):
        assert [item[0].tolist() for item in rest] == [item[0].tolist() for item in items[2:]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda shard: shard(corpus(1, 30)).flat_map(lambda x: [x, x]),
            r"FlatMapOp\(ID:2\) cannot be traced",
        ),
        (lambda shard: shard(corpus(1, 30)).map(abs, stateful=True), "is stateful"),
        (lambda shard: shard(corpus(1, 30)).take(9).filter(bool), "TakeOp counts each rank's rows"),
        (lambda shard: shard(corpus(1, 30)).batch(2).pack("x", 3), "made of several documents"),
        (lambda shard: ds.mix([shard(corpus(1, 30)), corpus(2, 30)]), "not all sharded alike"),
        (lambda shard: shard(ds.GeneratorDataset(lambda: iter(range(30)), "x")), "no order that all ranks"),
        (
            lambda shard: shard(corpus(1, 30)).filter(bool).zip(shard(numbers(30).rename("x", "y"))),
            "would pair other rows",
        ),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=f"from 2 ranks, and cannot go on as shard 0 of 3.*{message}"):
        run(make, 3, run(make, 2, steps=1)[1])


def test_states_that_are_not_those_of_one_job_are_refused():
    make = PIPELINES["concat"]
    early, late, other = run(make, 3, steps=1)[1], run(make, 3, steps=2)[1], run(make, 2, steps=1)[1]
    ds.config.set_seed(6)
    for states, message in [
        ([], "the ranks of one job"),
        (early[:2] + other[:1], "the ranks of one job"),
        ([early[0], early[2]], "lacks that of shard 1"),
        (early + late[:1], "two of the states are from shard 0"),
        (early[:2] + run(make, 3, steps=1)[1][2:], "different seeds"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(make, 4, states)


def test_one_state_of_a_job_that_took_over_does_not_serve_another_rank():
    def make(shard):
        return shard(corpus(1, 60)).shuffle(8).batch(2)

    states = run(make, 3, run(make, 2, steps=4, exact=False)[1], 1, exact=False)[1]
    with (
        make(lambda rows: rows.shard(3, 1)).create_tuple_iterator() as rows,
        pytest.raises(ValueError, match="what the ranks of an earlier job had left"),
    ):
        rows.load_state_dict(states[0])
