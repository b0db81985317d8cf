"""The index: when it is built, where it is kept, and what damage, changes and other jobs do to it."""

import os
import shutil
import threading

import numpy as np
import psutil
import pytest
from reading import split_rows
from shard_files import write_shards
from support import first_column, wait_until

import mdpipe as ds
from mdpipe.__main__ import _main
from mdpipe._readers import index, index_build, index_entry, samples, splits, tar, text
from mdpipe._readers.files import DataFile
from mdpipe._readers.index import Index

VERSION_1 = bytes.fromhex(
    "6d6470697065697801000000040000000200000000000000"
    "3031323334353637383961626364656630313233343536373839616263646566"
    "76cf0485278597f80000000000040000000e0000"
)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Where the index is kept, however small the data."""
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    monkeypatch.setattr(index, "KEPT_FROM_BYTES", 0)
    ds.config.set_debug_mode(True)
    return home / "mdpipe" / "index"


@pytest.fixture
def scanned(monkeypatch):
    names, scan = [], samples.scan
    monkeypatch.setattr(samples, "scan", lambda file: names.append(os.path.basename(file.path)) or scan(file))
    return names


def test_an_entry_of_version_1_loads_and_no_damaged_one_does():
    owner = "0123456789abcdef" * 2
    assert index_entry.decoded(VERSION_1, owner).bounds.tolist() == [0, 1024, 3584]
    assert index_entry.Entry.of([0, 1024, 3584]).encoded(owner) == VERSION_1
    assert index_entry.decoded(VERSION_1, owner[::-1]) is None
    for at, byte in enumerate(VERSION_1):
        assert index_entry.decoded(VERSION_1[:at], owner) is None
        assert index_entry.decoded(VERSION_1[:at] + bytes([byte ^ 1]) + VERSION_1[at + 1 :], owner) is None


def test_large_entries_and_offsets_are_kept(tmp_path):
    files, bounds = [DataFile.at(str(*write_shards(tmp_path, 1, 1)))], np.arange(50_000) * 2**20
    assert Index(files, "any", lambda file: bounds).counts().tolist() == [49_999]
    assert np.array_equal(Index(files, "any", None).bounds(0), bounds)
    assert Index(files, "another", None).stored(0) is None


def test_each_file_is_scanned_once_until_it_changes(tmp_path, cache, scanned):
    paths = write_shards(tmp_path, 3, 4)
    assert len(ds.WebDataset(tmp_path)) == len(ds.WebDataset(tmp_path)) == 12
    assert len(ds.WebDataset(paths[:2])) == 8
    assert sorted(scanned) == [path.name for path in paths]
    assert sorted(tmp_path.iterdir()) == paths
    assert cache.stat().st_mode & 0o777 == 0o700 and not list(cache.glob("*.lock"))
    write_shards(tmp_path, 1, 9)
    assert len(ds.WebDataset(tmp_path)) == 17 and scanned[3:] == ["s-000.tar"]
    for entry in cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert len(ds.WebDataset(tmp_path)) == 17 and len(scanned) == 7


def test_one_rank_starts_without_it_and_makes_it_on_the_way(tmp_path, scanned):
    write_shards(tmp_path, 3, 4)
    assert first_column(ds.WebDataset(tmp_path, shuffle=False)) == list(range(12))
    assert len(ds.WebDataset(tmp_path)) == 12
    assert scanned == []


def test_a_resume_reads_no_earlier_header_with_it_and_none_twice_without(tmp_path, monkeypatch):
    write_shards(tmp_path, 1, 50)
    reader, headers, is_header = ds.WebDataset(tmp_path, "cls", shuffle=False)._reader, [], tar.is_header
    monkeypatch.setattr(tar, "is_header", lambda block: is_header(block) and not headers.append(block))
    assert split_rows(reader, 0, 48) == [(48,), (49,)] and len(headers) == 1 + 4 * 50
    headers.clear()
    assert split_rows(reader, 0, 48) == [(48,), (49,)] and len(headers) == 4 * 2


def test_an_entry_that_the_data_contradicts_is_an_error_once(tmp_path):
    (path,) = write_shards(tmp_path, 1, 4, size=600)
    size, status = len(ds.WebDataset(path)), path.stat()
    write_shards(tmp_path, 1, 4)
    os.truncate(path, status.st_size)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(ds.PipelineError, match="as its index says"):
        first_column(ds.WebDataset(path, shuffle=False))
    assert first_column(ds.WebDataset(path, shuffle=False)) == list(range(size))


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, cache, caplog, capsys):
    write_shards(tmp_path, 2, 4)
    cache.parent.write_text("not a folder")
    assert first_column(ds.WebDataset(tmp_path, shuffle=False, num_shards=4, shard_id=3)) == [6, 7]
    assert caplog.text.count("the index cannot be kept") == 1
    assert _main(["index", str(tmp_path / "*.tar")]) == 1
    assert "the index cannot be written" in capsys.readouterr().err


def test_jobs_share_the_scanning_and_a_stuck_one_holds_none_up(tmp_path, monkeypatch):
    files = [DataFile.at(str(path)) for path in write_shards(tmp_path, 2, 3)]
    names, go_on = [], threading.Event()

    def scan(file, waits=False):
        names.append(file.path)
        assert not waits or go_on.wait(30)
        return samples.scan(file)

    def begin_slow_job(kind):
        names.clear()
        go_on.clear()
        job = threading.Thread(target=Index(files[:1], kind, lambda file: scan(file, True)).counts)
        job.start()
        wait_until(lambda: names)
        return job

    job = begin_slow_job("shared")
    assert Index(files, "shared", lambda file: go_on.set() or scan(file)).counts().tolist() == [3, 3]
    assert names == [file.path for file in files]
    job.join()
    monkeypatch.setattr(index, "PATIENCE_S", 0)
    job = begin_slow_job("stuck")
    assert Index(files, "stuck", scan).counts().tolist() == [3, 3]
    go_on.set()
    job.join()


def test_much_data_is_scanned_in_processes_that_report_errors_and_end(tmp_path, monkeypatch):
    monkeypatch.setattr(index_build, "PROCESSES_FROM_BYTES", 0)
    monkeypatch.setattr(text.JsonlReader, "_count_split", None)  # in this process only
    children = psutil.Process().children()
    for number in range(3):
        (tmp_path / f"{number}.jsonl").write_text('{"a": 1}\n\n' * (number + 1))
    assert len(ds.JsonlDataset(tmp_path)) == 6
    os.truncate(write_shards(tmp_path, 3, 4)[2], 3000)
    with pytest.raises(ValueError, match=r"s-002\.tar is truncated"):
        len(ds.WebDataset(tmp_path))
    assert psutil.Process().children() == children


@pytest.mark.parametrize(
    ("source", "name", "line", "rows"),
    [
        (ds.JsonlDataset, "a.jsonl", '{"a": 1}\n', 100),
        (ds.TextFileDataset, "a.txt", "words\n", 100),
        (ds.CSVDataset, "a.csv", 'a,"b\nc"\n', 99),
    ],
)
def test_the_command_counts_text_ahead(tmp_path, monkeypatch, capsys, source, name, line, rows):
    monkeypatch.setattr(splits, "SPLIT_BYTES", 128)
    (tmp_path / name).write_text(line * 100)
    assert _main(["index", str(tmp_path / name)]) == 0
    assert f"{rows} rows in 1 files" in capsys.readouterr().out
    if source is ds.CSVDataset:
        assert len(source(tmp_path, column_names=["x", "y"])) == 100  # another count, kept apart
    monkeypatch.setattr(text.LineReader, "_count_split", None)
    shares = [source(tmp_path, shuffle=False).shard(3, rank, exact=True) for rank in range(3)]
    assert sum(1 for share in shares for _ in share) == rows


def test_an_index_beside_the_data_travels_with_it(tmp_path, scanned):
    write_shards(tmp_path / "here", 2, 4)
    assert _main(["index", str(tmp_path / "here"), "--format", "tar", "--beside"]) == 0
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copyfile)
    write_shards(tmp_path / "there", 1, 6)
    scanned.clear()
    assert len(ds.WebDataset(tmp_path / "there")) == 10 and scanned == ["s-000.tar"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data"], "give --format"),
        (["a.tar", "b.csv"], "give --format"),
        (["a.parquet"], "need no index"),
        (["a.tar"], "no file matches"),
        (["a.tar", "--format", "zip"], "--format must be one of"),
        (["a.tar", "--options", "{"], "must be a JSON object"),
        (["a.tar", "--options", '{"skip_rows": 1}'], "arguments of WebDataset"),
    ],
)
def test_the_command_names_what_is_wrong(capsys, arguments, message):
    assert _main(["index", *arguments]) == 1
    assert message in capsys.readouterr().err
