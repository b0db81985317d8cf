"""`mix`: schedules, weights that change, its three ways to end, and its counts."""

import json
from itertools import islice

import numpy as np
import pytest
from support import debug_mode, first_column, numbers, wait_until

import mdpipe as ds


@pytest.fixture(autouse=True)
def in_process():
    ds.config.set_debug_mode(True)
    ds.config.set_seed(4)


def corpora(*sizes):
    """Row i of corpus c is 10_000 * c + i."""
    return [
        ds.NumpySlicesDataset(10_000 * number + np.arange(size), "x", shuffle=False)
        if size
        else numbers(1).skip(1)
        for number, size in enumerate(sizes)
    ]


def start(dataset):
    return dataset.create_tuple_iterator(output_numpy=True)


def read(rows, steps=None):
    return [value for row in islice(rows, steps) for value in np.ravel(row[0]).tolist()]


def sources(values):
    return [value // 10_000 for value in values]


def drawn(rows):
    (counts,) = [op.drawn for op in rows.stats().ops if op.name.startswith("MixOp")]
    return counts


def assert_no_corpus_lost_its_place(values):
    for number in set(sources(values)):
        own = [value % 10_000 for value in values if value // 10_000 == number]
        assert own == list(range(len(own)))


@pytest.mark.parametrize(
    "weights", [{0: [1, 0], 4: [0, 2], 10: [1, 0]}, lambda row: [0, 1] if 4 <= row < 10 else [1, 0]]
)
def test_a_schedule_counts_the_rows_of_all_ranks(weights):
    mixed = ds.mix(corpora(20, 20), weights)
    values = first_column(mixed)
    assert sources(values) == [0] * 4 + [1] * 6 + [0] * 16
    assert_no_corpus_lost_its_place(values)
    assert sources(first_column(mixed.shard(2, 1))) == [0] * 2 + [1] * 3 + [0] * 8


def test_a_schedule_that_never_changes_draws_as_a_list_does():
    assert first_column(ds.mix(corpora(30, 30), {0: [2, 1]})) == first_column(ds.mix(corpora(30, 30), [2, 1]))


def test_continue_gives_every_row_once_and_keeps_the_weights_of_the_rest():
    values = first_column(ds.mix(corpora(5, 0, 900, 900), [50, 1, 3, 1], on_end="continue"))
    assert len(values) == 1805
    assert_no_corpus_lost_its_place(values)
    assert sources(values[:800]).count(2) == pytest.approx(600, abs=45)


def test_repeat_ends_with_the_last_row_that_was_never_given():
    small, large, empty = corpora(3, 40, 0)
    values = first_column(ds.mix([small, large.filter(lambda x: x % 2), empty], on_end="repeat"))
    assert [value for value in values if value >= 10_000] == list(range(10_001, 10_040, 2))
    assert values[-1] == 10_039
    repeated = [value for value in values if value < 10_000]
    assert len(repeated) > 6 and repeated == [at % 3 for at in range(len(repeated))]


@pytest.mark.parametrize("on_end", ["stop", "continue", "repeat"])
def test_resume_from_every_step(on_end, backend):
    dataset = ds.mix(corpora(3, 9, 6), {0: [2, 1, 0], 5: [1, 2, 1]}, on_end=on_end).shuffle(3)
    with debug_mode():
        expected = first_column(dataset)
    with start(dataset) as rows:
        states = [json.dumps(rows.state_dict()), *(json.dumps(rows.state_dict()) for _ in rows)]
        for step, state in enumerate(states):
            rows.load_state_dict(json.loads(state))
            assert read(rows) == expected[step:]


AFTER = {
    "nothing": lambda mixed: mixed,
    "a batch": lambda mixed: mixed.batch(7),
    "a filter that drops long runs": lambda mixed: mixed.filter(lambda x: x % 10_000 % 16 < 2),
    "a batched map": lambda mixed: mixed.map(lambda xs: xs, batched=True, group_size=8),
    "a flat_map": lambda mixed: mixed.flat_map(lambda x: [x] * (x % 3)),
    "a shuffle": lambda mixed: mixed.shuffle(10),
    "a repeat": lambda mixed: mixed.repeat(2).shuffle(4),
    "packing": lambda mixed: (
        mixed.map(lambda x: np.full(1 + x % 5, x))
        .pack("x", 6, strategy="best_fit", buffer_size=6)
        .shuffle(3)
        .batch(2)
    ),
}


def changing(rows, steps, before_change=lambda: None):
    """The values of an epoch in which the weights change after these numbers of steps."""
    values = []
    for count, weights in zip(steps, ([1, 5], [3, 1], [1, 1])):
        items = list(islice(rows, count))
        values += read(items)
        if len(items) < count:
            return values
        before_change()
        rows.set_mix_weights(weights)
    return values + read(rows)


@pytest.mark.parametrize("name", AFTER)
def test_a_change_at_any_step_loses_and_repeats_nothing(name):
    dataset = AFTER[name](ds.mix(corpora(20, 18), [5, 1], on_end="continue"))
    with start(dataset) as rows:
        expected = sorted(filter(None, read(rows)))
        for step in range(0, 42, 3):
            with start(dataset) as rows:
                assert sorted(filter(None, changing(rows, [step, 1, 2]))) == expected


def test_a_shuffle_that_has_met_the_end_of_the_mix_is_not_given_more():
    dataset = ds.mix(corpora(12, 60), [5, 1]).shuffle(8)
    expected = first_column(dataset)
    for step in range(len(expected) - 6, len(expected)):
        with start(dataset) as rows:
            values = read(rows, step)
            rows.set_mix_weights([0, 1])
            assert values + read(rows) == expected


def test_the_rows_in_a_buffer_stay_and_the_next_ones_change():
    with start(ds.mix(corpora(99, 99), {0: [1, 0]}).shuffle(10)) as rows:
        values = read(rows, 5)
        rows.set_mix_weights([0, 1])
        assert sorted(values + read(rows)) == [*range(14), *range(10_000, 10_099)]


@pytest.mark.parametrize(
    "name", [name if "filter" in name else pytest.param(name, marks=pytest.mark.slow) for name in AFTER]
)
def test_a_change_does_not_depend_on_what_was_prefetched(name):
    dataset = AFTER[name](ds.mix(corpora(90, 150), [5, 1]))
    with start(dataset) as rows:
        expected = changing(rows, [3, 1, 2])
    ds.config.set_debug_mode(False)
    ds.config.set_prefetch_size(64)
    made = [0]

    def made_more():
        now = next(op.rows for op in rows.stats().ops if op.name.startswith("MixOp"))
        return now > made[0] + 40 and (made.insert(0, now) or True)

    with start(dataset) as rows:
        assert changing(rows, [3, 1, 2], lambda: wait_until(made_more)) == expected


def test_a_change_is_in_the_state_and_holds_in_later_epochs():
    dataset = ds.mix(corpora(30, 8), [9, 1]).batch(2)
    with start(dataset) as rows:
        read(rows, 2)
        rows.set_mix_weights([0, 1])
        state = json.loads(json.dumps(rows.state_dict()))
        expected = [read(rows), read(rows)]
    assert expected[1] == list(range(10_000, 10_008))
    with start(dataset) as rows:
        rows.load_state_dict(state)
        assert [read(rows), read(rows)] == expected
        rows.set_epoch(7)
        assert read(rows) == expected[1]
        rows.set_mix_weights(None)
        assert sources(read(rows, 5)).count(0) > 5


@pytest.mark.parametrize("name", AFTER)
def test_other_weights_on_resume_do_what_a_change_does(name, caplog):
    old, new = (AFTER[name](ds.mix(corpora(70, 70), weights)) for weights in ([5, 1], [1, 5]))
    with start(old) as rows:
        read(rows, 2)
        rows.set_mix_weights([1, 1])
        read(rows, 1)
        state = json.loads(json.dumps(rows.state_dict()))
        rows.set_mix_weights([1, 5])
        expected = read(rows)
    with start(new) as rows:
        rows.load_state_dict(state)
        assert read(rows) == expected
    assert "has other weights than when the state was saved" in caplog.text


def test_stats_count_what_was_delivered_over_epochs_and_resumes(backend):
    dataset = ds.mix(corpora(40, 9, 40), [3, 0, 1]).batch(4).take(5)
    with start(dataset) as rows:
        values = read(rows, 2)
        assert drawn(rows) == tuple(map(sources(values).count, range(3)))
        values += read(rows) + read(rows) + read(rows, 5)
        assert drawn(rows) == tuple(map(sources(values).count, range(3)))
        rows.set_epoch(9)
        values += read(rows, 1)
        state = rows.state_dict()
    with start(dataset) as rows:
        rows.load_state_dict(state)
        values += read(rows)
        stats = rows.stats()
    assert drawn(rows) == tuple(map(sources(values).count, range(3))) and len(values) == 80
    assert stats.as_flat_dict()["mdpipe/MixOp_3/drawn_2"] == drawn(rows)[2]
    assert " + ".join(map(str, drawn(rows))) in str(stats)


def test_one_of_several_mixes_is_changed_by_name():
    a, b, c = corpora(50, 50, 50)
    with start(ds.mix([ds.mix([a, b]), c])) as rows:
        values = read(rows, 9)
        with pytest.raises(ValueError, match=r"op must name one of .*MixOp\(ID:4\).*MixOp\(ID:2\)"):
            rows.set_mix_weights([1, 0])
        rows.set_mix_weights([1, 0], "MixOp(ID:4)")
        rest = read(rows)
    assert set(sources(rest)) == {0, 2}
    assert_no_corpus_lost_its_place(values + rest)


def test_it_serialises(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    (tmp_path / "b.txt").write_text("c\nd\ne\nf\ng\n")
    parts = [ds.TextFileDataset(tmp_path / name, shuffle=False) for name in ("a.txt", "b.txt")]
    mixed = ds.mix(parts, {0: [1, 0], 3: [0, 1]}, on_end="repeat")
    again = ds.deserialize(json.loads(json.dumps(ds.serialize(mixed))))
    assert "".join(first_column(again)) == "".join(first_column(mixed))
    assert repr(again) == repr(mixed)


@pytest.mark.parametrize(
    ("make", "weights", "message"),
    [
        (lambda: numbers(3), [1], "has no mix"),
        (lambda: ds.mix(corpora(3, 3)), [1], "a number for each of the 2 datasets"),
        (lambda: ds.mix(corpora(3, 3)), [0, 0], "not all 0"),
        (lambda: ds.mix(corpora(3, 3)), [1, float("nan")], "a weight must be"),
        (lambda: ds.mix(corpora(3, 3)), {5: [1, 1]}, "must begin at row 0"),
        (lambda: ds.mix(corpora(3, 3), [1, 0]), [1, 1], "dataset 1 was left out"),
        (lambda: ds.mix(corpora(3, 3)).map(abs, stateful=True), [1, 2], "the stateful MapOp"),
    ],
)
def test_a_change_that_is_refused_changes_nothing(make, weights, message):
    with start(make()) as rows:
        values = read(rows, 1)
        with pytest.raises(ValueError, match=message):
            rows.set_mix_weights(weights)
        assert values + read(rows) == first_column(make())


def test_bad_arguments_and_a_bad_function():
    with pytest.raises(ValueError, match="on_end must be one of"):
        ds.mix(corpora(3, 3), on_end="all")
    with pytest.raises(ValueError, match="MapOp has no end"):
        ds.mix([numbers(3).repeat().map(abs), numbers(3)], on_end="repeat")
    with pytest.raises(ds.PipelineError, match=r"MixOp.*a weight must be"):
        first_column(ds.mix(corpora(9, 9), lambda row: [1, 2 - row]))
