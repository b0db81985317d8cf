"""One row of a flat_map may give any number of rows, and where tasks cut them changes nothing."""

import contextlib
import itertools
import os
import random
import signal

import numpy as np
import pytest
from support import debug_mode, digest, first_column, numbers, rows_of

import mdpipe as ds
from mdpipe._ops import flat_map


@pytest.fixture
def small_pieces(monkeypatch):
    """In debug mode: three small rows to a piece."""

    def use():
        monkeypatch.setattr(flat_map, "_MAX_PIECE_BYTES", 1000)
        monkeypatch.setattr(flat_map, "_LEAST_PIECE_BYTES", 1000)

    ds.config.set_seed(3)
    ds.config.set_debug_mode(True)
    return use


HELD = np.random.default_rng(0)


def drawing(x):
    for k in range(int(x) * 5 % 11):
        yield np.array([x, k, random.random(), np.random.rand(), ds.rng().random(), HELD.random()])


def drawing_with_opencv(x):
    import cv2

    for k in range(9):
        yield cv2.randu(np.zeros(2), 0, 1) if k > 4 else np.zeros(2)


def failing(x):
    yield from (10 * x + k for k in range(8))
    if x == 2:
        raise ValueError("late")


@pytest.mark.parametrize("chunk", [1, 3])
@pytest.mark.parametrize("function", [drawing, drawing_with_opencv, lambda x: numbers(9, shuffle=True)])
def test_pieces_change_no_row_key_or_draw(function, chunk, small_pieces, monkeypatch):
    monkeypatch.setattr(ds.config, "_settings", ds.config.Settings(seed=3, debug=True, chunk_units=chunk))
    dataset = numbers(6).flat_map(function).map(lambda x: x + random.random())
    whole = digest(rows_of(dataset, 2))
    small_pieces()
    assert digest(rows_of(dataset, 2)) == whole


@pytest.mark.parametrize("mode", ["RETURN", "SKIP"])
@pytest.mark.parametrize("chunk", [1, 3])
def test_it_resumes_from_every_step_within_a_row(mode, chunk, small_pieces, monkeypatch):
    monkeypatch.setattr(ds.config, "_settings", ds.config.Settings(seed=3, debug=True, chunk_units=chunk))
    ds.config.set_error_samples_mode(ds.config.ErrorSamplesMode[mode])
    dataset = numbers(5).flat_map(drawing).shuffle(5)
    whole = first_column(dataset)
    small_pieces()
    state = None
    for step in range(len(whole)):
        with dataset.create_tuple_iterator(num_epochs=1, output_numpy=True) as iterator:
            if state is not None:
                iterator.load_state_dict(state)
            assert next(iterator)[0].tolist() == whole[step]
            state = iterator.state_dict()
            assert [row[0].tolist() for row in iterator] == whole[step + 1 :]


def test_a_row_that_fails_late_is_skipped_whole(small_pieces):
    small_pieces()
    ds.config.set_error_samples_mode(ds.config.ErrorSamplesMode.SKIP)
    assert first_column(numbers(4).flat_map(failing)) == [10 * x + k for x in (0, 1, 3) for k in range(8)]


def test_a_row_that_fails_late_is_named(small_pieces):
    small_pieces()
    with pytest.raises(ds.PipelineError, match=r"FlatMapOp.* on row 2.*ValueError: late"):
        rows_of(numbers(4).flat_map(failing))


def test_an_endless_generator_streams(small_pieces):
    small_pieces()
    assert first_column(numbers(2).flat_map(lambda x: itertools.count()).take(20)) == list(range(20))


def test_output_columns_name_an_iterables_values_or_rename_a_datasets():
    ds.config.set_debug_mode(True)
    pairs = numbers(2).flat_map(lambda x: [(x, "a"), {"n": -x, "text": "b"}], output_columns=["n", "text"])
    assert pairs.get_col_names() == ["n", "text"]
    assert first_column(pairs.project("text")) == ["a", "b", "a", "b"]
    renamed = numbers(3).flat_map(lambda x: numbers(2), output_columns="y")
    assert first_column(renamed.project("y")) == [0, 1] * 3
    with pytest.raises(ds.PipelineError, match="1 values for the 2 columns"):
        rows_of(numbers(3).flat_map(lambda x: numbers(2), output_columns=["y", "z"]))


@pytest.mark.parametrize("mode", ["RETURN", pytest.param("SKIP", marks=pytest.mark.slow)])
def test_workers_that_are_killed_within_a_row_change_nothing(mode):
    ds.config.set_seed(1)
    ds.config.set_error_samples_mode(ds.config.ErrorSamplesMode[mode])
    dataset = numbers(3).flat_map(lambda x: (np.full(1 << 14, random.random()) for _ in range(200)))
    with debug_mode():
        expected = [row[0][-1] for row in rows_of(dataset)]
    ds.config.set_memory_budget(24 << 20)
    got = []
    with dataset.create_tuple_iterator(num_epochs=1, output_numpy=True) as iterator:
        for (row,) in iterator:
            got.append(row[-1])
            if len(got) % 130 == 0:
                for pid in iterator.stats().ops[-1].pids[:1]:
                    with contextlib.suppress(ProcessLookupError):  # the budget may have just cut it
                        os.kill(pid, signal.SIGKILL)
        assert iterator.stats().ops[-1].restarts
    assert got == expected


@pytest.mark.slow
def test_several_workers_stream_their_rows_in_order_through_a_kill_a_resize_and_a_resume():
    ds.config.set_seed(1)
    ds.config._set(chunk_units=2)

    def some(x):
        return (np.full(1 << 15, random.random()) for _ in range([150, 3, 0, 90][x % 4]))

    dataset = numbers(9).flat_map(some, 3).map(lambda x: x[-1] + random.random()).shuffle(100)
    with debug_mode():
        expected = first_column(dataset)
    with dataset.create_tuple_iterator(num_epochs=1, output_numpy=True) as iterator:
        got = [next(iterator)[0] for _ in range(20)]
        streaming = iterator.stats().ops[1]
        os.kill(streaming.pids[0], signal.SIGKILL)
        got += [next(iterator)[0] for _ in range(100)]
        iterator.resize(streaming.name, 2)
        got += [next(iterator)[0] for _ in range(100)]
        state = iterator.state_dict()
    with dataset.create_tuple_iterator(num_epochs=1, output_numpy=True) as iterator:
        iterator.load_state_dict(state)
        assert got + [row for (row,) in iterator] == expected
