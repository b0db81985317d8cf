import os
import pickle
import re
import shutil
import tarfile

import numpy as np
import pytest
from fixture_files import write_cifar10, write_cifar100, write_mnist
from reading import read_all, shipped

from mdpipe._readers.cifar import CIFAR10, CIFAR100, CifarReader
from mdpipe._readers.files import Location
from mdpipe._readers.mnist import MnistReader


def cifar(path, usage="all", edition=CIFAR10):
    return CifarReader(edition, Location(str(path)), usage)


def assert_holds(reader, *parts):
    for found, expected in zip(read_all(reader), map(np.concatenate, zip(*parts)), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def names(path):
    return pytest.raises((ValueError, OSError), match=re.escape(str(path)))


@pytest.mark.parametrize("layout", ["binary", "python"])
@pytest.mark.parametrize("given", ["folder", "parent", "archive", "parent of archive"])
def test_cifar10_as_people_have_it(tmp_path, layout, given):
    folder, archive = tmp_path / "cifar-10-batches-py", tmp_path / "cifar-10-python.tar.gz"
    stems = ["data_batch_1", "data_batch_2", "test_batch"]
    parts = [write_cifar10(folder, 3 + seed, stem, layout, seed) for seed, stem in enumerate(stems)]
    (folder / "._data_batch_1.bin").write_bytes(b"litter")
    if "archive" in given:
        with tarfile.open(archive, "w:gz") as tar:
            tar.add(folder, folder.name)
        shutil.rmtree(folder)
    path = {"folder": folder, "archive": archive}.get(given, tmp_path)
    assert_holds(cifar(path), *parts)
    assert_holds(cifar(path, "train"), *parts[:2])
    assert_holds(cifar(path, "test"), parts[2])


@pytest.mark.parametrize("layout", ["binary", "python"])
def test_cifar100_has_two_labels_and_test_rows_first(tmp_path, layout):
    train, test = (
        write_cifar100(tmp_path, 20, "train", layout),
        write_cifar100(tmp_path, 3, "test", layout, 1),
    )
    assert_holds(cifar(tmp_path, edition=CIFAR100), test, train)
    assert cifar(tmp_path, "train", CIFAR100).labels("fine_label").tolist() == train[2].tolist()


def test_shuffled_rows_across_files_are_written_where_asked(tmp_path):
    parts = [write_cifar10(tmp_path, 5, f"data_batch_{n}", seed=n) for n in range(1, 12)]
    indices, given = np.array([54, 0, 7, 7, 49, 5, 4]), []

    def allocate(shape, dtype):
        given.append(np.zeros(shape, dtype))
        return given[-1]

    images, labels = cifar(tmp_path).read(indices, allocate)
    assert images is given[0]
    assert labels is given[1]
    assert np.array_equal(images, np.concatenate([part[0] for part in parts])[indices])
    assert cifar(tmp_path).locate(49) == str(tmp_path / "data_batch_10.bin")


@pytest.mark.parametrize("protocol", range(6))
def test_every_pickle_protocol_is_read(tmp_path, protocol):
    expected = write_cifar10(tmp_path, 3, layout="python")
    path = tmp_path / "data_batch_1"
    batch = pickle.loads(path.read_bytes())
    batch = {"data": np.asfortranarray(batch[b"data"]), "labels": np.array(batch[b"labels"])}
    path.write_bytes(pickle.dumps(batch, protocol))
    assert_holds(cifar(tmp_path), expected)


def test_a_python_2_pickle_is_read(tmp_path):
    """The official files' opcodes: byte strings are STRINGs, and the memo counts from 1."""
    pixels = bytes(range(256)) * 12
    (tmp_path / "test_batch").write_bytes(
        b"\x80\x02}q\x01(U\x04dataq\x02cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\nq\x04K\x00\x85"
        b"U\x01b\x87Rq\x05(K\x01K\x01M\x00\x0c\x86cnumpy\ndtype\nq\x06U\x02u1K\x00K\x01\x87Rq\x07"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T\x00\x0c\x00\x00" + pixels + b"tb"
        b"U\x06labelsq\x08]q\tK\x06au."
    )
    images, labels = read_all(cifar(tmp_path))
    assert (images[0].transpose(2, 0, 1).tobytes(), labels.tolist()) == (pixels, [6])


def test_a_pickle_cannot_run_code(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "test_batch").write_bytes(pickle.dumps({b"data": Call()}))
    with pytest.raises(ValueError, match=r"test_batch.*mkdir, and only arrays"):
        cifar(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(("layout", "name"), [("binary", "data_batch_2.bin"), ("python", "data_batch_2")])
@pytest.mark.parametrize("size", [None, 0, 4000])
def test_a_missing_empty_or_truncated_cifar_file_is_named(tmp_path, layout, name, size):
    for number in (1, 2, 3):
        write_cifar10(tmp_path, 2, f"data_batch_{number}", layout)
    os.remove(tmp_path / name) if size is None else os.truncate(tmp_path / name, size)
    with names(tmp_path / name):
        cifar(tmp_path)


def test_a_missing_split_is_named(tmp_path):
    write_cifar10(tmp_path, 2)
    with names(tmp_path / "test_batch.bin"):
        cifar(tmp_path, "test")


def test_an_impossible_label_spoils_only_its_row(tmp_path):
    write_cifar10(tmp_path, 3)
    with open(tmp_path / "data_batch_1.bin", "r+b") as file:
        file.seek(3073)
        file.write(b"\x0a")
    with pytest.raises(ValueError, match=r"data_batch_1\.bin is damaged: record 1 has label 10"):
        read_all(cifar(tmp_path))
    assert cifar(tmp_path).read(np.array([0, 2]), np.empty)[1].tolist() == [0, 2]


@pytest.mark.parametrize("change", ["shrink", "rewrite", "remove"])
@pytest.mark.parametrize("already_open", [False, True])
def test_a_file_that_changes_is_an_error(tmp_path, change, already_open):
    write_cifar10(tmp_path, 9)
    path = tmp_path / "data_batch_1.bin"
    os.utime(path, (1, 1))
    reader = cifar(tmp_path)
    if already_open:
        reader.read(np.array([0]), np.empty)
        assert len(pickle.dumps(reader)) < 2000
    changes = {"shrink": lambda: os.truncate(path, 3073), "remove": path.unlink}
    changes.get(change, lambda: write_cifar10(tmp_path, 9, seed=1))()
    with names(path):
        reader.read(np.array([8]), np.empty)


def test_the_fingerprint_follows_the_data_not_the_folder(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        write_cifar10(tmp_path / name, 2, seed=seed)
    a, b, c = (shipped(cifar(tmp_path / name)).fingerprint() for name in "abc")
    assert a == b != c


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("joint", "-.")
@pytest.mark.parametrize("inner", [".", "MNIST/raw"])
def test_mnist_as_people_have_it(tmp_path, compress, joint, inner):
    train = write_mnist(tmp_path / inner, 12, "train", compress, joint)
    test = write_mnist(tmp_path / inner, 3, "t10k", compress, joint, seed=1)
    assert_holds(MnistReader(Location(str(tmp_path)), "all"), test, train)
    assert_holds(MnistReader(Location(str(tmp_path)), "train"), train)


def test_mnist_both_packed_and_unpacked_is_read_once(tmp_path):
    write_mnist(tmp_path, 4, compress=True)
    expected = write_mnist(tmp_path, 4)
    assert_holds(MnistReader(Location(str(tmp_path)), "all"), expected)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("name", ["train-images-idx3-ubyte", "train-labels-idx1-ubyte"])
@pytest.mark.parametrize("size", [None, 0, 5, -1])
def test_a_missing_empty_or_truncated_mnist_file_is_named(tmp_path, suffix, name, size):
    write_mnist(tmp_path, 4, compress=bool(suffix))
    path = tmp_path / (name + suffix)
    path.unlink() if size is None else path.write_bytes(path.read_bytes()[:size])
    with names(tmp_path / name):
        MnistReader(Location(str(tmp_path)), "all")


def test_mnist_counts_must_match(tmp_path):
    write_mnist(tmp_path, 4, compress=True)
    write_mnist(tmp_path, 5)
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(ValueError, match=r"5 images, but .* 4 labels"):
        MnistReader(Location(str(tmp_path)), "all")
