import os
import pickle
import re

import numpy as np
import pytest
from fixture_files import write_image_folder
from PIL import Image
from reading import read_all

from mdpipe._readers.files import Location
from mdpipe._readers.folder import FolderReader
from mdpipe._readers.slices import SlicesReader


def folder(root, suffixes=None, classes=None, decode=False):
    return FolderReader(Location(str(root)), suffixes, classes, decode)


def put(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name, "utf-8")


def listing(reader):
    return [(data.tobytes().decode(), label) for data, label in zip(*read_all(reader))]


def in_band_bytes(reader):
    return len(pickle.dumps(reader, protocol=5, buffer_callback=lambda buffer: None))


def test_files_come_by_name_with_their_folders_label(tmp_path):
    paths, images, labels = write_image_folder(tmp_path, ("dog", "cat", "Zebra"))
    data, found = read_all(folder(tmp_path))
    assert [each.tobytes() for each in data] == [path.read_bytes() for path in paths]
    np.testing.assert_array_equal(found, labels, strict=True)
    assert np.array_equal(read_all(folder(tmp_path, decode=True))[0], images)


def test_a_folder_as_people_have_it(tmp_path, caplog):
    root = tmp_path / "photos [1]"
    put(root, "a/X.JPG", "a/deep/er/y.Png", "猫/é.jpeg", "README.md", "../elsewhere/z.jpg")
    put(root, ".DS_Store", "a/.DS_Store", "a/._X.JPG", "a/Thumbs.db", "__MACOSX/a/b.jpg")
    put(root, ".ipynb_checkpoints/c.jpg", "a/.ipynb_checkpoints/X-checkpoint.jpg")
    (root / "empty").mkdir()
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "a/loop").symlink_to(root)
    (root / "a/link.jpg").symlink_to(root / "猫/é.jpeg")
    assert folder(root).classes == {"a": 0, "empty": 1, "linked": 2, "猫": 3}
    assert listing(folder(root)) == [
        ("a/X.JPG", 0),
        ("a/deep/er/y.Png", 0),
        ("猫/é.jpeg", 0),
        ("../elsewhere/z.jpg", 2),
        ("猫/é.jpeg", 3),
    ]
    assert not caplog.records


def test_other_files_are_left_out_with_a_warning_unless_asked_for(tmp_path, caplog):
    put(tmp_path, "a/1.jpg", "a/2.NPY")
    assert listing(folder(tmp_path)) == [("a/1.jpg", 0)]
    assert "1 with .npy" in caplog.text
    assert listing(folder(tmp_path, (".npy",))) == [("a/2.NPY", 0)]


def test_class_indexing_selects_and_labels(tmp_path):
    put(tmp_path, "a/1.jpg", "b/2.jpg", "c/3.jpg")
    assert listing(folder(tmp_path, classes={"c": 0, "a": 7})) == [("a/1.jpg", 7), ("c/3.jpg", 0)]
    with pytest.raises(ValueError, match=r"not in .*\['d'\]"):
        folder(tmp_path, classes={"d": 0})
    with pytest.raises(ValueError, match="no subfolders"):
        folder(tmp_path / "a")


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("L", {"format": "JPEG"}),
        ("CMYK", {"format": "JPEG"}),
        ("RGB", {"format": "JPEG", "progressive": True}),
        ("P", {"format": "PNG"}),
        ("RGBA", {"format": "PNG"}),
    ],
)
def test_every_kind_of_image_decodes_to_rgb(tmp_path, mode, options):
    path = tmp_path / "a/picture.jpg"
    path.parent.mkdir()
    Image.new("RGB", (9, 7), (204, 102, 51)).convert(mode).save(path, **options)
    (image,), _ = read_all(folder(tmp_path, decode=True))
    assert (image.dtype, image.shape) == (np.uint8, (7, 9, 3))
    with Image.open(path) as expected:
        np.testing.assert_allclose(image.astype(int), np.asarray(expected.convert("RGB")), atol=3)


@pytest.mark.parametrize("fault", ["empty", "not an image", "broken link", "pipe"])
def test_a_bad_file_spoils_only_its_row_and_is_named(tmp_path, fault):
    paths, images, _ = write_image_folder(tmp_path)
    paths[1].unlink()
    makers = {"empty": paths[1].touch, "pipe": lambda: os.mkfifo(paths[1])}
    makers["broken link"] = lambda: paths[1].symlink_to("nowhere")
    makers.get(fault, lambda: paths[1].write_text("<html>"))()
    reader = folder(tmp_path, decode=True)
    with pytest.raises((ValueError, OSError), match=re.escape(str(paths[1]))):
        reader.read(np.array([1]), np.empty)
    assert reader.locate(1) == str(paths[1])
    assert reader.row_bytes(np.array([1, 2]))[1] > 0
    assert np.array_equal(reader.read(np.array([2]), np.empty)[0][0], images[2])


def test_indexes_travel_as_buffers(tmp_path):
    put(tmp_path, *(f"a/{number}.jpg" for number in range(300)))
    assert in_band_bytes(folder(tmp_path)) < 1000
    columns = {"a": list(range(999)), "b": [str(n) for n in range(999)], "c": np.ones((9, 999)).T}
    assert in_band_bytes(SlicesReader(columns)) < 1000


@pytest.mark.parametrize(
    "values",
    [
        [1, 2, 3],
        [1, 2.5, True],
        [2**70, 1],
        [[1, 2], [3, 4]],
        [[1, 2], [3.5, 4]],
        [[1, 2], [3], []],
        [np.ones(2, np.float16), np.ones(2, np.float16)],
        [np.ones(2, np.int8), np.ones(2, np.int16)],
        ["a", "", "é\0", "\udc80"],
        [b"a\0", b""],
        [{"a": 1}, None, "b"],
        np.arange(6, dtype=np.uint8).reshape(2, 3).T,
        np.array(["a", "bb"]),
        np.array([None, "x"], object),
        np.zeros((2, 0, 4)),
    ],
    ids=repr,
)
def test_slices_keep_each_rows_value_and_type(values):
    (found,) = read_all(SlicesReader({"x": values}))
    for row, expected in zip(found, values, strict=True):
        np.testing.assert_array_equal(np.asarray(row), np.asarray(expected), strict=True)
        assert not isinstance(expected, str | bytes) or row == expected


@pytest.mark.parametrize("values", [np.zeros((2, 2)), [np.zeros(1), np.zeros(2)], [{0: 0}, {0: 0}]])
def test_editing_a_row_leaves_the_source_alone(values):
    reader = SlicesReader({"x": values})
    reader.read(np.array([0]), np.empty)[0][0][0] = 5
    assert reader.read(np.array([0]), np.empty)[0][0][0] == 0


def test_slices_refuse_a_row_out_of_range_and_fingerprint_their_values():
    with pytest.raises(IndexError):
        SlicesReader({"x": [1, 2]}).read(np.array([2]), np.empty)
    columns = [[1, 2], [1, 3], ["a", "bc"], ["ab", "c"], [{"a": 1}, None], [{"a": 2}, None], [1, 2]]
    assert len({SlicesReader({"x": values}).fingerprint() for values in columns}) == len(columns) - 1
