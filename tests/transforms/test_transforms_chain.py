"""The compiler: a row's bytes never depend on its chunk, and fusing keeps results."""

import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from mdpipe import transforms as t
from mdpipe import vision as v
from mdpipe._kernels import chain, compile_chain, flatten, is_builtin
from mdpipe._seeding.draws import Draws, keyed

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
AUGMENT = [v.RandomCrop(32, 4), v.RandomHorizontalFlip()]
TONE = [v.Rescale(1 / 255, 0), v.Normalize(MEAN, STD), v.HWC2CHW()]

CHAINS = {
    "cifar32": AUGMENT + TONE,
    "enlarged": [*AUGMENT, v.Resize((75, 101)), *TONE],
    "odd planes": [v.CenterCrop((13, 7)), *TONE],
    "large odd planes": [v.Resize((99, 101), v.Inter.BICUBIC), *TONE],
    "one plane": [v.Grayscale(), v.Resize(48), v.ToTensor(), v.Normalize([0.3], [0.7], False)],
    "interleaved": [v.RandomVerticalFlip(), *TONE[:2], t.TypeCast("float64")],
    "floats": [TONE[0], v.RandomResizedCrop(21), v.GaussianBlur(3), *TONE[1:], v.ToType("float16")],
    "float colours": [TONE[0], v.CenterCrop(13), v.RandomColorAdjust(0.4, 0.4, 0.4, 0.2), v.Grayscale(3)],
    "colours": [v.Crop((1, 2), (17, 19)), v.RandomColorAdjust(0.4, 0.4, 0.4, 0.2), v.RandAugment(3)],
    "warps": [v.RandomAffine(30, shear=9, resample=v.Inter.BILINEAR), v.RandomRotation(9, v.Inter.BICUBIC)],
    "ragged": [v.RandomRotation(40, expand=True), v.HorizontalFlip(), v.ToTensor()],
    "ragged then sized": [v.RandomRotation(40, expand=True), v.RandomCrop(30), v.Pad(2, (1, 2, 3))],
    "patches": [v.CutOut(8, 2), v.ToTensor(), v.RandomErasing(value="random")],
    "branches": [
        t.RandomApply([v.Resize(20), v.RandomHorizontalFlip()]),
        t.RandomOrder([v.CutOut(4), v.RandomCrop(16), t.RandomChoice([v.Pad(1), v.VerticalFlip()])]),
        v.Resize((9, 9)),
    ],
    "pil": [v.ToPIL(), v.RandomResizedCrop(20), v.RandomHorizontalFlip(), v.Resize(44), v.ToTensor()],
    "view": [v.CenterCrop(20), v.VerticalFlip()],
}


def images(count, shape=(32, 32, 3)):
    pixels = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    pixels.flags.writeable = False
    return pixels


def draws(count):
    return Draws(keyed(7, np.arange(count)))


def run(ops, *columns):
    return compile_chain(ops).run(list(columns), draws(len(columns[0])), np.empty)


class Slot:
    """Hands out memory that starts `offset` items into a block."""

    def __init__(self, offset=0):
        self.offset, self.given = offset, []

    def __call__(self, shape, dtype):
        self.given.append(np.ones(np.prod(shape) + self.offset, dtype)[self.offset :].reshape(shape))
        return self.given[-1]


def exact(rows):
    return [(row.shape, row.dtype, row.tobytes()) for row in rows]


@pytest.mark.parametrize("name", CHAINS)
def test_bytes_do_not_depend_on_the_chunk(name, monkeypatch):
    pixels, compiled = images(45), compile_chain(pickle.loads(pickle.dumps(CHAINS[name])))
    expected = exact(run(CHAINS[name], pixels)[0])
    assert len(set(expected)) == 45
    for size, form, tile in [(1, list, 2**20), (1, np.copy, 2**20), (7, list, 2**20), (45, np.copy, 20_000)]:
        monkeypatch.setattr(chain, "TILE_BYTES", tile)
        rows = []
        for start in range(0, 45, size):
            part, slot = slice(start, start + size), Slot(start + 1)
            (result,) = compiled.run([form(pixels[part])], draws(45)[part], slot)
            assert all(given is result for given in slot.given)
            rows += exact(result)
        assert rows == expected


@pytest.mark.parametrize("name", ["cifar32", "enlarged", "ragged then sized", "view"])
def test_dense_results_lie_in_the_slot(name):
    slot = Slot()
    (result,) = compile_chain(CHAINS[name]).run([images(300)], draws(300), slot)
    assert len(slot.given) == 1 and result is slot.given[0]


def test_ragged_inputs_of_one_final_size_lie_in_the_slot():
    slot, rows = Slot(), [images(1, (20 + n, 40 - n, 3))[0] for n in range(5)]
    ops = [v.Resize((64, 64)), *TONE]
    (result,) = compile_chain(ops).run([rows], draws(5), slot)
    assert result is slot.given[0]
    assert exact(result) == exact(map(t.Compose(ops), rows))


def test_a_refusal_to_allocate_passes():
    def refuse(shape, dtype):
        raise MemoryError(shape)

    with pytest.raises(MemoryError, match="9, 3, 75, 101"):
        compile_chain(CHAINS["enlarged"]).run([images(9)], draws(9), refuse)


def test_a_cast_to_the_same_type_returns_the_column():
    labels = np.arange(10**6, dtype=np.int32)
    assert run([t.TypeCast(np.int32)], labels)[0] is labels


@pytest.mark.parametrize("shape", [(32, 32, 3), (5, 7, 3), (99, 101, 3), (2, 16, 16, 3)])
def test_fused_tone_is_the_plain_arithmetic(shape):
    pixels = images(3, shape)
    expected = np.moveaxis((pixels / 255 - MEAN) / STD, -1, -3)
    for ops in (TONE, [v.ToTensor(), v.Normalize(MEAN, STD, False)]):
        np.testing.assert_allclose(run(ops, pixels)[0], expected, atol=2e-6)
    unit = run([v.ToTensor()], pixels | 128)[0]
    assert unit.max() == 1


@pytest.mark.parametrize("size", [(224, 224), (64, 97), (40, 40), (9, 9)])
def test_fused_resize_is_within_one_level(size):
    pixels = images(3)
    (fused,) = run([v.Resize(size), *TONE], pixels)
    levels = (np.moveaxis(fused, 1, -1) * STD + MEAN) * 255
    assert np.abs(levels - run([v.Resize(size)], pixels)[0]).max() < 1


def test_crops_and_flips_are_windows_drawn_evenly():
    image = np.arange(1, 17, dtype=np.uint8).reshape(4, 4, 1)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    windows = [padded[y : y + 4, x : x + 4][:, ::way] for y in range(3) for x in range(3) for way in (1, -1)]
    (crops,) = run([v.RandomCrop(4, 1), v.RandomHorizontalFlip()], np.stack([image] * 3600))
    found, counts = np.unique(crops, axis=0, return_counts=True)
    np.testing.assert_array_equal(found, np.unique(windows, axis=0))
    assert counts.min() > 150 and counts.max() < 250


def test_an_image_and_its_mask_get_the_same_draws():
    pixels = images(20)
    ops = [*AUGMENT, v.RandomVerticalFlip(), v.RandomResizedCrop(21, interpolation=v.Inter.NEAREST)]
    image, mask = run(ops, pixels, pixels[..., 0].astype(np.int64))
    np.testing.assert_array_equal(np.array(image)[..., 0], mask)


def test_frames_of_a_row_get_the_same_draws():
    (clips,) = run(AUGMENT, images(6)[:, None].repeat(3, axis=1))
    np.testing.assert_array_equal(clips[:, 2], run(AUGMENT, images(6))[0])


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64", "float16", "float64"])
@pytest.mark.parametrize("channels", [1, 6])
def test_geometry_keeps_any_dtype_and_channels(dtype, channels):
    image = (images(1, (6, 6, channels))[0] % 100).astype(dtype)
    np.testing.assert_array_equal(v.RandomRotation((90, 90))(image), np.rot90(image), strict=True)
    np.testing.assert_array_equal(v.HorizontalFlip()(image), image[:, ::-1], strict=True)
    doubled = image.repeat(2, axis=0).repeat(2, axis=1)
    np.testing.assert_array_equal(v.Resize(12, v.Inter.NEAREST)(image), doubled, strict=True)
    np.testing.assert_array_equal(v.Resize(6)(doubled), image, strict=True)
    np.testing.assert_array_equal(v.GaussianBlur(1)(image), image, strict=True)


@pytest.mark.parametrize(
    "op",
    [
        v.CenterCrop(32),
        v.Pad(0),
        v.RandomHorizontalFlip(0),
        v.ToType("uint8"),
        v.RandomErasing(1, inplace=True),
    ],
)
def test_direct_calls_return_their_own_memory(op):
    for image in (images(1)[0], images(1)[0].copy(), Image.fromarray(images(1)[0])):
        result = op(image)
        assert result is not image
        if isinstance(result, np.ndarray):
            result[...] = 0
        np.testing.assert_array_equal(image, images(1)[0])


def test_pil_images_stay_pil_images():
    palette = Image.fromarray(images(1)[0]).quantize(16)
    flipped = v.HorizontalFlip()(palette)
    np.testing.assert_array_equal(flipped.convert("RGB"), np.asarray(palette.convert("RGB"))[:, ::-1])


@pytest.mark.parametrize("member", [v.Rescale(1, 1), lambda x: x + 1], ids=["built-in", "function"])
def test_branches_follow_their_odds(member):
    def outcomes(op):
        rows = run([op], np.ones(900, "f"))[0] if is_builtin(op) else [op(np.float32(1)) for _ in range(900)]
        values, counts = np.unique(rows, return_counts=True)
        return dict(zip(values.tolist(), counts / 900))

    triple = v.Rescale(3, 0)
    assert outcomes(t.RandomApply([member, triple], 0.2)) == pytest.approx({1: 0.8, 6: 0.2}, abs=0.1)
    assert outcomes(t.RandomChoice([member, triple])) == pytest.approx({2: 0.5, 3: 0.5}, abs=0.1)
    assert outcomes(t.RandomOrder([member, triple])) == pytest.approx({4: 0.5, 6: 0.5}, abs=0.1)


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (v.MixUpBatch(0.8), (16, 16, 3)),
        (v.CutMixBatch(v.ImageBatchFormat.NHWC), (16, 12, 3)),
        (v.CutMixBatch(v.ImageBatchFormat.NCHW, prob=0.5), (3, 16, 12)),
    ],
)
def test_mixed_labels_say_what_the_images_hold(op, shape):
    shades = np.arange(6, dtype=np.float32)
    batches = np.broadcast_to(shades[:, None, None, None], (30, 6, *shape))
    labels = np.broadcast_to(np.eye(6, dtype=np.int32), (30, 6, 6))
    mixed, weights = map(np.array, run([op], batches, labels))
    assert weights.dtype == np.float32 and 0.5 < np.einsum("nii", weights).mean() / 6 < 0.97
    np.testing.assert_allclose(weights.sum(axis=2), 1, atol=1e-5)
    np.testing.assert_allclose(mixed.mean(axis=(2, 3, 4)), weights @ shades, atol=1e-4)
    assert exact(run([op], list(batches[:1]), list(labels[:1]))[0]) == exact(mixed[:1])


def test_user_code_is_never_compiled():
    class Mine(v.Resize):
        def __call__(self, image):
            return image

    inner, resize = t.RandomApply([abs]), v.Resize(3)
    assert flatten([t.Compose([resize, t.Compose([abs, inner])])]) == [resize, abs, inner]
    assert is_builtin(t.RandomChoice([t.Compose([resize])]))
    assert not any(map(is_builtin, [abs, inner, Mine(3), t.RandomOrder([t.Compose([abs])])]))
    assert t.Compose([lambda a, b: (b, a), lambda a, b: a - b, v.Rescale(2, 0)])(1, 5) == 8


def test_dtypes_by_any_name():
    foreign = type("Int", (), {"__module__": "mindspore._c_expression.typing", "__str__": lambda _: "UInt16"})
    for name in (foreign(), "uint16", "UInt16", np.uint16, np.dtype("u2")):
        assert t.TypeCast(name)(3).dtype == np.uint16


def test_python_numbers_keep_their_own_type():
    (rows,) = run([t.PadEnd([])], [1, 2.5, True])
    assert [row.dtype.kind for row in rows] == ["i", "f", "b"]


@pytest.mark.parametrize(
    ("op", "columns", "message"),
    [
        (v.Resize(4), [np.zeros(9, np.uint8)], "Resize needs an image.*Decode missing"),
        (v.Resize(4), [np.zeros((0, 4, 3))], "empty image"),
        (v.Resize(4), [images(1)[0]] * 2, "one column, not 2"),
        (v.Rescale(1, 0), [{"a": 1}], "needs numbers, not dict"),
        (v.RandomCrop(40, 1), images(1), r"larger than the image, \(34, 34\)"),
        (v.Crop((30, 0), 4), images(1), "leaves an image"),
        (v.CutOut(4), images(1, (3, 9, 9)), "is_hwc"),
        (t.Compose([v.ToTensor(), TONE[1]]), images(1), r"3 means for 32 channels.*\(3, 32, 32\)"),
        (TONE[1], images(1, (8, 8, 4)), r"3 means for 4 channels.*\(8, 8, 4\)"),
        (v.RandAugment(), [np.zeros((4, 4, 3))], "needs uint8"),
        (v.RandomColorAdjust(0.1), [np.zeros((4, 4))], "needs an RGB image"),
        (v.ToPIL(), images(1, (3, 9, 9)), "up to 4 channels"),
        (v.MixUpBatch(), [images(1)[0], np.eye(3)], "batch first"),
        (v.MixUpBatch(), [images(2), np.arange(2)], "one-hot labels"),
        (t.OneHot(3), [-1], "from 0 to 2, not -1"),
        (t.OneHot(3), [1.0], "integer labels"),
        (t.PadEnd([2]), [np.eye(2)], "as many axes"),
    ],
)
def test_errors_name_the_cause(op, columns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        op(*columns)


def test_bytes_pass_through_branches_to_the_decoder():
    file = io.BytesIO()
    Image.fromarray(images(1)[0]).save(file, "png")
    (rows,) = run([t.RandomChoice([v.Decode(), t.Compose([v.Decode(), v.Pad(0)])])], [file.getvalue()] * 6)
    assert exact(rows) == exact(images(1)) * 6


def test_opencv_is_loaded_only_when_needed_and_leaves_the_environment():
    script = """
import os, sys
import mdpipe.vision.c_transforms as C, mdpipe.transforms.c_transforms as C2
from mdpipe._kernels import compile_chain
compile_chain([C2.TypeCast("int32"), C2.OneHot(3), C.RandomCrop(3)]).prepare()
assert C2.TypeCast("int32")(1) == 1 and not {"cv2", "PIL", "simplejpeg"} & set(sys.modules)
before = dict(os.environ)
compile_chain([C.Decode(), C.Resize(3)]).prepare()
assert {"cv2", "simplejpeg"} <= set(sys.modules) and "PIL" not in sys.modules and dict(os.environ) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
