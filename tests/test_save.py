"""`Dataset.save`, and reading its shards back."""

import datetime
import decimal
import errno
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from pyarrow import parquet
from support import first_column, numbers, plain, rows_of, run_script

import mdpipe as ds
from mdpipe._readers import saved
from mdpipe._util import progress
from mdpipe.dataset import _save

SOURCES = {"parquet": ds.ParquetDataset, "arrow": ds.ArrowDataset, "tar": ds.WebDataset}
SAMPLES = Path(__file__).parent / "formats" / "saved_v1"
each_format = pytest.mark.parametrize("format", SOURCES)


@pytest.fixture(autouse=True)
def inline():
    ds.config.set_debug_mode(True)


def varied(n):
    nested = {"a": np.ones((n, 1), "f2"), 3: (b"\0", np.int8(n)), "__mdpipe__": [decimal.Decimal("1.10")]}
    return {
        "cls": n - 2,
        "Label": np.int32(n),
        "label": n % 2 == 0,
        "txt": "é" * n + "\0" * (n == 2),
        "txt.txt": b"\xff" * n,
        "pkl": b"not a pickle",
        "file/ñame": "\udcff" if n == 3 else None if n == 1 else "a",
        "tokens": np.arange(n, dtype=np.uint16),
        "jpeg": np.arange(n, dtype=np.uint8),
        "image": np.full((n, 2, 3), n, np.uint8),
        "boxes": None if n == 2 else np.full((n, 4), np.nan, np.float32),
        "mask": np.eye(n, dtype=bool),
        "odd": np.ones((2, n), ["f2", ">i4", "c8", "M8[D]", [("x", "u1")]][n]),
        "words": np.array(["a" * n, "b"]),
        "when": np.datetime64("NaT" if n == 4 else n, "ns"),
        "json": {"n": [n, None, 0.5], **({"only": True} if n == 1 else {})},
        "nested": nested | {"day": datetime.date(2000, 1, n + 1)},
        "mixed": [2**70, "text", 1.5, None, [[1], [2, 3]]][n],
        "__url__": None,
    }


def varied_rows():
    return ds.GeneratorDataset([tuple(varied(n).values()) for n in range(5)], list(varied(0)), shuffle=False)


def assert_holds_varied_rows(path, format):
    back = SOURCES[format](path, shuffle=False)
    assert back.get_col_names() == list(varied(0))
    for found, expected in zip(rows_of(back), rows_of(varied_rows()), strict=True):
        assert dict(zip(varied(0), plain(found))) == dict(zip(varied(0), plain(expected)))


@each_format
@pytest.mark.parametrize("shard_bytes", [1, 2**20])
def test_every_kind_of_value_reads_back_equal(tmp_path, format, shard_bytes):
    paths = varied_rows().save(tmp_path / "out", format=format, shard_bytes=shard_bytes)
    assert len(paths) == (5 if shard_bytes == 1 else 1)
    assert sorted(map(str, tmp_path.glob("**/*.*"))) == paths
    assert_holds_varied_rows(tmp_path / "out", format)


@each_format
def test_shards_of_version_1_are_read_and_later_ones_refused(tmp_path, monkeypatch, format):
    assert_holds_varied_rows(SAMPLES, format)
    with monkeypatch.context() as patch:
        patch.setattr(saved, "VERSION", 2)
        varied_rows().save(tmp_path / "out", format=format)
    with pytest.raises((ValueError, ds.PipelineError), match="saved in version 2"):
        rows_of(SOURCES[format](tmp_path / "out"))


def test_shards_are_written_at_once_in_order_and_with_progress(tmp_path, monkeypatch, capsys):
    ds.config.set_debug_mode(False)
    ds.config.set_seed(1)
    meeting, write = threading.Barrier(2, timeout=30), _save._write
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(progress, "DELAY_S", 0)
    monkeypatch.setattr(_save, "_write", lambda *shard: (meeting.wait(), write(*shard)))
    data = numbers(400, shuffle=True).map(lambda x: ds.rng().random(int(x) % 5), "x")
    assert len(data.save(tmp_path / "a.parquet", shard_bytes=15_000)) == 4
    assert "400/400" in capsys.readouterr().err
    ds.config.set_debug_mode(True)
    assert plain(rows_of(ds.ParquetDataset(tmp_path / "a.parquet", shuffle=False))) == plain(rows_of(data))
    assert parquet.read_table(tmp_path / "a.parquet")["x"].to_pylist() == first_column(data)


def test_keys_and_fields_of_tar_shards_are_kept(tmp_path):
    def samples(*keys):
        return ds.GeneratorDataset([(key, b"x", 1) for key in keys], ["__key__", "jpg", "cls"], shuffle=False)

    samples("a.b/c", "é" * 200).save(tmp_path / "a.tar")
    back = ds.WebDataset(tmp_path / "a.tar", ["cls;x", "__key__", "jpg;x"], shuffle=False)
    assert rows_of(back) == [[1, "a.b/c", b"x"], [1, "é" * 200, b"x"]]
    for keys, message in [("aa", "row 1 .* read as one"), (["a.b"], "no dot"), ([1], "a key is a path")]:
        with pytest.raises(ValueError, match=message):
            samples(*keys).save(tmp_path / "b.tar")


@each_format
def test_a_failure_leaves_the_old_shards_and_nothing_else(tmp_path, monkeypatch, format):
    def save(data):
        data.save(tmp_path / "out", format=format, shard_bytes=300, overwrite=True)

    def disk_is_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(numbers(9))
    with pytest.raises(TypeError, match=r"column 'x', in row.* a set cannot be saved without pickling"):
        save(numbers(20).map(lambda x: {1} if x == 15 else x))
    with pytest.raises(ds.PipelineError, match="ZeroDivisionError"):
        save(numbers(20).map(lambda x: 1 // (int(x) - 15)))
    with pytest.raises(ValueError, match="no rows"):
        save(numbers(3).filter(lambda x: False))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", disk_is_full)
        save(numbers(20))
    assert os.listdir(tmp_path) == ["out"]
    back = SOURCES[format](tmp_path / "out", shuffle=False)
    assert first_column(back) == list(range(9))
    save(back.take(2))
    assert first_column(SOURCES[format](tmp_path / "out", shuffle=False)) == [0, 1]
    assert os.listdir(tmp_path) == ["out"]


def test_a_killed_save_shows_nothing_and_the_next_clears_up(tmp_path):
    script = """
        import glob, os, mdpipe as ds
        ds.config.set_debug_mode(True)
        def die(x):
            if glob.glob("data/.out*/part-000001.tar"):
                os.kill(os.getpid(), 9)
            return x
        ds.NumpySlicesDataset(list(range(10**6))).map(die).save("data/out", format="tar", shard_bytes=10**4)
    """
    assert run_script(tmp_path, script, cwd=tmp_path)[0] == -signal.SIGKILL
    (hidden,) = os.listdir(tmp_path / "data")
    assert hidden.startswith(".out")
    with _save._staging(str(tmp_path / "data/out")) as of_a_live_save:
        Path(of_a_live_save, "part-000000.tar").touch()
        numbers(2).save(tmp_path / "data/out")
        assert sorted(os.listdir(tmp_path / "data")) == [os.path.basename(of_a_live_save), "out"]


def test_what_cannot_be_saved_is_refused_before_any_work(tmp_path):
    data = numbers(2).map(lambda x: pytest.fail("a row was read"))
    numbers(2).save(tmp_path / "full")
    (tmp_path / "notes.txt").write_text("mine")
    for path, options, message in [
        (tmp_path / "full", {}, "pass overwrite=True"),
        (tmp_path, {"overwrite": True}, "holds 'full', which save did not write"),
        (tmp_path / "notes.txt", {"overwrite": True}, "is a file"),
        (tmp_path / "a.mindrecord", {}, "not mindrecord"),
        (tmp_path / "a", {"format": "csv"}, "format must be one of"),
        ("s3://bucket/a", {}, "not to a URL"),
    ]:
        with pytest.raises((ValueError, FileExistsError), match=message):
            data.save(path, **options)
    with pytest.raises(ValueError, match="no end"):
        data.repeat().save(tmp_path / "a")


@pytest.mark.slow
def test_the_webdataset_package_reads_saved_shards(tmp_path):
    wds = pytest.importorskip("webdataset")
    paths = varied_rows().save(tmp_path / "a.tar", shard_bytes=30_000)
    samples = list(wds.WebDataset(paths, shardshuffle=False).decode())
    assert len(paths) > 1 and len(samples) == 5
    for n, sample in enumerate(samples):
        row = varied(n)
        assert [sample[field] for field in ("cls", "txt", "json")] == [row["cls"], row["txt"], row["json"]]
        assert plain(sample["image.npy"]) == plain(row["image"]) and sample["pkl.bin"] == row["pkl"]
