"""Readers from outside the package. The SQLite one is the guide's own example."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import mdpipe as ds
from mdpipe.sources import IndexedReader, SplitReader, Unreadable

GUIDE = (Path(__file__).parents[2] / "docs/readers.md").read_text(encoding="utf-8")
EXAMPLE = re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1]


class Squares(IndexedReader):
    columns = ["n", "square"]  # noqa: RUF012

    def __init__(self, size=12, bad=(), change=None):
        self.size, self.bad, self.change, self.password = size, bad, change, "hunter2"

    def __repr__(self):
        return self.password

    def __len__(self):
        return self.size

    def fingerprint(self):
        return self.password

    def locate(self, index):
        return f"part-{index // 4}"

    def read(self, indices, allocate):
        if set(indices.tolist()) & set(self.bad):
            raise OSError("unreadable")
        squares = np.multiply(indices, indices, out=allocate(indices.shape, np.dtype(np.int64)))
        columns = [indices.tolist(), squares]
        return self.change(columns) if self.change else columns


class Parts(SplitReader):
    """Splits of 5, 0, 7 and 6 rows, in pieces of two."""

    columns = ("n", "text")
    num_splits = 4
    bounds = (0, 5, 5, 12, 18)

    def __init__(self, bad=(), miscount=0, skips=True, change=None):
        self.bad, self.miscount, self.skips, self.change = bad, miscount, skips, change

    def fingerprint(self):
        return "parts"

    def count(self, split):
        rows = self.bounds[split + 1] - self.bounds[split]
        return rows and rows + self.miscount

    def read(self, split, skip):
        numbers = list(range(self.bounds[split] + skip * self.skips, self.bounds[split + 1]))
        step = 1 if self.bad else 2
        for some in (numbers[start : start + step] for start in range(0, len(numbers), step)):
            piece = [np.array(some), list(map(str, some))]
            yield Unreadable(ValueError("torn")) if some[0] in self.bad else (self.change or list)(piece)


def firsts(dataset, state=None):
    with dataset.create_tuple_iterator(num_epochs=1, output_numpy=True) as rows:
        if state is not None:
            rows.load_state_dict(state)
        return [row[0].tolist() for row in rows]


def stopped_at(dataset, step, state=None):
    with dataset.create_tuple_iterator(num_epochs=1, output_numpy=True) as rows:
        if state is not None:
            rows.load_state_dict(state)
        return [next(rows)[0].tolist() for _ in range(step)], json.loads(json.dumps(rows.state_dict()))


@pytest.fixture
def inline():
    ds.config.set_debug_mode(True)
    ds.config.set_seed(3)


def test_the_guides_sqlite_source_shards_and_resumes_at_another_worker_count(tmp_path, monkeypatch):
    assert len(EXAMPLE.splitlines()) < 40 and not re.search(r"mdpipe[\w.]*(\.| import )_", EXAMPLE)
    (tmp_path / "outside_sqlite.py").write_text(EXAMPLE, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    from outside_sqlite import SqliteReader

    with closing(sqlite3.connect(tmp_path / "a #1?.db")) as db, db:
        db.execute("CREATE TABLE notes (id INTEGER PRIMARY KEY, text TEXT)")
        db.executemany("INSERT INTO notes VALUES (?, ?)", [(3 * n, f"note {n}") for n in range(200)])
    ds.config.set_seed(1)

    def shard(number, workers):
        reader = SqliteReader(tmp_path / "a #1?.db", "notes", ["id", "text"])
        return ds.from_reader(reader, num_parallel_workers=workers).shard(2, number).shuffle(8).batch(5)

    before, state = stopped_at(shard(0, 1), 7)
    resumed = before + firsts(shard(0, 3), state)
    ds.config.set_debug_mode(True)
    assert resumed == firsts(shard(0, 1))
    ids = np.concatenate(resumed + firsts(shard(1, 1))).tolist()
    assert len(resumed) == 20 and ids != sorted(ids) == list(range(0, 600, 3))

    with closing(sqlite3.connect(tmp_path / "a #1?.db")) as db, db:
        db.execute("UPDATE notes SET id = 1 WHERE id = 0")
    with pytest.raises(ValueError, match="ReaderOp"):
        firsts(shard(0, 1), state)


def test_splits_are_read_by_workers_and_resume_past_bad_rows():
    ds.config.set_seed(1)
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
    ds.config.set_debug_mode(True)
    whole = firsts(ds.from_reader(Parts(bad=(4, 7)), shuffle=ds.Shuffle.FILES))
    before, state = stopped_at(ds.from_reader(Parts(bad=(4, 7)), shuffle=ds.Shuffle.FILES), 2)
    ds.config.set_debug_mode(False)
    dataset = ds.from_reader(Parts(bad=(4, 7)), shuffle=ds.Shuffle.FILES, num_parallel_workers=2)
    assert before + firsts(dataset, state) == whole and sorted(whole) == sorted(set(range(18)) - {4, 7})


@pytest.mark.parametrize("shuffle", [False, True])
def test_splits_shard_and_resume_from_every_step(inline, shuffle):
    shards = [ds.from_reader(Parts(), shuffle=shuffle, num_shards=3, shard_id=n) for n in range(3)]
    assert sorted(n for shard in shards for n in firsts(shard)) == list(range(18))
    whole = firsts(shards[1])
    for step in range(7):
        before, state = stopped_at(shards[1], step)
        assert before + firsts(shards[1], state) == whole


def test_a_bad_row_is_found_and_located(inline):
    dataset = ds.from_reader(Squares(bad=[5]), shuffle=False)
    with pytest.raises(ds.PipelineError, match=r"row 5 of part-1.*OSError: unreadable"):
        firsts(dataset)
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
    assert firsts(dataset) == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11]


def test_a_failing_locate_does_not_hide_the_error(inline):
    reader = Squares(bad=[5])
    reader.locate = lambda index: 1 / 0
    with pytest.raises(ds.PipelineError, match=r"ZeroDivisionError.*OSError: unreadable"):
        firsts(ds.from_reader(reader))


def test_samplers_and_empty_readers(inline):
    assert firsts(ds.from_reader(Squares(), sampler=[7, 7, 2])) == [7, 7, 2]
    dataset = ds.from_reader(Squares(), shuffle=False, num_samples=6)
    dataset.add_sampler(ds.SequentialSampler(4))
    assert firsts(dataset) == [4, 5]
    with pytest.raises(ValueError, match="PKSampler needs a source that knows its labels"):
        ds.from_reader(Squares(), sampler=ds.PKSampler(2))
    nothing = Parts()
    nothing.num_splits = 0
    assert firsts(ds.from_reader(Squares(0))) == firsts(ds.from_reader(nothing)) == []


@pytest.mark.parametrize("make", [Squares, Parts])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda columns: columns[:1], "1 entries for the 2 columns"),
        (lambda columns: [*columns, columns[0]], "3 entries for the 2 columns"),
        (lambda columns: [columns[0], columns[1][:-1]], r"\d+ rows in column '(square|text)'"),
        (lambda columns: dict(enumerate(columns)), "a dict, not a list"),
        (lambda columns: None, "a NoneType, not a list"),
        (lambda columns: [tuple(values) for values in columns], "a tuple for column 'n'"),
    ],
)
def test_a_wrong_shape_ends_the_run_even_when_bad_rows_are_skipped(inline, make, change, message):
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
    with pytest.raises(ds.PipelineError, match=f"{make.__name__}.read gave {message}"):
        stopped_at(ds.from_reader(make(change=change), shuffle=False), 1)


@pytest.mark.parametrize("change", [lambda values: values[1:], lambda values: [*values, 0]])
def test_too_few_or_too_many_rows_for_the_indices(inline, change):
    with pytest.raises(ds.PipelineError, match=r"Squares.read gave \d+ rows in column 'n' for \d+ indices"):
        stopped_at(ds.from_reader(Squares(change=lambda columns: list(map(change, columns)))), 1)


def test_indices_cannot_be_sorted_in_place(inline):
    reader = Squares()
    reader.read = lambda indices, allocate: indices.sort() or [indices, indices]
    with pytest.raises(ds.PipelineError, match="read-only"):
        firsts(ds.from_reader(reader))


@pytest.mark.parametrize(("miscount", "message"), [(1, "5 rows, but count.0. is 6"), (-1, "at least 5 rows")])
def test_a_wrong_count_is_noticed_in_a_shard(inline, miscount, message):
    with pytest.raises(ds.PipelineError, match=rf"Parts.read\(0, skip=0\) gave {message}"):
        firsts(ds.from_reader(Parts(miscount=miscount), shuffle=False, num_shards=2, shard_id=0))


def test_an_ignored_skip_is_noticed_before_a_row_is_repeated(inline):
    _, state = stopped_at(ds.from_reader(Parts(), shuffle=False), 1)
    with pytest.raises(ds.PipelineError, match=r"Parts.read\(0, skip=5\) gave at least 2 rows"):
        stopped_at(ds.from_reader(Parts(skips=False), shuffle=False), 1, state)


def test_a_state_is_refused_by_other_splits(inline):
    _, state = stopped_at(ds.from_reader(Parts()), 1)
    fewer = Parts()
    fewer.num_splits = 3
    with pytest.raises(ValueError, match="ReaderOp"):
        firsts(ds.from_reader(fewer), state)


def test_a_delivered_row_does_not_share_the_readers_memory(inline):
    stored = np.zeros((18, 20_000))
    dataset = ds.from_reader(Parts(change=lambda piece: [stored[: len(piece[0])], piece[1]]), shuffle=False)
    for values, _ in dataset.create_tuple_iterator(num_epochs=1, output_numpy=True):
        values += 1
    assert not stored.any()


@pytest.mark.parametrize("buffer", [[], np.empty(1, np.int64)], ids=["list", "array"])
def test_a_reused_buffer_changes_no_row(inline, buffer):
    def read_split(split, skip):
        for number in range(Parts.bounds[split] + skip, Parts.bounds[split + 1]):
            buffer[:] = [number]
            yield [buffer, ["text"]]
        buffer[:] = [-1]

    def read_singly(indices, allocate):
        (index,) = indices  # it raises for several
        buffer[:] = [index]
        return [buffer, buffer]

    parts, squares = Parts(), Squares()
    parts.read, squares.read = read_split, read_singly
    assert firsts(ds.from_reader(parts, shuffle=False).shard(2, 0).batch(9)) == [list(range(9))]
    assert firsts(ds.from_reader(squares, shuffle=False).batch(12)) == [list(range(12))]


def test_only_the_class_name_is_shown_or_saved(inline):
    dataset = ds.from_reader(Squares(), num_samples=4).batch(2)
    assert "  reader=Squares, num_samples=4" in repr(dataset)
    with pytest.raises(ValueError, match=r"reader of from_reader holds .* 'Squares'") as refusal:
        ds.serialize(dataset)
    shown = [repr(dataset), dataset._repr_html_(), str(refusal.value), str(stopped_at(dataset, 1))]
    assert not any("hunter2" in text for text in shown)


@pytest.mark.parametrize(
    ("member", "value", "message"),
    [
        ("columns", "text", "Parts.columns must be a list or a tuple"),
        ("columns", ["a", "a"], "Parts.columns names a column twice"),
        ("columns", [], "Parts.columns must not be empty"),
        ("num_splits", -1, "Parts.num_splits"),
        ("num_splits", None, "Parts.num_splits"),
        ("count", lambda split: 2.5, r"Parts.count\(0\) gave 2.5"),
        ("fingerprint", lambda: b"a", "Parts.fingerprint must return a str, not bytes"),
    ],
)
def test_a_wrong_member_is_named(inline, member, value, message):
    reader = Parts()
    setattr(reader, member, value)
    with pytest.raises((TypeError, ValueError), match=message):
        stopped_at(ds.from_reader(reader, num_shards=2, shard_id=0), 0)


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="IndexedReader or SplitReader, not the class Parts"):
        ds.from_reader(Parts)
    with pytest.raises(ValueError, match="takes no sampler"):
        ds.from_reader(Parts(), sampler=[1])
