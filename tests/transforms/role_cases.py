"""Transforms of an image with its boxes, keypoints and masks, each beside its equal in torchvision.

Run this file with torchvision's Python to record its answers in torchvision_roles.npz. The draws of a random
transform are given, and so are the parameters that they stand for.
"""

from pathlib import Path

import numpy as np

ANSWERS = Path(__file__).with_name("torchvision_roles.npz")
HEIGHT, WIDTH = 60, 83

BOXES = np.float32([[4, 6, 30, 25], [40, 10, 79, 32], [22, 36, 61, 57], [70, 48, 81, 58]])
POINTS = np.float32([[[x1, y1], [x2 - 1, y2 - 1], [(x1 + x2) // 2, y1 + 3]] for x1, y1, x2, y2 in BOXES])
MASKS = np.zeros((len(BOXES), HEIGHT, WIDTH), np.uint8)
for plane, (x1, y1, x2, y2) in zip(MASKS, BOXES.astype(int)):
    plane[y1:y2, x1:x2] = 1
MASK = (MASKS * np.uint8([7, 20, 130, 254])[:, None, None]).max(axis=0)

# (ours, its draws, torchvision's function of x)
CASES = [
    ("v.HorizontalFlip()", [], "F.horizontal_flip(x)"),
    ("v.VerticalFlip()", [], "F.vertical_flip(x)"),
    ("v.RandomHorizontalFlip()", [0.2], "F.horizontal_flip(x)"),
    ("v.RandomVerticalFlip()", [0.7], "x"),
    ("v.Resize(32)", [], "F.resize(x, [32])"),
    ("v.Resize((250, 97))", [], "F.resize(x, [250, 97])"),
    ("v.Crop((12, 33), (30, 35))", [], "F.crop(x, 12, 33, 30, 35)"),
    ("v.CenterCrop((31, 40))", [], "F.center_crop(x, [31, 40])"),
    ("v.CenterCrop((71, 40))", [], "F.center_crop(x, [71, 40])"),
    ("v.Pad((1, 2, 3, 4))", [], "F.pad(x, [1, 2, 3, 4])"),
    ("v.RandomCrop(40, 5)", [0.1, 0.9], "F.crop(F.pad(x, [5]), 3, 48, 40, 40)"),
    ("v.RandomCrop(70, pad_if_needed=True)", [0.3, 0.5], "F.crop(F.pad(x, [0, 10]), 3, 7, 70, 70)"),
    (
        "v.RandomResizedCrop(128, (0.2, 0.2), (1, 1))",
        [0.5] * 23,
        "F.resized_crop(x, 14, 26, 32, 32, [128] * 2)",
    ),
    ("v.Rotate(25)", [], "F.rotate(x, 25)"),
    ("v.Rotate(90, expand=True)", [], "F.rotate(x, 90, expand=True)"),
    ("v.Rotate(-37, expand=True)", [], "F.rotate(x, -37, expand=True)"),
    ("v.RandomRotation(40, center=(19.5, 29.5))", [0.25], "F.rotate(x, -20, center=[20, 30])"),
    ("v.Affine(15, (0.1, -0.2), 1.3, (10, -5))", [], "F.affine(x, 15, [8.3, -12], 1.3, [10, -5])"),
    (
        "v.RandomAffine(40, (-0.2, 0.2), (0.5, 1), 20)",
        [0.75, 0.25, 0.5, 0.4, 0.1, 0.5],
        "F.affine(x, 20, [-8.3, 0], 0.7, [-16, 0])",
    ),
    ("v.RandAugment(1, 30)", [2.5 / 14, 0.2], "F.affine(x, 0, [37, 0], 1, [0, 0])"),
    ("v.RandAugment(1, 30)", [1.5 / 14, 0.7], "F.affine(x, 0, [0, 0], 1, [0, -16.7])"),
    ("v.TrivialAugmentWide(4)", [4.5 / 14, 0.3, 0.2], "F.rotate(x, -45)"),
    ("v.AutoAugment()", [0, 0, 0, 0, 0.9], "F.rotate(x, 30)"),
]


def record():
    import torch
    import torchvision
    from torchvision import tv_tensors
    from torchvision.transforms.v2 import functional

    size = HEIGHT, WIDTH
    xywh = np.hstack([BOXES[:, :2], BOXES[:, 2:] - BOXES[:, :2]])
    given = {
        "xyxy": tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=size),
        "xywh": tv_tensors.BoundingBoxes(xywh, format="XYWH", canvas_size=size),
        "keypoints": tv_tensors.KeyPoints(POINTS, canvas_size=size),
        "mask": tv_tensors.Mask(torch.from_numpy(MASK)),
        "masks": tv_tensors.Mask(torch.from_numpy(MASKS)),
    }
    answers = {"version": np.array(1), "torchvision": np.array(torchvision.__version__)}
    for _, _, case in CASES:
        for role, x in given.items():
            answers[f"{role} {case}"] = eval(case, {"F": functional, "x": x}).numpy()
    np.savez_compressed(ANSWERS, **answers)


if __name__ == "__main__":
    record()
