"""Geometric transforms warn when they are given a segmentation mask or boxes, and only then."""

import numpy as np
import pytest
from PIL import Image
from support import rows_of

import mdpipe as ds
from mdpipe import vision as v

IMAGE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
MASK = np.zeros((48, 64), np.uint8)
MASK[10:30, 20:50], MASK[25:40, 5:30] = 7, 20
INSTANCES = np.arange(48, dtype=np.uint16).reshape(12, 4).repeat(4, 0).repeat(16, 1)
BOXES = np.array([[1, 2, 30, 40], [5, 6, 20, 20]], np.float32)
NEAREST = v.Inter.NEAREST


@pytest.mark.parametrize(
    ("transform", "columns", "cure"),
    [
        (v.RandomResizedCrop(32), (IMAGE, MASK), "Inter.NEAREST"),
        (v.RandomResizedCrop(32), (MASK, IMAGE), "Inter.NEAREST"),
        (v.RandomResizedCrop(32), (IMAGE, MASK[..., None].astype(np.float32)), "Inter.NEAREST"),
        (v.RandomResizedCrop(32), (IMAGE, np.dstack([MASK] * 3)), "Inter.NEAREST"),
        (v.RandomResizedCrop(32), (Image.fromarray(IMAGE), Image.fromarray(MASK)), "Inter.NEAREST"),
        (v.Resize(32), (MASK.astype(np.int64),), "Inter.NEAREST"),
        (v.Resize(32), (INSTANCES,), "Inter.NEAREST"),
        (v.RandomRotation(30, v.Inter.BILINEAR), (MASK,), "Inter.NEAREST"),
        (v.RandomAffine(30), (MASK,), "with roles"),
        (v.RandomHorizontalFlip(), (MASK,), "one map's input_columns"),
        (v.RandomHorizontalFlip(), (IMAGE, BOXES), "Boxes and points"),
        (v.RandomVerticalFlip(), (IMAGE, BOXES.astype(np.uint16).tolist()), "Boxes and points"),
        (v.RandomHorizontalFlip(), (IMAGE, np.ones((2, 17, 3))), "Boxes and points"),
        (v.RandomResizedCrop(8), (IMAGE, BOXES), "Boxes and points"),
        (v.HorizontalFlip(), (BOXES,), "Boxes and points"),
    ],
)
def test_a_warning_names_the_cure_once(caplog, transform, columns, cure):
    for _ in range(3):
        transform(*columns)
    (record,) = caplog.records
    assert record.name == "mdpipe" and type(transform).__name__ in record.message and cure in record.message


@pytest.mark.parametrize(
    ("transform", "columns"),
    [
        (v.RandomResizedCrop(32, interpolation=NEAREST), (IMAGE, MASK)),
        (v.RandomResizedCrop(32), (IMAGE, IMAGE[..., 0])),
        (v.RandomResizedCrop(32), (Image.fromarray(IMAGE), Image.fromarray(MASK).convert("P"))),
        (v.RandomCrop(32), (IMAGE, MASK)),
        (v.RandomHorizontalFlip(), (IMAGE, MASK)),
        (v.RandomHorizontalFlip(), (IMAGE, IMAGE[::2, ::2])),
        (v.Resize(32, NEAREST), (MASK,)),
        (v.Resize(32), (IMAGE[..., 0],)),
        (v.CenterCrop(8), (MASK,)),
    ],
)
def test_a_right_use_is_quiet(caplog, transform, columns):
    transform(*columns)
    assert not caplog.records


def test_a_pipeline_warns_once_though_its_first_masks_are_blank(backend, caplog):
    rows = ds.GeneratorDataset([(IMAGE, MASK * (n >= 100)) for n in range(200)], ["x", "y"], shuffle=False)
    rows_of(rows.map(v.RandomResizedCrop(16), ["x", "y"]))
    assert caplog.text.count("input column 2 looks like a mask") == 1
