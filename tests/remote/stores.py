"""The stores that these tests read from: a web server, and in an isolated run the buckets too."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from benchmark import object_store

from mdpipe._readers.files import find_files
from mdpipe._readers.remote import store

# test_buckets.py sets this. "s3" is rclone, "mock-s3" and "gs" are the mock.
KINDS = os.environ.get("MDPIPE_TEST_STORES", "http").split(",")
LONG_AGO = 1_600_000_000


class Bucket(NamedTuple):
    kind: str
    folder: Path
    url: str
    options: dict[str, Any]
    server: object_store.Store

    def put(self, name, content=None, size=100_000):
        content = np.random.default_rng(size).bytes(size) if content is None else content
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(content)
        os.utime(self.folder / name, (LONG_AGO, LONG_AGO))
        return content

    def files(self, name="", suffix=".bin", **options):
        names = [name] if isinstance(name, str) else name
        urls = [f"{self.url}/{each}" for each in names]
        return find_files(urls, (suffix,), storage_options=self.options | options)

    def file(self, name="a.bin", **options):
        (found,) = self.files(name, **options)
        self.server.usage()
        return found

    def data_requests(self):
        """The requests for content since the server was last asked."""
        log = self.server.usage().log
        return [
            line for line in log if "alt=media" in line or (" bytes=" in line and "bytes=0-0" not in line)
        ]


def only(bucket, *kinds):
    if bucket.kind not in kinds:
        pytest.skip(f"for {kinds}")


@pytest.fixture(scope="module", params=KINDS)
def served(request, tmp_path_factory):
    assert request.param == "http" or object_store.is_isolated()
    root = tmp_path_factory.mktemp("store")
    with (object_store.real_s3 if request.param == "s3" else object_store.serving)(root) as server:
        yield request.param, root, server


@pytest.fixture
def bucket(served, monkeypatch):
    """An empty folder of a store that has no faults."""
    kind, root, server = served
    monkeypatch.setattr(store, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.set(**object_store.DEFAULTS)
    server.usage()
    (folder := root / "bucket" / f"d{os.urandom(4).hex()}").mkdir(parents=True)
    start, options = {
        "http": (f"{server.url}/", {}),
        "gs": ("gs://", {"token": "test-token-51c7", "endpoint_url": server.url}),
    }.get(kind, ("s3://", server.s3_options))
    return Bucket(kind, folder, f"{start}bucket/{folder.name}", options, server)
