"""Expressions that must mean the same under MindSpore and mdpipe.

Run this file with MindSpore 2.10's Python to record its answers in mindspore_transforms.npz.
"""

from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

ANSWERS = Path(__file__).with_name("mindspore_transforms.npz")
SAMPLES = 1500

EXACT = """
v.Resize(9)(rgb)
v.Resize(31)(rgb.transpose(1, 0, 2).copy())
v.Resize((30, 11))(rgb)
v.Resize((6, 8), v.Inter.NEAREST)(rgb)
v.Resize((29, 23), v.Inter.NEAREST)(rgb)
v.Resize((29, 23), v.Inter.BICUBIC)(rgb)
v.Resize((5, 7), v.Inter.AREA)(rgb)
v.Resize((5, 7), v.Inter.PILCUBIC)(rgb)
v.Resize((5, 7))(grey)
v.Resize((5, 7))(grey[..., None])
v.Resize((5, 27))(real)
v.Resize((5, 7))(batch)
v.Resize((5, 7))(pil)
v.Resize(7, v.Inter.ANTIALIAS)(pil)
v.CenterCrop(7)(rgb)
v.CenterCrop((15, 22))(rgb)
v.CenterCrop((15, 4))(grey)
v.CenterCrop((6, 7))(pil)
v.Crop((1, 3), (4, 9))(rgb)
v.Pad(2)(grey)
v.Pad((1, 3), (7, 8, 9))(rgb)
v.Pad((1, 2, 3, 4), 5)(real)
v.Pad((1, 2, 3, 4), padding_mode=v.Border.EDGE)(rgb)
v.Pad((1, 2, 3, 14), padding_mode=v.Border.REFLECT)(rgb)
v.Pad((1, 2, 3, 14), padding_mode=v.Border.SYMMETRIC)(rgb)
v.Pad((1, 2), (7, 8, 9))(pil)
v.RandomCrop((18, 21), (1, 2, 3, 4), fill_value=9)(rgb)
v.HorizontalFlip()(rgb)
v.HorizontalFlip()(batch)
v.VerticalFlip()(grey)
v.RandomHorizontalFlip(1)(real)
v.RandomVerticalFlip(1)(pil)
v.RandomVerticalFlip(0)(rgb)
v.RandomResizedCrop(8, (1, 1), (17 / 12, 17 / 12))(rgb)
v.RandomRotation((90, 90), expand=True)(rgb)
v.RandomRotation((180, 180), center=(5, 4), fill_value=9)(rgb)
v.RandomRotation((30, 30))(rgb)
v.RandomRotation((30, 30), expand=True)(rgb)
v.RandomRotation((-70, -70), expand=True, center=(3, 4))(rgb)
v.RandomAffine((30, 30))(rgb)
v.RandomAffine(0, (0.2, 0.2, -0.3, -0.3), fill_value=9)(rgb)
v.RandomAffine(0, scale=(2, 2))(rgb)
v.RandomAffine((20, 20), (0.1, 0.1), (0.8, 0.8), (10, 10, -25, -25))(rgb)
v.RandomColorAdjust(brightness=(1.3, 1.3))(rgb)
v.RandomColorAdjust(contrast=(0.6, 0.6))(rgb)
v.RandomColorAdjust(contrast=(1.6, 1.6))(rgb)
v.RandomColorAdjust(saturation=(1.7, 1.7))(rgb)
v.RandomColorAdjust(hue=(0.2, 0.2))(rgb)
v.RandomColorAdjust(hue=(-0.1, -0.1))(rgb)
v.RandomColorAdjust(saturation=(0.7, 0.7))(real)
v.Grayscale()(pil)
v.Grayscale(3)(pil)
v.GaussianBlur(3)(rgb)
v.GaussianBlur((3, 7))(rgb)
v.GaussianBlur((5, 3), 1.5)(grey)
v.GaussianBlur((5, 7), (2, 0.5))(real)
v.GaussianBlur((5, 7), (2, 0))(rgb)
v.GaussianBlur((5, 7), (0, 2))(rgb)
v.AdjustBrightness(1.4)(grey)
v.AdjustBrightness(0.7)(real)
v.AdjustContrast(1.4)(rgb)
v.AdjustSaturation(0.3)(pil)
v.AdjustHue(-0.2)(rgb)
v.AdjustSharpness(0.3)(rgb)
v.AdjustSharpness(2)(grey[..., None])
v.RandomColor((1.5, 1.5))(rgb)
v.RandomColor((0.5, 0.5))(pil)
v.RandomColor((0.5, 0.5))(real)
v.RandomSharpness((1.5, 1.5))(grey)
v.RandomSharpness((1.5, 1.5))(pil)
v.RandomSharpness((0.2, 0.2))(real)
v.AutoContrast()(dull)
v.AutoContrast()(dull[..., 0].copy())
v.AutoContrast()(rgb * 0 + 7)
v.AutoContrast(12)(dull)
v.AutoContrast(25)(dull)
v.AutoContrast(12.5)(Image.fromarray(dull))
v.AutoContrast(0, [20, 21, 22, 105])(dull)
v.AutoContrast(5, 20)(dull)
v.AutoContrast(10, 20)(Image.fromarray(dull))
v.Equalize()(dull)
v.Equalize()(grey[..., None])
v.Equalize()(Image.fromarray(ramp))
v.Invert()(rgb)
v.Invert()(real)
v.Invert()(pil)
v.Posterize(3)(rgb)
v.Posterize(0)(grey)
v.RandomPosterize(5)(rgb)
v.Solarize(100)(rgb)
v.Solarize((50, 99.5))(grey)
v.Solarize((50, 200))(real * 255)
v.RandomSolarize((100, 100))(rgb)
v.Rotate(-30)(rgb)
v.Rotate(400, expand=True, fill_value=9)(grey)
v.Rotate(90, center=(5, 4))(rgb)
v.Affine(20, (0.1, 0), 0.8, (10, -25))(rgb)
v.Affine(0, (-0.2, 0.3), 1, 15, fill_value=9)(rgb)
v.NormalizePad([1, 2, 3], [4, 5, 6], is_hwc=False)(planes)
v.RandomSelectSubpolicy([[(v.Invert(), 1), (v.Rotate(9), 0), (v.Posterize(2), 1)]])(rgb)
v.Rescale(1 / 255, -0.5)(rgb)
v.Rescale(2, 1)(grey)
v.Normalize([120, 110, 100], [60, 50, 70])(rgb)
v.Normalize([120, 110, 100], [60, 50, 70])(batch)
v.Normalize([0.5], [0.2])(real)
v.Normalize([100], [50])(grey)
v.Normalize([1, 2, 3], [4, 5, 6], is_hwc=False)(v.HWC2CHW()(rgb))
v.HWC2CHW()(rgb)
v.HWC2CHW()(grey)
v.ToTensor()(rgb)
v.ToTensor()(grey)
v.ToTensor()(pil)
v.ToTensor(np.float16)(rgb)
v.ToTensor(np.float64)(rgb)
v.ToPIL()(grey[..., None])
v.ToType(np.int16)(rgb)
v.Decode()(jpeg)
v.Decode()(png)
v.Decode(to_pil=True)(jpeg)
t.TypeCast(np.uint8)(np.array([-1.5, 300.7, 2.9]))
t.TypeCast(np.bool_)(np.array([0, 2]))
t.TypeCast(np.int32)(np.array(7, np.uint32))
t.OneHot(4)(np.array(2, np.uint32))
t.OneHot(4)(np.array([2], np.int32))
t.OneHot(4, 0.1)(np.array(2))
t.OneHot(4)(np.array([[2], [0]]))
t.PadEnd([4, 3], -1)(np.arange(6).reshape(2, 3))
t.PadEnd([1, 5])(np.arange(6.0).reshape(2, 3))
t.PadEnd([3], "pad")(np.array(["a"]))
t.Compose([v.CenterCrop(8), v.Rescale(0.5, 0), v.HWC2CHW()])(rgb)
v.ToTensor()(v.Grayscale()(v.Resize(8)(v.Decode(True)(png))))
""".strip().splitlines()

# MindSpore gives these the right shape, but leaves out the zeros between pixels.
PADDED = """
v.NormalizePad([120, 110, 100], [60, 50, 70])(rgb)
v.NormalizePad([120, 110, 100], [60, 50, 70], "float16")(rgb)
v.NormalizePad([0.5], [0.2])(real)
v.NormalizePad([100], [50])(grey)
""".strip().splitlines()

# (transform, input): the mean and spread of each pixel, over many calls, are compared.
RANDOM = [
    ("v.RandomCrop(8, 2)", "rgb"),
    ("v.RandomCrop((14, 8), pad_if_needed=True)", "rgb"),
    ("v.RandomHorizontalFlip(0.3)", "rgb"),
    ("v.RandomVerticalFlip()", "rgb"),
    ("v.RandomResizedCrop(6)", "ramp"),
    ("v.RandomCropDecodeResize(6, (0.3, 0.6))", "jpeg"),
    ("v.RandomRotation(40, v.Inter.BILINEAR)", "rgb"),
    ("v.RandomAffine(20, (-0.1, 0.2), (0.8, 1.2), 10)", "rgb"),
    ("v.RandomColorAdjust(0.4, 0.4, 0.4, 0.1)", "rgb"),
    ("v.RandomColor()", "rgb"),
    ("v.RandomSharpness()", "rgb"),
    ("v.RandomPosterize((1, 4))", "rgb"),
    ("v.RandomSolarize((60, 200))", "rgb"),
    ("v.RandomSelectSubpolicy([[(v.Invert(), 0.8), (v.Posterize(1), 0.4)], [(v.Rotate(90), 0.3)]])", "rgb"),
    ("v.CutOut(6, 2)", "rgb"),
    ("v.RandomErasing(0.8)", "planes"),
]

# Each has few enough outcomes to record them all, with how often each came.
POLICIES = [
    *(f"v.AutoAugment(v.AutoAugmentPolicy.{name})" for name in ("IMAGENET", "CIFAR10", "SVHN")),
    "v.TrivialAugmentWide(4)",
]

REFUSED = """
v.Resize(0)
v.Resize(2.0)
v.Resize((1, 2, 3))
v.Resize(4, 2)
v.CenterCrop((4, -1))
v.Crop(1, 4)
v.Crop((-1, 0), 4)
v.Pad(-1)
v.Pad((1, 2, 3))
v.Pad(1, 256)
v.Pad(1, padding_mode="edge")
v.RandomCrop(4, pad_if_needed=1)
v.RandomHorizontalFlip(1.5)
v.RandomVerticalFlip("1")
v.RandomResizedCrop(4, (0.9, 0.1))
v.RandomResizedCrop(4, ratio=(0, 1))
v.RandomResizedCrop(4, scale=0.5)
v.RandomCropDecodeResize(4, max_attempts=0)
v.RandomRotation(-1)
v.RandomRotation((1, 2, 3))
v.RandomAffine(0, (0, 2))
v.RandomAffine(0, (0, 0, 0))
v.RandomAffine(0, shear=-5)
v.RandomAffine(0, scale=(0, 0))
v.RandomColorAdjust(-0.1)
v.RandomColorAdjust(hue=0.6)
v.RandomColorAdjust(contrast=(2, 1))
v.Grayscale(2)
v.GaussianBlur(4)
v.GaussianBlur(3, -1)
v.RandomErasing(value="noise")
v.RandomErasing(value=(1, 2))
v.RandomErasing(value=0.5)
v.CutOut(0)
v.RandAugment(magnitude=31)
v.AutoAugment("imagenet")
v.AutoAugment(fill_value=256)
v.TrivialAugmentWide(1)
v.RandomSelectSubpolicy([])
v.RandomSelectSubpolicy([[]])
v.RandomSelectSubpolicy([v.Invert()])
v.RandomSelectSubpolicy([[(v.Invert(), 2)]])
v.RandomSelectSubpolicy([[(1, 0.5)]])
v.AutoContrast(50)
v.AutoContrast(0, 256)
v.AutoContrast(0, [0.5])
v.AdjustBrightness(-1)
v.AdjustHue(0.6)
v.RandomColor(1)
v.RandomColor((2, 1))
v.RandomSharpness((1, 2, 3))
v.Posterize(9)
v.RandomPosterize(0)
v.RandomPosterize((1, 2, 3))
v.Solarize((9, 8))
v.RandomSolarize(5)
v.RandomSolarize((1.5, 9))
v.Rotate((1, 2))
v.Affine(181, (0, 0), 1, 0)
v.Affine(0, (0, 0), 0, 0)
v.NormalizePad([1], [1], "int8")
v.MixUpBatch(0)
v.CutMixBatch(0)
v.Rescale("1", 0)
v.Normalize(0.5, 0.5)
v.Normalize([1, 2], [1])
v.Normalize([1], [0])
v.Normalize([300], [1])
v.Decode(1)
t.TypeCast(None)
t.OneHot(0)
t.OneHot(3, 2)
t.PadEnd(3)
t.PadEnd([0])
t.Compose([])
t.Compose(len)
t.RandomApply([len], 2)
""".strip().splitlines()


def names(vision, transforms, stored):
    """What the expressions may use. The inputs are stored with the answers."""
    rgb = stored["rgb"]
    return {
        **{name: stored[name] for name in ("rgb", "ramp", "jpeg", "png")},
        "v": vision,
        "t": transforms,
        "np": np,
        "Image": Image,
        "dull": rgb // 3 + 20,
        "grey": rgb[..., 0].copy(),
        "real": rgb.astype(np.float32) / 255,
        "planes": rgb.transpose(2, 0, 1).copy(),
        "batch": np.stack([rgb, rgb[::-1]]),
        "pil": Image.fromarray(rgb),
    }


def moments(transform, image):
    outputs = np.array([transform(image.copy()) for _ in range(SAMPLES)], np.float64)
    return np.array([outputs.mean(axis=0), outputs.std(axis=0)], np.float16)


def outcomes(transform, image, samples):
    """The distinct results, and the share of calls that gave each."""
    counts = Counter(transform(image.copy()).tobytes() for _ in range(samples))
    images = [np.frombuffer(each, np.uint8).reshape(image.shape) for each in counts]
    return np.array(images), np.array(list(counts.values())) / samples


def record():
    import io

    from mindspore.dataset import transforms, vision

    down, across = np.mgrid[:48, :64]
    answers = {
        "version": np.array(1),
        "rgb": np.random.default_rng(0).integers(0, 256, (12, 17, 3), np.uint8),
        "ramp": np.dstack([down * 5, across * 4, (down + across) * 2]).astype(np.uint8),
    }
    for kind, source in (("jpeg", "ramp"), ("png", "rgb")):
        file = io.BytesIO()
        Image.fromarray(answers[source]).save(file, kind)
        answers[kind] = np.frombuffer(file.getvalue(), np.uint8)
    scope = names(vision, transforms, answers)
    for case in EXACT + PADDED:
        answers[case] = np.asarray(eval(case, scope))
    for case, image in RANDOM:
        answers[case] = moments(eval(case, scope), scope[image])
    augment = vision.RandAugment(1, 20)
    answers["RandAugment"] = np.unique([augment(scope["rgb"]) for _ in range(SAMPLES)], axis=0)
    for case in POLICIES:
        answers[case], answers[f"{case} shares"] = outcomes(eval(case, scope), scope["dull"], 20_000)
    for case in REFUSED:
        try:
            eval(case, scope)
        except (TypeError, ValueError) as error:
            answers[case] = np.array(type(error).__name__)
    np.savez_compressed(ANSWERS, **answers)


if __name__ == "__main__":
    record()
