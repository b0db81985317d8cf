"""Each source gives from a URL the rows that it gives from a disk."""

import gzip
import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pytest
from benchmark import object_store
from fixture_files import write_cifar10, write_cifar100, write_image_folder, write_mnist
from pyarrow import parquet
from shard_files import write_shards
from stores import LONG_AGO, only
from support import debug_mode, digest, rows_of, run_script

import mdpipe as ds
from mdpipe._readers import splits

ROWS = 60


def table(part):
    numbers = np.arange(part * ROWS, (part + 1) * ROWS)
    return pa.table({"n": numbers, "text": [f"row {each} " * 5 for each in numbers]})


def write_parquet(folder):
    for part in range(3):
        parquet.write_table(table(part), folder / f"{part}.parquet", row_group_size=25)


def write_arrow(folder):
    for part, new in enumerate((pa.ipc.new_file, pa.ipc.new_stream)):
        with new(folder / f"{part}.arrow", table(part).schema) as writer:
            writer.write_table(table(part), 10)


def text_writer(suffix, line, header=""):
    def write(folder):
        texts = [header + "".join(f"{line(row)}\r\n" for row in table(part).to_pylist()) for part in range(3)]
        (folder / f"0{suffix}").write_bytes(texts[0].encode())
        (folder / f"1{suffix}.gz").write_bytes(gzip.compress(texts[1].encode()))
        (folder / f"2{suffix}").write_bytes(texts[2].encode("utf-16"))

    return write


def write_images(folder):
    paths, _, _ = write_image_folder(folder, ("cat", "cat-2", "dog"), 8)
    for name in ("cat/0/1.png", "cat/0-1.png", "cat/._litter.png", ".hidden/1.png", "dog/a b%.PNG"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(paths[len(name)], folder / name)


def write_cifar_archive(folder):
    write_cifar100(folder / "inside", 20, layout="python")
    shutil.make_archive(str(folder / "cifar-100-python"), "gztar", folder / "inside")
    shutil.rmtree(folder / "inside")


SOURCES = {
    "parquet": (write_parquet, ds.ParquetDataset),
    "arrow": (write_arrow, ds.ArrowDataset),
    "text": (text_writer(".txt", lambda row: row["text"]), ds.TextFileDataset),
    "csv": (text_writer(".csv", lambda row: '{n},"{text}\nmore"'.format(**row), "n,text\n"), ds.CSVDataset),
    "jsonl": (text_writer(".jsonl", json.dumps), ds.JsonlDataset),
    "images": (write_images, ds.ImageFolderDataset),
    "tar": (lambda folder: write_shards(folder, 4, 10), ds.WebDataset),
    "cifar10": (lambda folder: write_cifar10(folder / "cifar-10-batches-bin", 20), ds.Cifar10Dataset),
    "cifar100": (write_cifar_archive, ds.Cifar100Dataset),
    "mnist": (lambda folder: [write_mnist(folder, 9), write_mnist(folder, 9, "t10k", True)], ds.MnistDataset),
}


@pytest.fixture(autouse=True)
def seeded_with_small_splits(monkeypatch):
    ds.config.set_seed(3)
    monkeypatch.setattr(splits, "SPLIT_BYTES", 2**11)


def written(bucket, name, epochs=1):
    """The source, and a digest of its local rows."""
    write, source = SOURCES[name]
    write(bucket.folder)
    for path in bucket.folder.rglob("*"):
        os.utime(path, (LONG_AGO, LONG_AGO))
    with debug_mode():
        rows = rows_of(source(bucket.folder), epochs)
    assert len(rows) >= 18
    return source, digest(rows)


@pytest.mark.parametrize("name", SOURCES)
def test_the_rows_are_those_of_a_local_run_though_requests_fail(bucket, name):
    source, expected = written(bucket, name)
    if bucket.kind != "gs":  # Its client waits a second or two at each fault.
        bucket.server.set(fail=0.05, script=[None, "reset", None, "cut"])
    with debug_mode():
        assert digest(rows_of(source(bucket.url, storage_options=bucket.options))) == expected
    assert bucket.server.usage().faults or bucket.kind == "gs"


@pytest.mark.parametrize("name", ["images", "parquet", "tar"])
def test_the_same_in_pools_of_workers(bucket, name):
    only(bucket, "s3", *["http", "gs"] * (name == "images"))
    source, expected = written(bucket, name, epochs=2)
    bucket.server.set(fail=0.05 * (bucket.kind != "gs"), latency_s=0.002)
    dataset = source(bucket.url, num_parallel_workers=2, storage_options=bucket.options)
    assert digest(rows_of(dataset, epochs=2)) == expected
    assert bucket.server.usage().faults or bucket.kind == "gs"


@pytest.mark.parametrize("name", ["parquet", "jsonl", "tar"])
def test_a_server_with_no_ranges(bucket, name):
    only(bucket, "http")
    source, expected = written(bucket, name)
    bucket.server.set(ranges=False)
    with debug_mode():
        assert digest(rows_of(source(bucket.url))) == expected


@pytest.mark.parametrize("name", ["images", "parquet", "jsonl", "tar"])
def test_a_warm_epoch_makes_no_request_for_data(bucket, name, tmp_path):
    only(bucket, "http", "s3")
    source, expected = written(bucket, name)
    for is_warm in (False, True):
        with debug_mode():
            dataset = source(bucket.url, storage_options=bucket.options | {"cache": tmp_path})
            requests = bucket.data_requests()
            assert digest(rows_of(dataset)) == expected
        assert bool(requests + bucket.data_requests()) != is_warm


def test_only_the_chosen_columns_of_parquet_are_fetched(bucket):
    only(bucket, "http")
    blobs = [np.random.default_rng(number).bytes(100_000) for number in range(100)]
    parquet.write_table(pa.table({"n": range(100), "blob": blobs}), bucket.folder / "a.parquet")
    with debug_mode():
        assert len(rows_of(ds.ParquetDataset(bucket.url, "n"))) == 100
        assert bucket.server.usage().bytes < 200_000
        expected = digest(rows_of(ds.ParquetDataset(bucket.folder, shuffle=False)))
        assert digest(rows_of(ds.ParquetDataset(bucket.url, shuffle=False))) == expected
    assert bucket.server.usage().bytes < 10_300_000


def test_a_missing_image_is_a_bad_row_and_a_refusal_is_never_skipped(bucket):
    only(bucket, "http", "s3")
    paths, _, _ = write_image_folder(bucket.folder)
    ds.config.set_debug_mode(True)
    dataset = ds.ImageFolderDataset(bucket.url, storage_options=bucket.options)
    paths[1].unlink()
    with pytest.raises(ds.PipelineError, match=rf"{bucket.url}/cat/0001\.png does not exist"):
        rows_of(dataset)
    ds.config.set_error_samples_mode(ds.config.ErrorSamplesMode.SKIP)
    assert len(rows_of(dataset)) == len(paths) - 1
    bucket.server.set(needs="nobody has this")
    with pytest.raises(ds.PipelineError, match="was refused"):
        rows_of(dataset)


@pytest.mark.parametrize("name", ["parquet", "arrow", "csv", "tar", "images"])
def test_a_change_in_the_middle_of_a_run_is_never_skipped_or_called_damage(bucket, name):
    only(bucket, "s3", *["http"] * (name != "images"))  # An index page gives no sizes.
    source, _ = written(bucket, name)
    ds.config.set_debug_mode(True)
    ds.config.set_error_samples_mode(ds.config.ErrorSamplesMode.SKIP)
    dataset = source(bucket.url, storage_options=bucket.options)
    rows_of(dataset)
    for path in filter(os.path.isfile, bucket.folder.rglob("*")):
        path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(Exception, match="has changed since the dataset was made") as caught:
        rows_of(dataset)
    assert "damaged" not in str(caught.value)


def test_an_image_folders_state_moves_between_a_disk_and_a_store(bucket):
    only(bucket, "http")
    source, expected = written(bucket, "images")
    ds.config.set_debug_mode(True)
    with source(bucket.folder).create_tuple_iterator(output_numpy=True) as rows:
        before, state = [next(rows) for _ in range(5)], rows.state_dict()
    with source(bucket.url).create_tuple_iterator(output_numpy=True) as rows:
        rows.load_state_dict(state)
        assert digest(before + list(rows)) == expected


def test_the_tuner_overlaps_the_rows_of_an_image_folder(bucket):
    only(bucket, "http")
    write_image_folder(bucket.folder, per_class=100)
    dataset = ds.ImageFolderDataset(bucket.url, num_parallel_workers=1).batch(50).repeat()
    bucket.server.set(latency_s=0.02)
    bucket.server.usage()
    with dataset.create_tuple_iterator(output_numpy=True) as batches:
        assert any(bucket.server.usage().most_in_flight >= 8 for _ in zip(range(100), batches))


def test_a_saved_pipeline_has_no_options_and_loads_when_they_are_given(bucket):
    source, expected = written(bucket, "parquet")
    options = bucket.options or {"headers": {"Authorization": object_store.SECRET}}
    saved = ds.serialize(source(bucket.url, storage_options=options))
    assert object_store.SECRET not in json.dumps(saved) and bucket.url in json.dumps(saved)
    with pytest.raises(ValueError, match="storage_options were not saved"):
        ds.deserialize(saved)
    with debug_mode():
        assert digest(rows_of(ds.deserialize(saved, storage_options=options))) == expected
    if bucket.kind == "http":
        with pytest.raises(ValueError, match="was saved without its secret"):
            ds.deserialize(ds.serialize(source(f"{bucket.url}/0.parquet?sig=1234")))


JOB = """
    import json, logging, os, sys
    import mdpipe as ds

    logging.basicConfig(level=logging.DEBUG)
    url, options, image = json.loads(os.environ["GIVEN"])
    ds.config.set_enable_autotune(True, "tuned")
    dataset = ds.ImageFolderDataset(url, storage_options=options | {"cache": "kept"}).batch(4)
    print(dataset, repr(dataset), ds.serialize(dataset, "pipeline.json"))
    with ds.Profiler("profile.html"), dataset.create_tuple_iterator(output_numpy=True) as rows:
        for _ in rows:
            print(rows.state_dict())
        print(rows.explain())
    dataset = ds.ImageFolderDataset(url, storage_options=options)
    os.unlink(image)
    list(dataset.create_tuple_iterator(output_numpy=True))
"""


@pytest.mark.slow
def test_no_secret_is_in_anything_that_a_job_prints_or_writes(bucket, tmp_path):
    only(bucket, "http", "s3")
    paths, _, _ = write_image_folder(bucket.folder, per_class=20)
    secret, url, options = object_store.SECRET, bucket.url, bucket.options
    if bucket.kind == "http":
        url, options = url.replace("://", f"://me:{secret}@") + f"?sig={secret}", {"headers": {"Key": secret}}
    given = {"GIVEN": json.dumps([url, options, str(paths[0])]), "XDG_CACHE_HOME": str(tmp_path)}
    bucket.server.set(fail=0.05)
    status, out, err = run_script(tmp_path, JOB, env=os.environ | given | {"MDPIPE_LOG": "debug"})
    assert status == 1 and "0000.png does not exist" in err, err
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {".json", ".html", ".blob"} <= {path.suffix for path in files}
    assert any(path.name.startswith("tuned") for path in files)
    assert secret not in out + err
    assert not [path for path in files if secret.encode() in path.read_bytes()]
