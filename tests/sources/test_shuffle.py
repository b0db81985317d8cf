"""The default shuffle of sources in splits. Windows are made small, so that little data has many."""

import gzip
import json
import random
import threading
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import digest, first_column, wait_until

import mdpipe as ds
from mdpipe._readers import line_rows, splits
from mdpipe.sources import SplitReader, Unreadable


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(splits, "SPLIT_BYTES", 900)
    monkeypatch.setattr(line_rows, "_MARK_BYTES", 100)
    monkeypatch.setattr(line_rows, "_STREAMED_BYTES", 150)
    ds.config.set_debug_mode(True)
    ds.config._set(chunk_units=97)
    ds.config.set_seed(3)
    ds.config.set_shuffle_window_bytes(8000)


class Numbers(SplitReader):
    """Its rows count up through its splits. It logs what it is asked to read."""

    columns = ("n",)

    def __init__(self, counts, seeks=False, bad=(), row_bytes=8, files=None, threads=False):
        self.sizes, self.seeks, self.bad, self.row_bytes, self.files = counts, seeks, bad, row_bytes, files
        self.firsts, self.num_splits, self.reads_in_threads = np.cumsum([0, *counts]), len(counts), threads
        self.log, self.counted = [], False

    def fingerprint(self):
        return repr(self.sizes)

    def count(self, split):
        self.counted = True
        return self.sizes[split]

    def locate(self, split):
        return self.files and f"file {self.files[split]}"

    def stored_bytes(self):
        return [count * self.row_bytes for count in self.sizes]

    def mean_row_bytes(self):
        return self.row_bytes

    def can_seek(self, split):
        return self.seeks

    def _pieces(self, split, start, stop, step):
        for low in range(start, stop, step):
            values = np.arange(low, min(low + step, stop)) + self.firsts[split]
            self.log.append(len(values))
            if any(n in self.bad for n in values.tolist() if self.bad):
                yield from (
                    Unreadable(ValueError(f"bad {n}")) if n in self.bad else [[n]] for n in values.tolist()
                )
            else:
                yield [values]

    def read(self, split, skip):
        return self._pieces(split, skip, self.sizes[split], 3)

    def read_between(self, split, start, stop):
        return self._pieces(split, start, stop, stop - start)


def iterator(dataset, epochs=1):
    return dataset.create_tuple_iterator(num_epochs=epochs, output_numpy=True)


def firsts(rows):
    return [np.asarray(row[0]).tolist() for row in rows]


def epochs_of(dataset, epochs=2):
    with iterator(dataset, epochs) as rows:
        return [firsts(rows) for _ in range(epochs)]


def state_after(dataset, steps):
    with iterator(dataset) as rows:
        return firsts(next(rows) for _ in range(steps)), rows.state_dict()


def resumed(dataset, state):
    with iterator(dataset) as rows:
        rows.load_state_dict(state)
        return firsts(rows)


@pytest.mark.parametrize("seed", range(24))
def test_the_order_is_one_for_any_ranks_with_or_without_counts(seed):
    chance = random.Random(seed)
    counts = [chance.choice([0, 1, 3, 7, 20, 90]) for _ in range(chance.choice([1, 2, 9, 140]))]
    counts = [min(count, 7) for count in counts] if len(counts) > 100 else counts
    how = {"seeks": seed % 2 == 0, "threads": seed % 3 == 0, "files": [n // 3 for n in range(len(counts))]}
    shuffle = ds.Shuffle.INFILE if seed % 4 == 3 or seed == 4 else True
    ds.config.set_shuffle_window_bytes(chance.choice([400, 3000, 10**6]))

    def source():
        return ds.from_reader(Numbers(counts, **how), shuffle=shuffle)

    total, orders = sum(counts), epochs_of(source())
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(total))
    assert total < 20 or orders[0] != orders[1]
    ranks = chance.choice([2, 3, 8])
    for rank in {0, ranks - 1}:
        assert epochs_of(source().shard(ranks, rank, exact=True)) == [each[rank::ranks] for each in orders]
        padded, own = first_column(source().shard(ranks, rank)), orders[0][rank::ranks]
        assert len(padded) == -(-total // ranks) and padded[: len(own)] == own
    step = chance.randint(0, total)
    before, state = state_after(source(), step)
    assert before + resumed(source(), state) == orders[0]


def test_the_order_is_that_of_the_release_which_brought_it():
    """Saved states go on in it, so it must never change."""
    orders = [epochs_of(ds.from_reader(Numbers([70, 0, 300, 45], seeks))) for seeks in (False, True)]
    assert digest([[np.array(orders)]]) == "530428db5b3e5b232fc4f4cd3f4481eb89a29ba8fa261d4ffdf11471559663be"


def test_one_rank_starts_without_counting_and_reads_one_window():
    reader = Numbers([500] * 40, seeks=True)
    state_after(ds.from_reader(reader), 5)
    assert not reader.counted and sum(reader.log) < 400


@pytest.mark.parametrize(("seeks", "shards"), [(True, 10), (True, 100), (False, 100), (False, 300)])
@pytest.mark.parametrize("ranks", [2, 8])
def test_ranks_together_read_the_data_about_once_and_in_long_runs(seeks, shards, ranks):
    ds.config.set_shuffle_window_bytes(ds.config.Settings().shuffle_window_bytes)
    reader = Numbers([3000 // shards] * shards, seeks, row_bytes=110_000)
    for rank in range(ranks):
        first_column(ds.from_reader(reader).shard(ranks, rank).batch(100))
    assert sum(reader.log) <= (1.0 if seeks else 1.2) * 3000
    assert not seeks or np.mean(reader.log) * 110_000 > 2**19


@pytest.mark.parametrize("seeks", [False, True])
def test_batches_mix_the_labels_of_sorted_shards(seeks):
    ds.config.set_shuffle_window_bytes(ds.config.Settings().shuffle_window_bytes)

    def labels(shards, ranks=1):
        source = ds.from_reader(Numbers([3000 // shards] * shards, seeks, row_bytes=110_000))
        batches = first_column(source.shard(ranks, 0).batch(256, drop_remainder=True))
        return [Counter(n // (3000 // shards) for n in batch) for batch in batches]

    assert np.mean([len(each) for each in labels(100)]) > 0.8 * 100 * (1 - 0.99**256)
    assert np.mean([max(each.values()) for each in labels(10, 8 if seeks else 1)]) < 64


def test_a_large_shard_among_small_ones_is_not_left_to_the_end():
    order = first_column(ds.from_reader(Numbers([900] + [100] * 9)))
    assert all(80 < sum(n < 900 for n in order[at : at + 200]) < 120 for at in range(0, 1800, 200))


def test_later_epochs_begin_anywhere_in_a_shard_that_can_seek():
    first, second = epochs_of(ds.from_reader(Numbers([2000], seeks=True)))
    assert max(first[:200]) == 199 and len({n // 200 for n in second[:200]}) > 7


def test_infile_keeps_the_files_in_order_and_shuffles_each():
    reader = Numbers([100, 200, 0, 50, 30], files=[0, 0, 1, 2, 3])
    order = first_column(ds.from_reader(reader, shuffle=ds.Shuffle.INFILE))
    for start, stop in [(0, 300), (300, 350), (350, 380)]:
        assert order[start:stop] != sorted(order[start:stop]) == list(range(start, stop))
    assert min(order[:30]) < 100 <= max(order[:30])


def write(folder, kind, shards, rows):
    """Rows that count up in the column `n`, among blank lines and fields of several lines."""
    for shard in range(shards):
        numbers = range(shard * rows, (shard + 1) * rows)
        if kind == "parquet":
            parquet.write_table(pa.table({"n": numbers}), folder / f"{shard}.parquet", row_group_size=25)
            continue
        if kind == "csv":
            lines = [f'{n},"a{chr(10) * (n % 9 == 0)}b"' for n in numbers]
            text = (
                "\r\n".join(["n,t", *lines])
                if shard % 2
                else "\n,\n".join(["t;n", *(f"x;{n}" for n in numbers)]).replace(",", ";")
            )
        else:
            text = "".join(
                (f"{n}" if kind == "txt" else json.dumps({"n": n})) + "\n" * (1 + n % 2) for n in numbers
            )
        data = b"\xef\xbb\xbf" + text.encode()
        (folder / f"{shard}.{kind}").write_bytes(gzip.compress(data) if kind == "jsonl.gz" else data)
    if kind == "csv":
        return lambda: ds.CSVDataset(folder).project("n")
    return lambda: {"parquet": ds.ParquetDataset, "txt": ds.TextFileDataset}.get(kind, ds.JsonlDataset)(
        folder
    )


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "txt", "csv", "parquet"])
def test_a_job_goes_from_4_to_2_to_8_ranks_with_the_same_global_batches(tmp_path, kind):
    source = write(tmp_path, kind, shards=3, rows=160)

    def run(ranks, state, steps):
        shares = []
        for rank in range(ranks):
            drawn = source().shard(ranks, rank).map(lambda n: int(n) + ds.rng().random() / 2)
            with iterator(drawn.batch(16 // ranks)) as rows:
                if state:
                    rows.load_state_dict(state)
                shares.append(firsts(next(rows) for _ in range(steps)))
                after = rows.state_dict()
        return [sorted(n for batch in step for n in batch) for step in zip(*shares)], after

    whole, _ = run(1, None, 30)
    assert sorted(int(n) for batch in whole for n in batch) == list(range(480))
    found, state = [], None
    for ranks, steps in [(4, 7), (2, 12), (8, 11)]:
        batches, state = run(ranks, state, steps)
        found += batches
    assert found == whole


def test_pools_give_the_same_order_and_refill_a_later_buffer(tmp_path):
    source = write(tmp_path, "jsonl", shards=3, rows=160)
    expected = first_column(source().shuffle(150).batch(4))
    before, state = state_after(source().shuffle(150).batch(4), 60)
    ds.config.set_debug_mode(False)
    ds.config.set_num_parallel_workers(3)
    assert before + resumed(source().shuffle(150).batch(4), state) == expected


@pytest.mark.parametrize("seeks", [False, True])
def test_skipped_rows_leave_the_others_in_order_through_a_resume(seeks):
    bad = {0, 17, 18, 299, 450}
    expected = [n for n in first_column(ds.from_reader(Numbers([300, 151], seeks))) if n not in bad]
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
    before, state = state_after(ds.from_reader(Numbers([300, 151], seeks, bad)), 333)
    assert before + resumed(ds.from_reader(Numbers([300, 151], seeks, bad)), state) == expected


@pytest.mark.parametrize("counted", [False, True])
def test_a_bad_row_is_named_by_its_file_and_line(tmp_path, counted):
    lines = [json.dumps({"n": n}) for n in range(300)]
    (tmp_path / "a.jsonl").write_text("\n\n".join([*lines[:250], "{oops", *lines[250:]]))
    source = ds.JsonlDataset(tmp_path)
    assert not counted or len(source) == 301
    with pytest.raises(ds.PipelineError, match=r"a\.jsonl, line 501: it is not one JSON value"):
        first_column(source)


def test_a_failed_read_ahead_names_its_file_and_leaves_no_thread():
    class Broken(Numbers):
        def read(self, split, skip):
            yield from self._pieces(split, skip, 150 if split == 2 else 400, 3)
            raise OSError("the disk is gone")

    with pytest.raises(ds.PipelineError, match=r"(?s)file 2.*the disk is gone"):
        first_column(ds.from_reader(Broken([400] * 4, files=[0, 1, 2, 3], threads=True)))
    wait_until(lambda: not any(each.name.startswith("mdpipe-shuffle") for each in threading.enumerate()))


def test_a_range_with_too_few_rows_is_refused():
    class Short(Numbers):
        def read_between(self, split, start, stop):
            yield [list(range(start + 1, stop))]

    with pytest.raises(ds.PipelineError, match=r"Short\.read_between\(0, .* gave \d+ rows"):
        first_column(ds.from_reader(Short([40], seeks=True)).shard(2, 0))


def test_a_state_is_refused_under_another_window():
    _, state = state_after(ds.from_reader(Numbers([40])), 3)
    ds.config.set_shuffle_window_bytes(999)
    with pytest.raises(ValueError, match="other data or arguments"):
        resumed(ds.from_reader(Numbers([40])), state)


@pytest.mark.parametrize("serialised", [False, True])
def test_a_state_in_the_old_order_goes_on_in_it_and_saves_more_like_it(serialised):
    """`Shuffle.FILES` and a buffer of 10,000 are the old default. test_released_states has real states."""

    def drawn(source):
        return source.map(lambda n: n + ds.rng().random()).batch(4)

    old = drawn(ds.from_reader(Numbers([30, 50]), shuffle=ds.Shuffle.FILES).shuffle(10_000))
    new = ds.from_reader(Numbers([30, 50]))
    new = drawn(new.shuffle(10_000) if serialised else new)
    expected, (_, state) = epochs_of(old), state_after(old, 5)
    with iterator(new, 2) as rows:
        start = rows.state_dict()
        with pytest.raises(ValueError, match="damaged"):
            rows.load_state_dict(state | {"step": 1})
        assert rows.state_dict() == start
        rows.load_state_dict(state)
        assert firsts([next(rows)]) == expected[0][5:6]
        assert resumed(new, rows.state_dict()) == expected[0][6:] == firsts(rows)
        assert firsts([next(rows)]) == expected[1][:1]
        rows.load_state_dict(start)
        assert firsts(rows) == first_column(new) != expected[0]
