"""Tar shards behind a URL: which bytes are asked for, and what faults do."""

import json

import pytest
from benchmark.object_store import serving
from reading import split_rows
from shard_files import write_shards
from support import first_column, rows_of

import mdpipe as ds
from mdpipe.__main__ import _main
from mdpipe._readers import samples, shards
from mdpipe._readers.files import DataFile


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write_shards(folder / "plain", 3, 40, size=20_000)
    write_shards(folder / "packed", 3, 40, size=20_000, suffix=".tar.gz", mode="w:gz")
    with serving(folder) as store:
        yield folder, store


@pytest.fixture(autouse=True)
def no_index(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    ds.config.set_debug_mode(True)
    ds.config.set_seed(0)
    ds.config.set_shuffle_window_bytes(2**20)


@pytest.mark.parametrize("pattern", ["plain/s-{000..002}.tar", "packed/s-{000..002}.tar.gz"])
def test_failing_requests_change_no_row(served, pattern):
    folder, store = served
    expected = rows_of(ds.WebDataset(folder / pattern), 2)
    store.usage()
    store.set(script=["cut", None, None, None, "503", None, "reset", None, None, "cut"], only="^GET .*tar")
    assert rows_of(ds.WebDataset(f"{store.url}/{pattern}"), 2) == expected
    assert store.usage().faults >= 3
    store.set(script=[])


def test_with_the_index_only_the_rows_bytes_are_fetched(served, monkeypatch):
    folder, store = served
    monkeypatch.setattr(shards, "RANGE_BYTES", 2**16)
    assert _main(["index", f"{store.url}/plain/s-{{000..002}}.tar"]) == 0
    bounds = samples.scan(DataFile.at(str(folder / "plain/s-001.tar")))
    reader = ds.WebDataset(f"{store.url}/plain/s-{{000..002}}.tar", "cls")._reader
    store.usage()
    assert reader.has_index() and split_rows(reader, 1, 30) == [(row,) for row in range(70, 80)]
    assert store.usage()[:2] == (3, bounds[40] - bounds[30])
    list(reader.unparsed().read_between(1, 5, 9))
    assert store.usage()[:2] == (1, bounds[9] - bounds[5])


def test_a_shuffled_resume_is_the_same_with_and_without_the_index(served, tmp_path, monkeypatch):
    url = f"{served[1].url}/plain/s-{{000..002}}.tar"
    with ds.WebDataset(url, "cls").create_tuple_iterator() as rows:
        before = [int(next(rows)[0]) for _ in range(105)]
        state, after = rows.state_dict(), [int(row[0]) for row in rows]
    assert sorted(before + after) == list(range(120)) != before + after
    fetched = []
    for cache in (tmp_path, tmp_path / "empty"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        data = ds.WebDataset(url, "cls")
        served[1].usage()
        with data.create_tuple_iterator(num_epochs=1) as rows:
            rows.load_state_dict(state)
            assert [int(row[0]) for row in rows] == after
        fetched.append(served[1].usage().bytes)
    size = sum(path.stat().st_size for path in (served[0] / "plain").iterdir())
    assert fetched[0] < size / 3 and fetched[1] <= size + 1024  # with the replies that an index is missing


def test_a_wids_list_names_shards_on_its_own_host(served):
    folder, store = served
    listed = [{"url": url, "nsamples": 40} for url in ("../plain/s-000.tar", "/plain/s-002.tar")]
    (folder / "lists").mkdir()
    (folder / "lists/all.json").write_text(json.dumps({"wids_version": 1, "shardlist": listed}))
    data = ds.WebDataset(f"{store.url}/lists/all.json", shuffle=False)
    store.usage()
    assert len(data) == 80 and store.usage().requests == 0
    assert first_column(data) == [*range(40), *range(80, 120)]
