"""Finding and reading remote objects, through faults."""

import logging
import os
import pickle
import random
import socket
import traceback
import zipfile
from pathlib import Path

import fsspec
import pytest
from stores import LONG_AGO, only

from mdpipe._plan.errors import Fatal
from mdpipe._readers.files import RemoteError, find_files, locate, read_ranges
from mdpipe._readers.remote import others, overlap, store
from mdpipe._readers.remote.stream import Spans
from mdpipe._util.urls import shown

MB = 2**20


def test_ranges_and_neighbours(bucket):
    content, index = bucket.put("odd name+%é.bin"), bucket.put("a.idx", size=10)
    file = pickle.loads(pickle.dumps(bucket.file("")))
    assert (file.remote, file.size, file.path) == (True, len(content), f"{bucket.url}/odd name+%é.bin")
    for start, stop in [(0, 1), (5, 70_000), (99_999, 200_000), (0, 100_000), (7, 7), (100_000, 100_001)]:
        assert file.read(start, stop) == content[start:stop]
    assert file.beside("a.idx").read(0, 10) == index
    assert file.beside("b.idx") is None


def test_patterns_and_folders_mean_what_they_do_on_a_disk(bucket):
    names = ["a.bin", "b[1].bin", "c.txt", ".hidden.bin", "x/1.bin", "x/y/2.bin", "x-2/3.BIN", "_logs/4.bin"]
    for name in names:
        bucket.put(name, size=10)
    bucket.put("empty.bin", b"")
    bucket.server.set(page=2)
    patterns = ["", "x", "x/", "*.bin", "b[1].bin", "[ab]*", "x*", "*/*.bin", "**/*.bin", "x/**", "x/y/2.bin"]
    for pattern in patterns + ["?.bin"] * (bucket.kind != "http"):
        local = [file.path for file in find_files(f"{bucket.folder}/{pattern}", (".bin",))]
        expected = [path.replace(str(bucket.folder), bucket.url) for path in local]
        assert [file.path for file in bucket.files(pattern)] == expected, pattern
    for name in ("none.bin", "none/", "*.none"):
        with pytest.raises(ValueError, match=f"no file matches {bucket.url}/"):
            bucket.files(name)
    with pytest.raises(ValueError, match=r"holds no file whose name ends in \.none"):
        bucket.files("", ".none")


def test_many_objects_cost_one_listing(bucket):
    only(bucket, "s3", "mock-s3", "gs")
    names = [f"{number:04}.bin" for number in range(1100)]
    for name in names:
        bucket.put(name, b"data")
    for given in (names, "*.bin"):
        files = bucket.files(given)
        assert [os.path.basename(file.path) for file in files] == names
        assert bucket.server.usage().requests == 2  # pages
    assert files[0].version == bucket.file(names[0]).version


def test_a_location(bucket):
    content = bucket.put("x/y/a.bin")
    root = locate("dataset_dir", bucket.url, bucket.options)
    assert (root.entries(), (root / "x/y").entries()) == ((["x"], []), ([], ["a.bin"]))
    found = root / "x/y/a.bin"
    assert (found.is_file(), found.is_folder(), found.parent.is_file()) == (True, False, False)
    assert (found.read(), found.file().size, found.name) == (content, len(content), "a.bin")
    with pytest.raises(FileNotFoundError, match=f"{bucket.url}/none does not exist"):
        (root / "none").read()
    with pytest.raises(ValueError, match=f"dataset_dir does not exist: {bucket.url}/none"):
        locate("dataset_dir", f"{bucket.url}/none", bucket.options)


def test_a_file_that_is_read_through_comes_in_few_large_requests(bucket):
    content = bucket.put("a.bin", size=20 * MB)
    with bucket.file().open() as stream:
        assert stream.read(10) == content[:10]
        assert len(bucket.data_requests()) <= (3 if bucket.kind == "gs" else 1)
        assert b"".join(iter(lambda: stream.read(5000), b"")) == content[10:]
    assert len(bucket.data_requests()) <= 7


def test_reading_stops_where_it_is_told_to(bucket):
    only(bucket, "http", "s3")
    content = bucket.put("a.bin", size=8 * MB)
    with bucket.file().open(6 * MB) as stream:
        stream.seek(MB)
        assert stream.read(5 * MB) == content[MB : 6 * MB]
    assert bucket.server.usage().bytes == 5 * MB


@pytest.mark.parametrize("seed", range(3))
def test_any_seeks_and_reads_give_a_files_bytes(bucket, seed):
    only(bucket, "http")
    content, draws = bucket.put("a.bin", size=10 * MB), random.Random(seed)
    file = bucket.file()
    spans = Spans(file.read, file.size, [(10, 5000), (6000, 9000), (MB, 9 * MB + 9), (10 * MB - 5, 11 * MB)])
    with [file.open(), file.open(3 * MB), spans][seed] as stream:
        for _ in range(30):
            place = draws.choice([stream.tell(), stream.tell() + 9, draws.randrange(11 * MB), 9 * MB, 0])
            size = draws.choice([0, 1, 9999, MB + 1])
            stream.seek(place)
            assert stream.read(size) == content[place : place + size]


def test_ranges_overlap_within_the_limit_of_bytes(bucket, monkeypatch):
    content, file = bucket.put("a.bin"), bucket.file()
    ranges = [(file, start, start + 1000) for start in range(0, 100_000, 1000)]
    bucket.server.set(latency_s=0.02)
    assert b"".join(read_ranges(ranges)) == content
    assert bucket.server.usage().most_in_flight > 4
    monkeypatch.setattr(overlap, "AHEAD_BYTES", 2000)
    assert b"".join(read_ranges(ranges[:8])) == content[:8000]
    assert bucket.server.usage().most_in_flight <= 2


@pytest.mark.parametrize("fault", ["503", "500", "429", "408", "reset", "cut", "expired", "403"])
def test_a_passing_fault_is_retried(bucket, fault):
    content, file = bucket.put("a.bin"), bucket.file()
    file.read(0, 1)
    times = 1 if bucket.kind == "gs" else 2 if fault in ("expired", "403") else 5  # Google's client is slow.
    bucket.server.set(script=[fault] * times, only="GET")
    assert file.read(10, 90_000) == content[10:90_000]
    assert bucket.server.usage().faults == times


def test_a_silent_server_is_asked_again(bucket, monkeypatch):
    only(bucket, "http")
    content, file = bucket.put("a.bin"), bucket.file()
    monkeypatch.setattr(store, "STALL_S", 0.2)
    bucket.server.set(script=["stall"])
    assert file.read(0, 10) == content[:10]


def test_a_lasting_fault_ends_in_an_error_with_the_url(bucket, monkeypatch):
    _, file = bucket.put("a.bin"), bucket.file()
    monkeypatch.setattr(store, "PATIENCE_S", 0.05)
    bucket.server.set(fail=1, faults=["503"])
    with pytest.raises(RemoteError, match=f"{file.path} cannot be read") as caught:
        file.read(0, 10)
    assert isinstance(caught.value, Fatal)
    monkeypatch.setattr(store, "PATIENCE_S", 60)
    bucket.server.set(faults=["403"])
    for read in (lambda: file.read(0, 10), bucket.file):
        with pytest.raises(PermissionError, match=f"{file.path} was refused"):
            read()
    assert file.beside("optional.idx") is None
    bucket.server.set(fail=0)
    (bucket.folder / "a.bin").unlink()
    with pytest.raises(FileNotFoundError, match=f"{file.path} does not exist"):
        file.read(0, 10)


def test_a_server_that_has_never_answered_is_given_up_soon(bucket):
    only(bucket, "http", "mock-s3")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        options = bucket.options and bucket.options | {"endpoint_url": url}
        with pytest.raises(RemoteError, match=r"a\.bin cannot be read after 3 tries"):
            find_files(f"{bucket.url if options else url}/a.bin", (), storage_options=options)


@pytest.mark.parametrize("size", [100_000, 50, 200_000])
@pytest.mark.parametrize("given", ["a.bin", "*.bin"])
def test_a_changed_object_is_an_error(bucket, size, given):
    _, file = bucket.put("a.bin"), bucket.file(given)
    file.read(0, 10)
    (bucket.folder / "a.bin").write_bytes(bytes(size))
    for start, stop in [(60, 70), (0, file.size)]:
        with pytest.raises(RemoteError, match=f"{file.path} has changed since the dataset was made"):
            file.read(start, stop)


def test_a_change_within_a_second_of_the_first_writing_is_seen(bucket):
    only(bucket, "http", "mock-s3", "gs")  # rclone is run without ETags
    (bucket.folder / "a.bin").write_bytes(b"first")
    file, written_ns = bucket.file("*.bin"), (bucket.folder / "a.bin").stat().st_mtime_ns
    (bucket.folder / "a.bin").write_bytes(b"other")
    os.utime(bucket.folder / "a.bin", ns=(written_ns, written_ns + 10**6))
    with pytest.raises(RemoteError, match="has changed"):
        file.read(0, 2)


@pytest.mark.parametrize("lengths", [True, False])
def test_a_server_with_no_ranges_sends_each_object_once(bucket, lengths):
    only(bucket, "http")
    bucket.server.set(ranges=False, lengths=lengths, validators=lengths)
    content, file = bucket.put("a.bin", size=3 * MB), bucket.file()
    assert file.read(5, 50) == content[5:50]
    bucket.server.set(script=["cut"])
    bucket.server.usage()
    ranges = [(file, start, start + 1000) for start in range(3 * MB - 1000, MB, -100_000)]
    assert list(read_ranges(ranges)) == [content[start:stop] for _, start, stop in ranges]
    assert bucket.server.usage().requests == 2


def test_a_bucket_in_another_region_is_found(bucket):
    only(bucket, "mock-s3")
    content = bucket.put("a.bin")
    bucket.server.set(region="eu-west-1")
    assert bucket.file().read(1, 9) == bucket.file("*.bin").read(1, 9) == content[1:9]


def test_a_wrong_key_is_refused_and_not_shown(bucket):
    only(bucket, "s3")
    bucket.put("a.bin")
    secret = "wrong-secret"  # not on the line of the call, which the traceback quotes
    for name in ("a.bin", "*.bin"):
        with pytest.raises(PermissionError, match=f"{bucket.url}.* was refused") as caught:
            bucket.files(name, secret=secret)
        assert secret not in "".join(traceback.format_exception(caught.value))


def test_credentials_come_from_the_environment_and_are_read_again_when_refused(bucket, monkeypatch):
    only(bucket, "mock-s3")
    content = bucket.put("a.bin")
    given = {"ACCESS_KEY_ID": "first-key", "SECRET_ACCESS_KEY": "secret", "REGION": "us-east-1"}
    for name, value in (given | {"ENDPOINT_URL": bucket.server.url}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    bucket.server.set(needs="first-key")
    (file,) = find_files(bucket.url, (".bin",))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "second-key")
    bucket.server.set(needs="second-key")
    assert file.read(1, 9) == content[1:9]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_after_a_read_makes_its_own_connections_and_threads(bucket):
    content, file = bucket.put("a.bin"), bucket.file()

    def reads_well():
        return b"".join(read_ranges((file, at, at + 5000) for at in range(0, 100_000, 5000))) == content

    assert reads_well()
    if not (pid := os.fork()):
        try:
            os._exit(not reads_well())
        finally:
            os._exit(2)
    assert reads_well()
    assert os.waitpid(pid, 0)[1] == 0


def test_secrets_are_sent_but_are_in_no_error_or_log(bucket, caplog, monkeypatch):
    only(bucket, "http")
    content = bucket.put("a.bin")
    caplog.set_level(logging.DEBUG)
    url = bucket.url.replace("://", "://user:hunter22@") + "/a.bin?X-Amz-Signature=f00dfeed"
    options = {"headers": {"X-Token": "Bearer t0ken123"}}
    for needed in ("Basic dXNlcjpodW50ZXIyMg==", "X-Amz-Signature=f00dfeed", "Bearer t0ken123"):
        bucket.server.set(needs=needed)
        (file,) = find_files(url, (), storage_options=options)
        assert file.read(0, 9) == content[:9]
    said = [repr(file), file.version]
    monkeypatch.setattr(store, "PATIENCE_S", 0.02)
    for fault in ("403", "404", "reset", "418"):
        bucket.server.set(fail=1, faults=[fault])
        for attempt in (lambda: file.read(0, 9), lambda: find_files(url, (), storage_options=options)):
            with pytest.raises((OSError, ValueError), match=r"/a\.bin") as caught:
                attempt()
            said += traceback.format_exception(caught.value)
    assert "a.bin" in caplog.text
    assert not [word for word in ("hunter22", "f00dfeed", "t0ken123") if word in "".join(said) + caplog.text]


def test_urls_that_differ_only_in_their_query_are_different_files(bucket):
    only(bucket, "http")
    bucket.put("a.bin")
    first, second = bucket.files(["a.bin?part=1", "a.bin?part=2"])
    assert first.path != second.path and first.version != second.version
    signed = [bucket.file(f"a.bin?Expires={day}&Signature=s{day}") for day in (1, 2)]
    assert signed[0].version == signed[1].version


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:p@ss@host:8/a@b?sig=1&b=2", "https://***@host:8/a@b?***"),
        ("https://token@host/a?token", "https://***@host/a?***"),
        ("s3://KEY:se/cr+et@bucket/a@b/part-?.tar", "s3://***@bucket/a@b/part-?.tar"),
        ("zip://a.txt::https://me:pw@host/a.zip?k=v", "zip://a.txt::https://***@host/a.zip?***"),
        ("http://h/a.tar?k=v::http://me:pw@h/b.tar", "http://h/a.tar?***::http://***@h/b.tar"),
        ("simplecache::sftp://me:pw@host/a", "simplecache::sftp://***@host/a"),
        ("hf://datasets/me/name@main/*.parquet", None),
        ("abfs://container@account.example/a", None),
        ("http://[::1]:80/a@b", None),
        ("http://host:80/a@b", None),
        ("data/what?a=b@c", None),
    ],
)
def test_what_is_shown_of_a_url(url, expected):
    assert shown(url) == (expected or url)


def test_any_fsspec_filesystem(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("x/a.bin", b"0123456789")
        archive.writestr("x/y/b.bin", b"abc")
    for pattern in ("x", "x/**/*.bin"):
        files = pickle.loads(pickle.dumps(find_files(f"zip://{pattern}::{tmp_path}/all.zip", (".bin",))))
        assert [file.read(1, 4) for file in files] == [b"123", b"bc"]
        assert files[0].path == f"zip://x/a.bin::{tmp_path}/all.zip"
    memory = fsspec.filesystem("memory")
    memory.pipe(f"{tmp_path}/a.bin", b"0123456789")
    (file,) = find_files(f"memory://{tmp_path}/*.bin", ())
    assert file.open().read() == b"0123456789"
    monkeypatch.setattr(others, "CHECK_EVERY_S", 0)
    memory.pipe(f"{tmp_path}/a.bin", b"a longer content")
    with pytest.raises(RemoteError, match=r"a\.bin has changed"):
        file.read(0, 5)
    memory.rm(f"{tmp_path}/a.bin")
    assert not find_files((tmp_path / "all.zip").as_uri(), ())[0].remote


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("nothing://me:hunter22@a/b", None, r"nothing://\*\*\*@a/b cannot be opened.*not known"),
        ("s3://bucket/a", {"pasword": "hunter22"}, r"has \['pasword'\], and may have key, secret"),
        ("s3://bucket/a?secret=hunter22", None, "have no query"),
        ("http://127.0.0.1/a", {"key": "hunter22"}, r"may have \['headers', 'ca_certs'\]"),
        ("http://127.0.0.1/a", "hunter22", "must be a dict"),
        ("http://127.0.0.1/a", {"cache": 3}, "must be True or a folder"),
        ("http://127.0.0.1/a", {"cache_max_bytes": 3}, 'but no "cache"'),
        (Path("s3://me:hunter22@bucket/a"), None, "has lost a slash"),
    ],
)
def test_bad_arguments_are_named_before_any_request(url, options, message):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        find_files(url, (), storage_options=options)
    assert "hunter22" not in "".join(traceback.format_exception(caught.value))


def test_kept_bytes_serve_any_later_range_and_job_until_the_object_changes(bucket, tmp_path):
    content = bucket.put("a.bin", size=3 * MB + 5)
    file = bucket.file(cache=tmp_path)
    assert file.read(MB + 9, MB + 99) == content[MB + 9 : MB + 99]
    assert file.read(7, 4 * MB) == content[7:]
    later = pickle.loads(pickle.dumps(bucket.file("*.bin", cache=tmp_path)))
    assert later.read(MB - 1, 3 * MB + 1) == content[MB - 1 : 3 * MB + 1]
    assert later.open().read() == content
    assert not bucket.server.usage().requests
    next(tmp_path.rglob("*.blob")).write_bytes(b"damaged")
    assert later.read(0, later.size) == content
    (bucket.folder / "a.bin").write_bytes(content[::-1])
    os.utime(bucket.folder / "a.bin", (LONG_AGO + 5, LONG_AGO + 5))
    assert bucket.file(cache=tmp_path).read(0, 99) == content[::-1][:99]


def test_a_full_cache_keeps_what_it_has_and_fetches_no_more_than_is_asked(bucket, tmp_path):
    only(bucket, "http")
    content = bucket.put("a.bin", size=3 * MB)
    file = bucket.file(cache=tmp_path, cache_max_bytes=MB + 50_000)
    assert file.read(0, 2 * MB) == content[: 2 * MB]
    bucket.server.usage()
    assert file.read(9, MB + 100) == content[9 : MB + 100]
    assert bucket.server.usage().bytes == 100
