"""`cache()`: the same stream and states as without it, from less work."""

import json
import logging
import os
import random
import subprocess
import sys

import numpy as np
import pytest
from support import debug_mode, first_column, numbers, plain, rows_of

import mdpipe as ds
from mdpipe import transforms, vision
from mdpipe._store import folder as folders


class Log:
    """Notes each row that an op works on, from any process."""

    def __init__(self, folder):
        self.path = str(folder / "calls.log")

    def __call__(self, x):
        with open(self.path, "a") as file:
            file.write(f"{int(x)}\n")
        return x

    def take(self):
        with open(self.path, "a+") as file:
            file.seek(0)
            rows = sorted(map(int, file.read().split()))
            file.truncate(0)
        return rows


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


@pytest.fixture
def debug():
    ds.config.set_debug_mode(True)


def wide(x):
    return np.full(200 + int(x) % 3, x)


def noisy(x):
    return np.float64(np.sum(x) + ds.rng().random() + random.random())


def fails_on_sevens(x):
    if np.ravel(x)[0] % 7 == 3:
        raise ValueError("bad")
    return x


def lines(folder, count=40, **options):
    for part in range(3):
        if not (path := folder / f"{part}.txt").exists():
            path.write_text("".join(f"{n}\n" for n in range(part, count, 3)))
    return ds.TextFileDataset([folder / f"{part}.txt" for part in range(3)], **options)


def pairs(shuffle=True):
    return ds.NumpySlicesDataset({"x": np.arange(40), "y": [f"y{n}" for n in range(40)]}, shuffle=shuffle)


def named(x):
    return {"x": int(x), "list": [1, "a"]}, f"text {x}"


BEFORE = {
    "source": lambda _: numbers(40, shuffle=True),
    "maps": lambda _: pairs().map(lambda x: x * 2).map(wide),
    "objects": lambda _: pairs().map(named, "x", ["o", "t"]).map(lambda o: wide(o["x"]), "o", "x"),
    "filters": lambda _: pairs().filter(lambda x, y: x % 3).map(wide).filter(lambda x: x[0] % 5, "x"),
    "batched": lambda _: pairs().filter(lambda x, y: x % 9).map(
        lambda xs: [wide(x) for x in xs], batched=True, group_size=6
    ),
    "edits": lambda _: pairs().rename("y", "z").map(wide).project(["z", "x"]).rename("z", "w").project("x"),
    "moves": lambda _: pairs().skip(2).map(wide).shuffle(5).map(np.negative).repeat(2).take(60),
    "items": lambda _: ds.GeneratorDataset([(n,) for n in range(40)], "x").map(wide),
    "sampled": lambda _: numbers(40, shuffle=None, sampler=iter_sampler()).map(wide),
    "sharded": lambda _: numbers(41, shuffle=True).map(wide).shard(2, 1),
    "concat": lambda _: numbers(20, shuffle=True).map(wide) + numbers(20).map(lambda x: wide(-x)),
    "bad rows": lambda _: pairs().map(fails_on_sevens).filter(lambda x, y: x % 2).map(wide),
    "bad batched": lambda _: pairs().map(
        lambda xs: [wide(fails_on_sevens(x)) for x in xs], batched=True, group_size=4
    ),
    "text": lambda folder: lines(folder, shuffle=False).map(lambda t: wide(int(t)), "text", "x"),
    "text alone": lambda folder: lines(folder, shuffle=ds.Shuffle.FILES).rename("text", "x"),
    "text shuffled": lambda folder: lines(folder).map(int, "text", "x").filter(lambda x: x % 4).map(wide),
    "batch": lambda _: pairs().map(lambda x: x * 3).batch(3).project("x"),
    "pack": lambda _: pairs().map(wide).pack("x", 500),
    "mix": lambda folder: ds.mix([numbers(20).map(wide), lines(folder).map(int, "text", "x")]),
    "zip": lambda _: ds.zip([numbers(20, shuffle=True).map(wide), numbers(30).rename("x", "z")]),
}  # fmt: skip


def iter_sampler():
    class Twice:
        def __iter__(self):
            return iter([*range(0, 40, 2), *range(30)])

    return Twice()


def after(dataset):
    return dataset.map(lambda x: noisy(len(x) if isinstance(x, str) else x), "x").shuffle(3)


def history(dataset, steps=(13, None, None)):
    """Rows and states of several epochs, of which the first is cut short."""
    found = []
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        for epoch, count in enumerate(steps):
            iterator.set_epoch(epoch)
            for step, row in enumerate(iterator):
                found.append(plain(row))
                if step % 5 == 2:
                    found.append(iterator.state_dict())
                if step == count:
                    break
    return found


@pytest.mark.parametrize("name", BEFORE)
def test_the_stream_and_the_states_are_those_without_it(name, tmp_path, debug, monkeypatch):
    ds.config.set_seed(3)
    modes = ["skip", "replace"] if "bad" in name else ["return"]
    for mode in modes:
        changed = {"error_mode": mode, "max_bad_share": 1.0, "chunk_units": 7}
        monkeypatch.setattr(ds.config, "_settings", ds.config.Settings(**vars(ds.config._settings) | changed))
        before = BEFORE[name](tmp_path)
        expected = history(after(before))
        assert history(after(before.cache(max_bytes=40_000))) == expected
        assert history(after(before.cache(tmp_path / mode))) == expected


SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("batched", "moves", "text", "text shuffled")]


@pytest.mark.parametrize("name", ["filters", *SLOW])
def test_pools_give_the_same(name, tmp_path):
    ds.config.set_seed(3)
    with debug_mode():
        expected = [each for each in history(after(BEFORE[name](tmp_path))) if isinstance(each, list)]
    found = history(after(BEFORE[name](tmp_path).cache(max_bytes=50_000)))
    assert [each for each in found if isinstance(each, list)] == expected


def test_a_state_moves_between_a_cached_pipeline_and_an_uncached_one(debug):
    ds.config.set_seed(1)
    before = BEFORE["filters"](None)
    uncached, cached = after(before), after(before.cache())
    expected = first_column(cached)
    for one, other in (uncached, cached), (cached, uncached):
        with one.create_tuple_iterator(output_numpy=True) as rows:
            head, state = [next(rows)[0].item() for _ in range(7)], rows.state_dict()
        with other.create_tuple_iterator(output_numpy=True) as rows:
            rows.load_state_dict(state)
            assert head + [row[0].item() for row in rows] == expected


def test_each_row_is_made_once_through_all_iterators(backend, log):
    dataset = numbers(50, shuffle=True).map(log).filter(lambda x: x % 2).cache()
    assert sorted(first_column(dataset)) == list(range(1, 50, 2))
    assert log.take() == list(range(50))
    assert sorted(first_column(dataset.batch(25), epochs=2)[1]) == list(range(1, 50, 2))
    assert log.take() == []


def test_when_full_it_keeps_the_rows_that_it_has(debug, log):
    dataset = numbers(100, shuffle=True).map([log, wide]).cache(max_bytes=100_000)
    rows_of(dataset)
    log.take()
    rows_of(dataset)
    lacking = log.take()
    assert 40 < len(lacking) < 70
    rows_of(dataset)
    assert log.take() == lacking


def test_a_split_is_not_read_again(debug, tmp_path, monkeypatch):
    source = lines(tmp_path, shuffle=False)
    dataset = source.map(int).cache()
    expected = first_column(dataset)
    monkeypatch.setattr(type(source._reader), "read", None)
    assert first_column(dataset) == expected


def test_a_value_that_changes_between_loops_is_seen(backend):
    held = {"scale": 2}
    dataset = numbers(4).map(lambda x: x * held["scale"]).cache()
    assert [int(x) for (x,) in dataset] == [0, 2, 4, 6]
    held["scale"] = 3
    assert [int(x) for (x,) in dataset] == [0, 3, 6, 9]


def test_in_debug_mode_what_an_op_does_to_itself_is_no_change(debug):
    calls = []
    dataset = numbers(5).map(lambda x: calls.append(1) or x).cache()
    assert first_column(dataset, 2) + first_column(dataset) == [0, 1, 2, 3, 4] * 3
    assert len(calls) == 5


def held_generator():
    generator = np.random.default_rng(0)
    return lambda x: generator.random()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: ds.rng().random(), "draws"),
        (lambda x: random.random() if x == 5 else 0.0, "draws"),
        (lambda x: np.random.rand(), "draws"),
        (held_generator(), "draws"),
        (lambda x: vision.RandomHorizontalFlip()(np.zeros((2, 2))), "draws"),
        (lambda x: ds.epoch(), r"reads epoch\(\)"),
    ],
)
@pytest.mark.parametrize("concurrency", [None, 4])
def test_an_op_that_is_seen_to_differ_between_epochs_is_refused(function, cause, concurrency, debug):
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
    dataset = numbers(8).map(function, concurrency=concurrency).map(np.negative).cache()
    with pytest.raises(ds.PipelineError, match=rf"MapOp\(ID:3\).*{cause}.*Put cache\(\) before it"):
        rows_of(dataset)


def test_a_draw_on_a_thread_of_a_pool_is_refused():
    with pytest.raises(ds.PipelineError, match="draws random numbers"):
        rows_of(numbers(64).map(lambda x: ds.rng().random(), concurrency=8).cache())


def test_a_batched_function_that_pads_to_its_longest_row_is_refused(debug):
    def padded(xs):
        return [np.pad(np.ones(x), (0, max(xs) - x)) for x in xs]

    with pytest.raises(ds.PipelineError, match="depends on the other rows of its group"):
        rows_of(
            numbers(16, shuffle=True)
            .map(np.ones)
            .map(lambda xs: padded(list(map(len, xs))), batched=True, group_size=8)
            .cache()
        )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: numbers(4).map([vision.Resize(2), vision.RandomCrop(2)]).cache(),
            "RandomCrop in MapOp draws",
        ),
        (lambda: numbers(4).map(abs, stateful=True).cache(), r"MapOp\(abs.* is stateful"),
        (lambda: numbers(4).batch(2, collate_fn=sum).cache(), "cannot follow BatchOp"),
        (lambda: (numbers(4) + numbers(4)).map(abs).cache(), "cannot follow ConcatOp"),
        (lambda: numbers(4).cache().map(abs).cache(), "has a cache already"),
        (lambda: ds.GeneratorDataset(lambda: iter([(1,)]), "x").cache(), "is a stream"),
        (lambda: numbers(4).cache(max_bytes=-1), "max_bytes"),
        (lambda: numbers(4).cache(__file__), "is not one"),
        (lambda: numbers(4).cache("s3://bucket/cache"), "not a URL"),
    ],
)
def test_what_it_cannot_follow_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_an_error_names_its_row_and_comes_after_the_rows_before_it(debug, tmp_path):
    dataset = lines(tmp_path, shuffle=False).map(int).map(lambda x: 1 // (int(x) - 9) * 0 + x).cache()
    for _ in range(2):
        seen = []
        with pytest.raises(ds.PipelineError, match=r"row 3 of .*0\.txt"):
            seen.extend(int(x) for (x,) in dataset.create_tuple_iterator(output_numpy=True))
        assert seen == [0, 3, 6]


def test_it_is_printed_and_serialised(debug, tmp_path):
    dataset = lines(tmp_path).map(transforms.Duplicate(), "text", ["a", "b"]).cache(tmp_path / "c", 10**6)
    again = ds.deserialize(json.loads(json.dumps(ds.serialize(dataset))))
    assert repr(again) == repr(dataset)
    assert "cached in" in repr(again)
    assert len(rows_of(again)) == 40
    assert len(folders.entries(str(tmp_path / "c"))) == 1


@pytest.mark.parametrize("spilling", [False, True])
def test_mindspores_cache_needs_no_server(spilling, debug, tmp_path, log):
    first, second = (ds.DatasetCache(session_id=1, size=8, spilling=spilling) for _ in range(2))
    source, mapped = lines(tmp_path, cache=first), lines(tmp_path).map(log, cache=second)
    assert sorted(map(int, first_column(source))) == list(range(40))
    rows_of(mapped, 3)
    assert log.take() == list(range(40))
    for stat in first.get_stat(), second.get_stat():
        assert (stat.num_mem_cached, stat.num_disk_cached) == ((0, 40) if spilling else (40, 0))
    assert ds.serialize(source) == ds.serialize(ds.deserialize(ds.serialize(source)))


@pytest.mark.slow
def test_it_counts_in_the_memory_budget(caplog):
    ds.config.set_memory_budget(300 << 20)
    dataset = numbers(700).map(lambda x: np.zeros(1 << 20, np.uint8))
    with caplog.at_level(logging.WARNING, "mdpipe"):
        cached = dataset.cache()
        assert sum(1 for _ in cached) == 700
        assert 140 << 20 < cached._node.cache.usage()[1] <= 150 << 20
        assert "filled its share of the memory budget" in caplog.text
        assert sum(1 for _ in dataset.cache(max_bytes=2**30)) == 700
    assert "are in cached rows" in caplog.text


def test_the_command_lists_and_clears_only_caches(debug, tmp_path):
    rows_of(numbers(4).map(wide).cache(tmp_path))
    (name,) = os.listdir(tmp_path)
    (tmp_path / "notes.rows").write_text("mine")
    (link := tmp_path / f"mdpipe-{'0' * 32}.rows").symlink_to("notes.rows")

    def run(*arguments):
        command = [sys.executable, "-m", "mdpipe", "cache", str(tmp_path), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout

    assert name in (listed := run())
    assert "MapOp(wide)" in listed
    assert "Deleted 0 caches" in run("--clear", "--unused-for", "1")
    assert "Deleted 1 cache," in run("--clear")
    assert sorted(os.listdir(tmp_path)) == [link.name, "notes.rows"]
