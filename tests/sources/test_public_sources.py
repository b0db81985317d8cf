"""The public sources, through real pools."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pytest
from fixture_files import real_data, write_cifar10, write_cifar100, write_image_folder, write_mnist
from PIL import Image
from pyarrow import csv, feather, parquet

import mdpipe as ds
from mdpipe._readers import splits


def columns_of(dataset):
    with dataset.create_tuple_iterator(num_epochs=1) as rows:
        return [list(column) for column in zip(*rows)]


def batched(dataset):
    return [np.concatenate(column) for column in columns_of(dataset.batch(500))]


@pytest.mark.parametrize(
    ("write", "source", "names"),
    [
        (write_cifar10, "Cifar10Dataset", ["image", "label"]),
        (write_cifar100, "Cifar100Dataset", ["image", "coarse_label", "fine_label"]),
        (write_mnist, "MnistDataset", ["image", "label"]),
    ],
)
def test_record_sources(tmp_path, write, source, names):
    expected = write(tmp_path, 11)
    dataset = getattr(ds, source)(tmp_path, "train", shuffle=False, num_shards=2, shard_id=1)
    assert (dataset.get_col_names(), len(dataset)) == (names, 6)
    for found, column in zip(batched(dataset), expected, strict=True):
        np.testing.assert_array_equal(found, column[[1, 3, 5, 7, 9, 0]], strict=True)


def test_image_folder_by_a_relative_path(tmp_path, monkeypatch):
    _, images, _ = write_image_folder(tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    dataset = ds.ImageFolderDataset("photos", sampler=[4, 0], extensions=["PNG"], decode=True)
    monkeypatch.chdir("/")
    assert (dataset.num_classes(), dataset.get_class_indexing()) == (2, {"cat": 0, "dog": 1})
    found, labels = batched(dataset)
    assert np.array_equal(found, [images[4], images[0]])
    assert labels.tolist() == [1, 0]


def test_slices_with_a_users_sampler():
    class Backwards(ds.Sampler):
        def __iter__(self):
            return reversed(range(self.dataset_size))

    dataset = ds.NumpySlicesDataset(([1, 2, 3], ["a", "b", "c"]), sampler=Backwards(2))
    assert dataset.get_col_names() == ["column_0", "column_1"]
    assert columns_of(dataset) == [[3, 2], ["c", "b"]]


def write_jsonl(table, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))


@pytest.mark.parametrize(
    ("write", "make"),
    [
        (csv.write_csv, lambda path, **more: ds.CSVDataset(path, column_defaults=[0], **more)),
        (write_jsonl, lambda path, **more: ds.JsonlDataset(path, **more)),
        (lambda *both: parquet.write_table(*both, 70), lambda path, **more: ds.ParquetDataset(path, **more)),
        (
            lambda *both: feather.write_feather(*both, chunksize=70),
            lambda path, **more: ds.ArrowDataset(path, **more),
        ),
        (feather.write_feather, lambda path, **more: ds.ArrowDataset(feather.read_table(path), **more)),
    ],
    ids=["csv", "jsonl", "parquet", "ipc", "table"],
)
def test_streamed_sources_give_each_row_once(tmp_path, monkeypatch, write, make):
    monkeypatch.setattr(splits, "SPLIT_BYTES", 1000)
    table = pa.table({"id": range(300), "text": [f"row\n{n}" for n in range(300)]})
    write(table, tmp_path / "data")
    dataset = make(tmp_path / "data", num_parallel_workers=2)
    ids, texts = batched(dataset)
    assert len(dataset) == 300
    assert ids.tolist() != sorted(ids.tolist()) == list(range(300))
    assert list(texts) == [f"row\n{n}" for n in ids]


def test_text_files_and_a_bad_row(tmp_path):
    (tmp_path / "b.txt").write_bytes(gzip.compress("three\n".encode("utf-16")))
    (tmp_path / "a.txt").write_bytes(b"one\r\n\r\ntwo")
    assert columns_of(ds.TextFileDataset(tmp_path, shuffle=False)) == [["one", "two", "three"]]
    (tmp_path / "b.txt").write_bytes(b"three\nf\xfcnf\n")
    with pytest.raises(ds.PipelineError, match=r"b\.txt, line 2: it is not valid UTF-8"):
        columns_of(ds.TextFileDataset(tmp_path, shuffle=False))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda path: ds.Cifar10Dataset(path / "nowhere"), ValueError, "does not exist: .*nowhere"),
        (lambda path: ds.Cifar10Dataset(path, usage="val"), ValueError, "usage"),
        (
            lambda path: ds.NumpySlicesDataset([1]).map(abs, cache=object()),
            TypeError,
            "cache must be a DatasetCache",
        ),
        (lambda path: ds.MnistDataset(3), TypeError, "dataset_dir"),
        (lambda path: ds.ImageFolderDataset(path, class_indexing=["a"]), TypeError, "class_indexing"),
        (lambda path: ds.CSVDataset(path, field_delim=";;"), ValueError, "field_delim"),
        (lambda path: ds.CSVDataset(path, column_defaults=[None]), TypeError, "column_defaults"),
        (lambda path: ds.CSVDataset(path, column_defaults=[0] * 3), ValueError, "column_defaults has 3"),
        (lambda path: ds.CSVDataset(path, encoding="nothing"), ValueError, "encoding"),
        (lambda path: ds.ParquetDataset(path), ValueError, r"ends in \.parquet"),
        (lambda path: ds.ParquetDataset(path / "a.csv"), ValueError, r"a\.csv .* not Parquet"),
        (lambda path: ds.NumpySlicesDataset([]), ValueError, "empty"),
        (lambda path: ds.NumpySlicesDataset(([1], [1, 2])), ValueError, "differ in length"),
        (lambda path: ds.NumpySlicesDataset([(1, 2)], ["a", "b"]), ValueError, "2 names for 1 columns"),
        (lambda path: ds.NumpySlicesDataset("abc"), TypeError, "list or an array"),
    ],
)
def test_bad_source_arguments_are_refused_by_name(tmp_path, make, error, words):
    (tmp_path / "a.csv").write_text("a,b\n1,2\n")
    with pytest.raises(error, match=words):
        make(tmp_path)


def test_real_cifar10():
    folder = real_data("cifar10")
    images, labels = batched(ds.Cifar10Dataset(folder, "test", shuffle=False))
    records = np.fromfile(folder / "test_batch.bin", np.uint8).reshape(-1, 3073)
    assert np.array_equal(labels, records[:, 0])
    assert np.array_equal(images.transpose(0, 3, 1, 2).reshape(-1, 3072), records[:, 1:])


def test_real_mnist():
    images, labels = batched(ds.MnistDataset(real_data("mnist"), "test", shuffle=False))
    assert images.shape == (10_000, 28, 28, 1)
    assert labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert images[labels == 1].mean() < images[labels == 0].mean() / 2  # A one takes less ink.


def test_real_image_folder():
    folder = real_data("cifar10-jpeg")
    dataset = ds.ImageFolderDataset(folder, shuffle=False, decode=True)
    images, labels = batched(dataset)
    paths = sorted(folder.glob("*/*.jpg"))
    assert labels.tolist() == [dataset.get_class_indexing()[path.parent.name] for path in paths]
    expected = np.array([Image.open(path).convert("RGB") for path in paths])
    assert np.abs(images.astype(int) - expected).max() <= 1


def test_real_photographs(tmp_path):
    (tmp_path / "photos").symlink_to(real_data("photos").resolve())
    images, _ = columns_of(ds.ImageFolderDataset(tmp_path, shuffle=False, decode=True))
    paths = sorted(path for path in real_data("photos").iterdir() if path.suffix in (".png", ".jpg"))
    assert [image.shape for image in images] == [(*Image.open(path).size[::-1], 3) for path in paths]
