"""`map(roles=...)`: boxes, keypoints and masks go where the image goes."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image
from role_cases import ANSWERS, BOXES, CASES, HEIGHT, MASK, MASKS, POINTS, WIDTH
from support import rows_of

import mdpipe as ds
from mdpipe import transforms as t
from mdpipe import vision as v
from mdpipe._kernels import compile_chain
from mdpipe._kernels.roles import check_roles
from mdpipe._kernels.transform import give_roles

IMAGE = np.dstack([MASK] * 3)
LABELS = np.array([7, 20, 130, 254])
XYWH = np.hstack([BOXES[:, :2], BOXES[:, 2:] - BOXES[:, :2]])
SCENE = {"image": IMAGE, "xyxy": BOXES, "label": LABELS, "keypoints": POINTS, "mask": MASK, "masks": MASKS}
ROLES = {name: name for name in SCENE}

with np.load(ANSWERS) as file:
    RECORDED = dict(file)


def bound(transform, row, **roles):
    """Each column's role is its name, unless one is given."""
    return give_roles([transform], check_roles({name: name for name in row} | roles, list(row)))[0]


def moved(transform, row, **roles):
    return dict(zip(row, bound(transform, row, **roles)(*row.values())))


def with_draws(transform, draws, row):
    values = list(row.values())
    for step in compile_chain([bound(transform, row)]).steps:
        values = [column[0] for column in step.run_row(values, np.array([draws], float), np.empty)]
    return dict(zip(row, values))


def within_a_pixel(ours, theirs):
    """Each inner pixel of either mask has its class at most a pixel away in the other."""
    assert np.abs(np.subtract(ours.shape, theirs.shape)).max() <= 2  # torchvision rounds an expansion up
    rows, columns = np.minimum(ours.shape, theirs.shape)
    ours, theirs = (
        x[(len(x) - rows) // 2 :, (x.shape[1] - columns) // 2 :][:rows, :columns] for x in (ours, theirs)
    )
    return all(
        (cv2.dilate((b == value).view(np.uint8), np.ones((3, 3))) >= (a == value))[1:-1, 1:-1].all()
        for a, b in ((ours, theirs), (theirs, ours))
        for value in np.unique(a)
    )


def encoded(image, kind="png"):
    file = io.BytesIO()
    image.save(file, kind)
    return file.getvalue()


def scenes(count):
    return ds.GeneratorDataset([tuple(SCENE.values())] * count, list(SCENE), shuffle=False)


@pytest.mark.parametrize(("ours", "draws", "theirs"), CASES)
def test_torchvision_agrees_within_a_pixel(ours, draws, theirs):
    row = with_draws(eval(ours), draws, SCENE)
    expected = {role: RECORDED[f"{role} {theirs}"] for role in ("xyxy", "xywh", "keypoints", "mask", "masks")}
    kept = (expected["xywh"][:, 2:] > 0).all(axis=1)
    assert row["label"].tolist() == LABELS[kept].tolist()
    assert row["mask"].shape == row["masks"].shape[1:] == row["image"].shape[:2]
    np.testing.assert_allclose(row["xyxy"], expected["xyxy"][kept], atol=1)
    xywh = with_draws(eval(ours), draws, {"image": IMAGE, "xywh": XYWH})["xywh"]
    np.testing.assert_allclose(xywh, expected["xywh"][kept], atol=1)
    np.testing.assert_allclose(row["keypoints"], expected["keypoints"][kept], atol=1)
    assert within_a_pixel(row["mask"], expected["mask"])
    assert all(map(within_a_pixel, row["masks"], expected["masks"][kept]))


def swap_nothing(*columns):
    return columns


MOVES = [
    v.RandomResizedCrop(48, (0.3, 1)),
    v.RandomCrop((70, 40), (1, 2, 3, 4), pad_if_needed=True),
    v.RandomRotation(180, expand=True),
    v.RandomAffine(30, (-0.3, 0.3, -0.3, 0.3), (0.7, 1.5), 10),
    t.Compose([v.CenterCrop((51, 90)), v.RandomVerticalFlip(), v.Resize(70), v.RandomHorizontalFlip()]),
    t.RandomApply([v.RandomCrop(30), t.RandomChoice([v.HorizontalFlip(), v.Pad(3), v.Rotate(90)])], 0.8),
    t.RandomOrder([v.RandomCrop(50), swap_nothing, v.VerticalFlip()]),
    v.RandomSelectSubpolicy([[(v.Rotate(20), 0.7), (v.RandomCrop(40), 0.7)], [(v.Resize(99), 0.5)]]),
    v.RandAugment(3, 20),
    v.TrivialAugmentWide(),
    v.AutoAugment(v.AutoAugmentPolicy.SVHN),
]


@pytest.mark.parametrize("transform", MOVES, ids=lambda each: type(each).__name__)
def test_annotations_stay_on_their_objects(transform, caplog):
    ds.config.set_debug_mode(True)
    ds.config.set_seed(1)
    rows = rows_of(scenes(30).map(transform, list(SCENE), roles=ROLES))
    assert not caplog.records
    alone = rows_of(scenes(30).map(transform, "image"))
    assert len({row[1].tobytes() for row in rows}) > 2
    for (image, boxes, labels, points, mask, masks), (plain, *_) in zip(rows, alone):
        np.testing.assert_array_equal(image, plain)  # roles change no draw and no pixel
        assert len(boxes) == len(labels) == len(points) == len(masks)
        assert set(np.unique(mask)) <= {0, *labels}
        assert (boxes >= 0).all() and (boxes[:, 2:] <= mask.shape[::-1]).all()
        for box, label, corners, plane in zip(boxes, labels, points, masks):
            np.testing.assert_array_equal(plane, mask == label)
            if plane.any():
                places = np.argwhere(plane)[:, ::-1] + 0.5
                assert (places > box[:2] - 1).all() and (places < box[2:] + 1).all()
            x, y = np.rint(corners[2]).astype(int)
            if 0 <= x < mask.shape[1] and 0 <= y < mask.shape[0]:
                assert mask[y, x] in (label, 0)  # 0 if it was cut off and then padded
        if not isinstance(transform, v.RandAugment | v.TrivialAugmentWide | v.AutoAugment):
            assert (image[..., 0] == mask).mean() > 0.8


def test_a_policy_moves_the_mask_exactly_as_the_image():
    for first in range(5):
        for second in range(5):
            row = with_draws(v.RandAugment(2, 25), [(first + 0.5) / 14, 0, (second + 0.5) / 14, 0.9], SCENE)
            np.testing.assert_array_equal(row["image"][..., 0], row["mask"])


def test_a_pool_gives_what_debug_mode_gives_and_batches_it():
    ds.config.set_seed(2)
    changes = [v.RandomResizedCrop(32), v.RandomColorAdjust(0.3), v.Normalize([9], [2]), v.HWC2CHW()]
    data = (
        scenes(24).map(changes, list(SCENE), roles=ROLES, num_parallel_workers=2).padded_batch(8, pad_info={})
    )
    pooled = rows_of(data)
    ds.config.set_debug_mode(True)
    np.testing.assert_equal(pooled, rows_of(data))
    assert pooled[0][0].shape == (8, 3, 32, 32) and pooled[0][4].dtype == np.uint8


def test_boxes_are_clipped_or_dropped_with_what_belongs_to_them():
    boxes = [[10, 8, 20, 10, 1], [2, 2, 6, 4, 2], [50, 30, 20, 20, 3]]  # centres, sizes, and a class
    row = moved(v.Crop((5, 5), 20), {"image": IMAGE, "cxcywh": boxes, "label": ["a", "b", "c"]})
    assert row["cxcywh"].tolist() == [[7.5, 4, 15, 8, 1]] and row["cxcywh"].dtype == np.float32
    assert row["label"] == ["a"]


@pytest.mark.parametrize("nothing", [[], np.empty((0, 4)), np.empty(0, np.int64)])
def test_an_image_may_have_no_boxes(nothing):
    row = {"image": IMAGE, "xywh": nothing, "label": [], "keypoints": [], "masks": [], "mask": None}
    row = moved(t.Compose([v.Rotate(9), v.Resize((8, 9))]), row)
    assert (row["xywh"].shape, row["masks"].shape, row["label"], row["mask"]) == ((0, 4), (0, 8, 9), [], None)


def test_keypoints_that_leave_become_invisible_and_missing_ones_stay_so():
    coco = np.float32([[12, 13, 2, 0, 0, 0, 70, 13, 1]])
    row = moved(t.Compose([v.Crop((10, 10), 20), v.HorizontalFlip()]), {"image": IMAGE, "keypoints": coco})
    assert row["keypoints"].tolist() == [[17, 3, 2, 0, 0, 0, -41, 3, 0]]


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.int64, np.float32])
@pytest.mark.parametrize(
    "transform", [v.Rotate(30, v.Inter.BICUBIC), v.Pad(2, 9), v.CenterCrop(90), v.RandomCrop((64, 87), 2)]
)
def test_a_mask_keeps_its_dtype_and_gets_its_own_fill(transform, dtype):
    fill = 255 if dtype == np.uint8 else -100
    mask = MASK.astype(dtype) + (2**60 + 1 if dtype == np.int64 else 0)
    result = moved(transform, {"image": IMAGE, "mask": mask}, mask=("mask", fill))["mask"]
    assert result.dtype == dtype and result[0, 0] == fill
    assert set(result.ravel().tolist()) <= {fill, *mask.ravel().tolist()}


@pytest.mark.parametrize(
    "decode", [v.Decode(), v.RandomCropDecodeResize((HEIGHT, WIDTH), (1, 1), (WIDTH / HEIGHT,) * 2)]
)
def test_a_masks_file_is_decoded_as_classes(decode):
    palette = Image.fromarray(MASK)
    palette.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    deep = MASK.astype(np.uint16) * 200
    row = {
        "image": encoded(Image.fromarray(IMAGE)),
        "mask": np.frombuffer(encoded(palette), np.uint8),
        "deep": encoded(Image.fromarray(deep)),
        "xyxy": BOXES,
    }
    np.testing.assert_equal(list(moved(decode, row, deep="mask").values()), [IMAGE, MASK, deep, BOXES])
    with pytest.raises(ValueError, match=r'"deep".* is damaged'):
        moved(decode, row | {"deep": row["deep"][:80]}, deep="mask")


def test_pil_images_frames_and_second_images():
    row = {"image": Image.fromarray(IMAGE), "mask": Image.fromarray(MASK), "depth": MASK / 2, "xyxy": BOXES}
    row = moved(t.Compose([v.Resize((120, 166)), v.RandomHorizontalFlip(1)]), row, depth="image")
    assert row["image"].size == row["mask"].size == row["depth"].shape[::-1] == (166, 120)
    np.testing.assert_array_equal(row["mask"], MASK.repeat(2, 0).repeat(2, 1)[:, ::-1])
    clip = moved(v.RandomCrop(30), {"image": np.stack([IMAGE] * 2), "masks": np.stack([MASK] * 2)})
    np.testing.assert_array_equal(clip["image"][..., 0], clip["masks"])


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("xyxy", XYWH, "is its format another"),
        ("xyxy", BOXES * np.nan, "not a number"),
        ("xyxy", BOXES[0], r"\(N, 4\)"),
        ("xyxy", {"boxes": BOXES}, "array of numbers, not dict"),
        ("xyxy", [[1, 2, 3, 4], [1]], "different lengths"),
        ("label", LABELS[:3], "3 entries for 4 boxes"),
        ("label", 5, "one value for 4 boxes"),
        ("keypoints", BOXES, "must have shape"),
        ("mask", MASK[1:], "for an image of size"),
        ("mask", MASKS, 'has the role "masks"'),
    ],
)
def test_a_wrong_value_names_its_column(column, value, message):
    with pytest.raises((TypeError, ValueError), match=f'column "{column}".*{message}'):
        moved(v.HorizontalFlip(), SCENE | {column: value})


def test_a_forgotten_role_and_a_fill_that_does_not_fit_are_errors():
    with pytest.raises(ValueError, match=r'"xyxy" is taken for a second image'):
        moved(v.HorizontalFlip(), SCENE, xyxy="image")
    with pytest.raises(ValueError, match="cannot hold its fill value -1"):
        moved(v.Pad(1), SCENE, mask=("mask", -1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"roles": ["mask"]}, "must be a dict"),
        ({"roles": {"mask": "class"}}, "must be one of"),
        ({"roles": {"xyxy": ("xyxy", 0)}}, "fill value"),
        ({"roles": {"box": "xyxy"}}, "input_columns does not have"),
        ({"roles": ROLES | {"image": "mask"}}, "no image"),
        ({"roles": ROLES | {"keypoints": "xywh"}}, "several columns of boxes"),
        ({"input_columns": None}, "needs input_columns"),
        ({"batched": True}, "batched"),
        ({"operations": t.RandomApply([t.PadEnd([99, 99, 3])])}, "PadEnd cannot take"),
        ({"operations": v.MixUpBatch()}, "MixUpBatch cannot take"),
    ],
)
def test_wrong_roles_are_refused_by_map(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scenes(1).map(**{"operations": v.Pad(1), "input_columns": list(SCENE), "roles": ROLES} | change)


def test_roles_and_policies_are_serialised(tmp_path):
    ds.config.set_debug_mode(True)
    ds.config.set_seed(3)
    (tmp_path / "a").mkdir()
    Image.fromarray(IMAGE).save(tmp_path / "a/0.png")
    policy = v.RandomSelectSubpolicy(
        [[(v.RandomCrop(20, 50), 1), (v.AutoAugment(v.AutoAugmentPolicy.SVHN), 1)]]
    )
    old = v.py_transforms
    data = ds.ImageFolderDataset(tmp_path).map(t.Duplicate(), "image", ["image", "python"])
    changes = [old.Decode(), policy, old.ToTensor(), old.NormalizePad([0.5], [2], "float16"), old.Cutout(3)]
    data = data.map(changes, ["image", "python"], roles={"python": ("mask", 9)}).repeat(3)
    ds.serialize(data, tmp_path / "saved.json")
    rows = rows_of(ds.deserialize(json_filepath=tmp_path / "saved.json"))
    np.testing.assert_equal(rows, rows_of(data))
    assert rows[0][0].shape == (4, 20, 20) and any(9 in row[1] for row in rows)


def test_a_state_does_not_load_under_other_roles():
    ds.config.set_debug_mode(True)
    first, second = (scenes(4).map(v.Pad(1), ["image", "xyxy"], roles={"xyxy": f}) for f in ("xyxy", "xywh"))
    with first.create_tuple_iterator() as rows, second.create_tuple_iterator() as others:
        next(rows)
        with pytest.raises(ValueError, match="state"):
            others.load_state_dict(rows.state_dict())
