"""Offloaded maps give what the host would, under torch and JAX."""

import importlib

import numpy as np
import pytest
from support import rows_of

import mdpipe as ds
from mdpipe import transforms, vision

pytestmark = pytest.mark.slow

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 12, 14, 3), np.uint8)
NORMALIZE = vision.Normalize([120, 110, 100], [60, 50, 40])
USUAL = [vision.RandomCrop(12, 2), vision.RandomHorizontalFlip(), NORMALIZE, vision.HWC2CHW()]


@pytest.fixture(params=["torch", "jax", "torch on cuda"])
def hand_off(request):
    ds.config.set_debug_mode(True)
    ds.config.set_seed(3)
    name, _, device = request.param.partition(" on ")
    framework = pytest.importorskip(name)
    if device == "cuda" and not framework.cuda.is_available():
        pytest.skip("there is no GPU")
    module = importlib.import_module(f"mdpipe.{name}")
    if name == "jax":
        return module.arrays
    return lambda dataset, **more: module.tensors(dataset, "cuda" if device == "cuda" else None, **more)


def source(images=IMAGES):
    return ds.NumpySlicesDataset({"image": images, "label": np.arange(len(images), dtype=np.int32)})


def plain(value):
    return np.array(value.tolist())


def sent(batches):
    """The dtype of the first column in the rings."""
    return np.asarray(batches._iterator._run.next()[0]).dtype


PIPELINES = {
    "usual": lambda: source().map(USUAL, offload=True).batch(4),
    "unbatched": lambda: source().map(transforms.Compose(USUAL), offload=True).take(3),
    "batches of batches": lambda: source().map(USUAL, offload=True).batch(2).batch(5),
    "after the batch": lambda: source().batch(4).map([NORMALIZE, vision.HWC2CHW()], offload=True),
    "channels stay last": lambda: source().map(NORMALIZE, offload=True).batch(4),
    "layout alone": lambda: source().map(vision.HWC2CHW(), offload=True).batch(4),
    "grey": lambda: source(IMAGES[..., 0]).map(vision.ToTensor(), offload=True).batch(4),
    "grey with no new axis": lambda: (
        source(IMAGES[..., 0]).map([vision.Normalize([1], [2]), vision.HWC2CHW()], offload=True).batch(4)
    ),
    "from PIL": lambda: source().map([vision.ToPIL(), vision.ToTensor()], offload=True).batch(4),
    "after a function": lambda: source().map([lambda x: x[::-1], NORMALIZE], offload=True).batch(4),
    "float16": lambda: source().map([*USUAL, transforms.TypeCast(np.float16)], offload=True).batch(4),
    "bfloat16": lambda: source().map([*USUAL, transforms.TypeCast("bfloat16")], offload=True).batch(4),
    "several maps and ops": lambda: (
        source()
        .map(vision.ToTensor(), "image", "scaled", offload=True)
        .map(vision.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.4], is_hwc=False), "scaled", offload=True)
        .map(lambda label: label + np.int32(ds.rng().integers(9)), "label")
        .shuffle(4)
        .rename("scaled", "x")
        .batch(4)
        .repeat(2)
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_the_device_gives_what_the_host_does(name, hand_off, caplog):
    dataset = PIPELINES[name]()
    with hand_off(dataset) as batches:
        pairs = list(zip(batches, rows_of(dataset), strict=True))
        assert pairs and sent(batches) == np.uint8
    for (image, label), (expected, expected_label) in pairs:
        assert (str(image.dtype).removeprefix("torch."), image.shape) == (expected.dtype.name, expected.shape)
        step = {"float16": 1e-3, "bfloat16": 8e-3}.get(name, 1e-6)
        np.testing.assert_allclose(plain(image), expected.astype(float), rtol=step, atol=1e-5)
        assert label.tolist() == expected_label.tolist()
    assert not caplog.records


@pytest.mark.parametrize(
    "build",
    [
        lambda mapped: mapped.map(lambda x: x + 1).batch(4),
        lambda mapped: mapped.filter(lambda x: x.mean() > 0.1, "image").batch(4),
        lambda mapped: mapped.padded_batch(4, pad_info={"image": ([3, 13, 13], 7)}),
        lambda mapped: mapped.batch(
            4, per_batch_map=lambda x, info: ([2 * y for y in x],), input_columns="image"
        ),
    ],
)
def test_an_op_that_reads_the_column_keeps_the_work_on_the_host(build, hand_off, caplog):
    dataset = build(source().map(USUAL, offload=True))
    with hand_off(dataset) as batches:
        pairs = list(zip(batches, rows_of(dataset), strict=True))
    assert pairs and all(np.array_equal(plain(ours[0]), theirs[0]) for ours, theirs in pairs)
    assert "offload=True runs on the host" in caplog.text


def test_the_same_rows_are_bad(hand_off):
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
    grey_fifth = source().map(
        lambda image, label: (image[..., 0] if label == 5 else image, label), ["image", "label"]
    )
    with hand_off(grey_fifth.map(NORMALIZE, offload=True).batch(3)) as batches:
        assert sorted(label for _, labels in batches for label in labels.tolist()) == [
            0,
            1,
            2,
            3,
            4,
            6,
            7,
            8,
            9,
        ]
        assert "3 means for 1 channels" in str(batches.stats().bad_rows)


def test_a_state_passes_between_offloading_and_not_on_real_pools(hand_off):
    ds.config.set_debug_mode(False)
    with hand_off(source().map(USUAL).batch(2)) as batches:
        epoch = iter(batches)
        next(epoch)
        state, rest = batches.state_dict(), list(epoch)
    with hand_off(source().map(USUAL, offload=True).batch(2), as_dict=True) as batches:
        batches.load_state_dict(state)
        for item, (image, _) in zip(batches, rest, strict=True):
            np.testing.assert_allclose(plain(item["image"]), plain(image), atol=1e-5)


@pytest.mark.parametrize("offload", [False, True])
def test_channels_last(offload):
    torch = pytest.importorskip("torch")
    from mdpipe.torch import tensors

    ds.config.set_debug_mode(True)
    ds.config.set_seed(0)
    dataset = source().map([*USUAL, transforms.TypeCast(torch.bfloat16)], offload=offload).batch(5)
    with tensors(dataset, channels_last=True) as last, tensors(dataset) as first:
        for (image, _), (expected, _) in zip(last, first, strict=True):
            assert image.is_contiguous(memory_format=torch.channels_last) and not image.is_contiguous()
            assert expected.is_contiguous() and image.dtype == torch.bfloat16 and torch.equal(image, expected)
