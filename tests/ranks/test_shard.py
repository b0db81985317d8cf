import json
import os

import numpy as np
import pytest
from support import first_column, numbers, rows_of

import mdpipe as ds

UNEQUAL = "different numbers of steps"


@pytest.fixture(autouse=True)
def in_process():
    ds.config.set_debug_mode(True)


def shares(dataset, count=4, epochs=1, **options):
    return [first_column(dataset.shard(count, rank, **options), epochs) for rank in range(count)]


def joined(lists):
    return sorted(value for each in lists for value in each)


def write_files(folder, sizes, corrupt=None):
    """JSONL files whose rows count up from 0."""
    numbered = iter(range(sum(sizes)))
    for file, size in enumerate(sizes):
        rows = [next(numbered) for _ in range(size)]
        lines = ['{"x": ' if row == corrupt else json.dumps({"x": row}) for row in rows]
        (folder / f"{file}.jsonl").write_text("\n".join(lines))
    return ds.JsonlDataset(folder)


def test_shard_is_the_sources_own_sharding_with_the_same_draws():
    def noisy(dataset):
        return dataset.map(lambda x: x + ds.rng().random())

    ds.config.set_seed(4)
    found = shares(noisy(numbers(10, True)), epochs=2)
    assert found == [first_column(noisy(numbers(10, True, num_shards=4, shard_id=r)), 2) for r in range(4)]
    assert [share[step] for step in range(3) for share in found][:10] == first_column(
        noisy(numbers(10, True))
    )


def test_ranks_agree_on_the_shuffle_with_no_seed():
    found = shares(numbers(40, True), epochs=2)
    first, second = ([share[half] for share in found] for half in (slice(10), slice(10, None)))
    assert joined(first) == joined(second) == list(range(40)) and first != second


@pytest.mark.parametrize("source", ["indexed", "files", "generator"])
def test_pytorch_25162_exact_yields_each_row_once(source, tmp_path, caplog):
    dataset = {
        "indexed": lambda: numbers(1001, True),
        "files": lambda: write_files(tmp_path, [1, 600, 100, 300]),
        "generator": lambda: ds.GeneratorDataset(lambda: iter(range(1001)), "x"),
    }[source]()
    assert joined(shares(dataset, exact=True)) == list(range(1001))
    assert UNEQUAL not in caplog.text
    padded = shares(dataset)
    assert [len(share) for share in padded] == [251] * 4 and set(joined(padded)) == set(range(1001))


def test_more_ranks_than_rows(tmp_path):
    for dataset in (numbers(2), write_files(tmp_path, [1, 1])):
        assert [len(share) for share in shares(dataset, 5)] == [1] * 5
        assert joined(shares(dataset, 5, exact=True)) == [0, 1]


def test_unequal_files_and_a_replaced_row_give_equal_steps(tmp_path, caplog):
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.REPLACE)
    found = shares(write_files(tmp_path, [3, 40, 7, 1, 22], corrupt=20).batch(4))
    assert [[len(batch) for batch in share] for share in found] == [[4, 4, 4, 4, 3]] * 4
    assert set(joined(map(joined, found))) == set(range(73)) - {20}
    assert UNEQUAL not in caplog.text


def test_webdataset_188_equal_steps_or_a_message_before_step_one(tmp_path, caplog):
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.REPLACE)
    dataset = write_files(tmp_path, [3, 40, 7, 1, 22], corrupt=20).filter(lambda x: x < 30 or x % 2)
    with dataset.shard(4, 0).batch(2).create_tuple_iterator():
        assert UNEQUAL in caplog.text and "FilterOp" in caplog.text and "steps_per_epoch" in caplog.text
    assert len({len(share) for share in shares(dataset.batch(2))}) > 1
    caplog.clear()
    for rank in range(4):
        ds.config.set_debug_mode(rank > 0)
        share = dataset.shard(4, rank, steps_per_epoch=8).batch(2)
        assert len(share) == 8 and len(rows_of(share, 2)) == 16
    assert UNEQUAL not in caplog.text


def lists():
    return numbers(20).map(lambda x: np.arange(x % 4 + 1))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: lists().pack("x", 4).shard(2, 0), "PackOp"),
        (lambda: lists().shard(2, 0).bucket_batch_by_length("x", [2], [2, 2]), "BucketBatchByLengthOp"),
        (lambda: ds.GeneratorDataset(lambda: iter(range(9)), "x").shard(2, 0), "GeneratorOp"),
        (lambda: numbers(8, num_shards=2, shard_id=0).filter(bool), "FilterOp"),
        (lambda: numbers(8).filter(bool).shard(), None),
        (lambda: numbers(8).shard(2, 0).filter(bool).repeat().take(9), None),
        (lambda: ds.mix([numbers(8), numbers(20)]).shuffle(4).shard(2, 0).batch(2), None),
    ],
)
def test_the_message_names_the_op(make, cause, caplog):
    ds.train(1, make(), lambda *columns: None)
    assert cause in caplog.text if cause else not caplog.text


def test_skipping_bad_rows_gets_the_message(caplog):
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
    numbers(8).shard(2, 0).create_tuple_iterator().close()
    assert UNEQUAL in caplog.text and "REPLACE" in caplog.text


def test_a_rank_with_no_rows_cannot_make_its_steps():
    with pytest.raises(ds.PipelineError, match="steps_per_epoch of 3"):
        rows_of(numbers(8).filter(lambda x: x % 2).shard(2, 0, steps_per_epoch=3))


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers(50, True).map(lambda x: x * 2).skip(5).rename("x", "y").take(21),
        lambda: numbers(50, True, num_samples=13),
        lambda: numbers(50, True).split([0.3, 0.7])[0].shuffle(4),
        lambda: (numbers(5) + numbers(30).skip(20)).repeat(2),
        lambda: numbers(9).flat_map(lambda x: [x, -x]).filter(bool),
        lambda: ds.zip((numbers(11, True), numbers(30).take(11).rename("x", "y"))).map(
            lambda x, y: x * 100 + y, ["x", "y"], "pair"
        ),
    ],
)
def test_the_shares_are_the_datasets_rows(make):
    ds.config.set_seed(1)
    whole = sorted(first_column(make()))
    assert joined(shares(make(), exact=True)) == whole
    assert set(joined(shares(make()))) == set(whole)


def test_zipped_files_stay_paired(tmp_path):
    for name, sizes in (("a", [3, 8]), ("b", [11])):
        (tmp_path / name).mkdir()
        write_files(tmp_path / name, sizes)
    left, right = (ds.JsonlDataset(tmp_path / name, shuffle=False) for name in "ab")
    rows = rows_of(left.zip(right.rename("x", "y")).shard(4, 3))
    assert [(int(x), int(y)) for x, y in rows] == [(9, 9), (10, 10), (0, 0)]


def test_ranks_draw_apart_in_an_endless_mix_and_alike_in_one_that_ends():
    zeros, ones = (numbers(40).map(lambda x, value=value: value) for value in (0, 1))
    assert len({tuple(share) for share in shares(ds.mix([zeros, ones]))}) == 1
    endless = shares(ds.mix([zeros.repeat(), ones.repeat()]), steps_per_epoch=40)
    assert len(set(map(tuple, endless))) == 4
    assert first_column(ds.mix([each.shard(4, 3).repeat() for each in (zeros, ones)]).take(40)) == endless[3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: numbers(9).filter(bool).take(3).shard(), "after TakeOp"),
        (lambda: numbers(9).batch(2).skip(1).shard(), "after SkipOp"),
        (lambda: numbers(9).map(abs, stateful=True).shard(), "after MapOp: it is stateful"),
        (lambda: numbers(9).batch(3).split([1, 2])[0].shard(), "after SplitOp"),
        (lambda: numbers(9).zip(numbers(8).rename("x", "y")).shard(), "after ZipOp"),
        (lambda: numbers(9).zip(numbers(9).filter(bool).rename("x", "y")).shard(), "after ZipOp"),
        (lambda: ds.NumpySlicesDataset([1, 2], sampler=iter([0])).shard(), "your sampler"),
        (lambda: numbers(9, num_shards=2, shard_id=0).shard(), "already sharded"),
        (lambda: numbers(9).shard(2), "both num_shards and shard_id"),
        (lambda: numbers(9).shard(2, 2), "shard_id must be from 0 to 1"),
        (lambda: numbers(9).shard(exact=True, steps_per_epoch=2), "cannot go with exact"),
        (lambda: numbers(9).shard(steps_per_epoch=2).split([1, 1]), "split it before shard"),
        (lambda: len(numbers(9).shard(steps_per_epoch=2) + numbers(9).shard(steps_per_epoch=3)), r"\[2, 3\]"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_logs_and_saved_files_carry_the_rank(monkeypatch, tmp_path, caplog):
    for name, value in {"RANK": "2", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    ds.config.set_debug_mode(False)
    ds.config.set_enable_autotune(True, tmp_path / "tuned")
    assert first_column(numbers(16).shard().filter(bool)) == [2, 10]
    assert "[rank 2] The ranks may" in caplog.text and os.listdir(tmp_path) == ["tuned_2.json"]
