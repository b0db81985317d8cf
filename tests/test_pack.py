"""`pack` with several columns, segments, and whole documents."""

import json
import random

import numpy as np
import pytest
from support import debug_mode, numbers, plain, rows_of

import mdpipe as ds
from mdpipe._ops import pack_tape


@pytest.fixture(autouse=True)
def in_process():
    ds.config.set_debug_mode(True)
    ds.config.set_seed(1)


def documents(lengths, dtype=np.int64):
    """Token i of document d is 1000 * (d + 1) + i, and its "loss" is the negative of that."""

    def make(number):
        ids = (1000 * (number + 1) + np.arange(lengths[number])).astype(dtype)
        return ids, -ids, "another column"

    return numbers(len(lengths)).map(make, "x", ["ids", "loss", "name"])


def table(dataset):
    with dataset.create_dict_iterator(num_epochs=1, output_numpy=True) as rows:
        return [{name: value.tolist() for name, value in row.items()} for row in rows]


def test_one_column_alone_gives_just_that_column_and_a_short_last_row():
    packed = documents([3, 4]).pack("ids", 5, False)
    assert table(packed) == [{"ids": [1000, 1001, 1002, 2000, 2001]}, {"ids": [2002, 2003]}]


def test_several_columns_are_cut_together_and_get_segments():
    first, last = table(documents([3, 0, 4]).pack(["ids", "loss"], 5, False, pad_value={"loss": -100}))
    assert first == {
        "ids": [1000, 1001, 1002, 3000, 3001],
        "loss": [-1000, -1001, -1002, -3000, -3001],
        "segment_ids": [1, 1, 1, 2, 2],
        "positions": [0, 1, 2, 0, 1],
    }
    assert last == {
        "ids": [3002, 3003, 0, 0, 0],
        "loss": [-3002, -3003, -100, -100, -100],
        "segment_ids": [1, 1, 0, 0, 0],
        "positions": [0, 1, 0, 0, 0],
    }


@pytest.mark.parametrize("seed", range(12))
def test_best_fit_gives_each_token_once_and_cuts_only_what_is_longer_than_a_row(seed):
    rng = random.Random(seed)
    size, lengths = rng.choice([1, 7, 16]), [rng.choice([0, 1, 2, 3, 5, 8, 16, 35]) for _ in range(40)]
    packed = documents(lengths).pack(["ids", "loss"], size, strategy="best_fit", buffer_size=1 + seed * 3)
    pieces = {}
    for ids, loss, segments, positions in rows_of(packed):
        assert len(ids) == size and segments[0] == 1 and (loss == -ids).all()
        assert not ids[segments == 0].any() and not positions[segments == 0].any()
        for segment in range(1, segments.max() + 1):
            piece = ids[segments == segment]
            assert positions[segments == segment].tolist() == list(range(len(piece)))
            pieces.setdefault(piece[0] // 1000 - 1, []).append((piece % 1000).tolist())
    assert pieces == {
        number: [list(range(length))[at : at + size] for at in range(0, length, size)]
        for number, length in enumerate(lengths)
        if length
    }


def test_best_fit_pads_little():
    lengths = np.random.default_rng(0).integers(20, 221, 2000).tolist()
    packed = documents(lengths).pack("ids", 512, strategy="best_fit", buffer_size=200)
    assert np.mean([segments == 0 for _, segments, _ in rows_of(packed)]) < 0.01


def test_a_pad_value_widens_the_type_of_every_row_alike():
    rows = rows_of(documents([4, 3], np.uint16).pack("ids", 4, strategy="best_fit", pad_value=-1))
    assert [(ids.dtype, ids[-1]) for ids, _, _ in rows] == [(np.int32, 1003), (np.int32, -1)]


def test_elements_may_have_axes():
    frames = numbers(3).map(lambda x: np.full((x + 1, 2), x + 1.5, np.float32))
    rows = table(frames.pack("x", 4, strategy="best_fit", segments=False))
    assert rows == [{"x": [[1.5] * 2] + [[3.5] * 2] * 3}, {"x": [[2.5] * 2] * 2 + [[0, 0]] * 2}]


def test_a_bad_row_is_left_out():
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.REPLACE)
    packed = numbers(4).map(lambda x: np.full(2, 6 // int(x))).pack("x", 4, strategy="best_fit")
    assert [row["x"] for row in table(packed)] == [[6, 6, 3, 3], [2, 2, 0, 0]]


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_resume_from_every_step(strategy, backend):
    lengths = [3, 0, 19, 5, 2, 8, 1, 4, 4, 0, 6, 11, 2, 3, 7, 1]
    dataset = documents(lengths).pack(["ids", "loss"], 8, False, strategy=strategy, buffer_size=5).shuffle(3)
    with debug_mode():
        expected = plain(rows_of(dataset))
    with dataset.create_tuple_iterator(output_numpy=True) as rows:
        states = [json.dumps(rows.state_dict()), *(json.dumps(rows.state_dict()) for _ in rows)]
        for step, state in enumerate(states):
            rows.load_state_dict(json.loads(state))
            assert plain(list(rows)) == expected[step:]


def test_it_serialises(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": [1, 2], "b": [3, 4]}\n{"a": [5], "b": [6]}\n')
    source = ds.JsonlDataset(tmp_path / "a.jsonl", shuffle=False)
    for strategy in ("concat", "best_fit"):
        packed = source.pack(["a", "b"], 4, False, strategy=strategy, pad_value={"b": -1}, buffer_size=2)
        again = ds.deserialize(json.loads(json.dumps(ds.serialize(packed))))
        assert table(again) == table(packed) and table(again)[0]["b"] == [3, 4, 6, -1]


def test_columns_of_unequal_length_are_named():
    uneven = documents([2, 3]).map(lambda loss: loss[:2], "loss").pack(["ids", "loss"], 4)
    with pytest.raises(ds.PipelineError, match=r"(?s)row 1.*'ids' has 3 elements, 'loss' 2"):
        rows_of(uneven)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"strategy": "first_fit"}, ValueError, "strategy must be one of"),
        ({"pad_value": {"name": 1}}, ValueError, "pad_value names 'name'"),
        ({"pad_value": "0"}, TypeError, "pad_value must be a number"),
        ({"buffer_size": 0}, ValueError, "buffer_size"),
        ({"column": ["ids", "other"]}, ValueError, "names 'other'"),
        ({"column": ["ids", "positions"]}, ValueError, "two columns named 'positions'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        documents([1]).rename("loss", "positions").pack(**{"column": "ids", "length": 4} | arguments)


def mixed_documents(seed):
    """Mostly plain vectors, with empty and very long ones, and now and then one that must go singly."""
    chance = np.random.default_rng(seed)
    lengths = chance.choice([0, 1, 3, 8, 16, 19, 100], 400)
    types = np.where(chance.random(400) < 0.01 * (seed % 2), "int8", "int32")
    return [(chance.integers(99, size=n).astype(kind), np.ones(n)) for n, kind in zip(lengths, types)]


@pytest.mark.parametrize("seed", range(6))
def test_many_rows_at_once_give_the_rows_draws_and_states_of_one_at_a_time(seed, monkeypatch):
    def history(chunk, state=None):
        ds.config._set(chunk_units=chunk)
        with data.create_tuple_iterator(num_epochs=1, output_numpy=True) as rows:
            if state is not None:
                rows.load_state_dict(state)
            found = [(plain(row), rows.state_dict()) for row in rows]
        return [*found[:-1], found[-1][0]]  # at its end, a mix's record is as far as was prefetched

    ds.config.set_debug_mode(True)
    ds.config.set_seed(seed)
    data = ds.GeneratorDataset(mixed_documents(seed), ["ids", "loss"])
    data = ds.mix([data, data]) if seed % 3 == 1 else data
    options = [{}, {"pad_value": -(2**40)}, {"segments": False}][seed // 2]
    data = data.pack(["ids", "loss"], 16, False, **options).map(lambda x: x * ds.rng().random(), "loss")
    cuts, cut = [], pack_tape.cut
    monkeypatch.setattr(pack_tape, "cut", lambda *given: cuts.append(given[2]) or cut(*given))
    singly = history(1)
    assert not cuts
    assert history(23) == singly and sum(cuts) > len(singly) / 2
    assert history(40, singly[100][1]) == singly[101:]
