"""Every image transform, under the module name that MindSpore scripts import."""

from mdpipe.vision._formats import HWC2CHW, Normalize, Rescale, ToTensor, ToType
from mdpipe.vision._geometry import (
    CenterCrop,
    Crop,
    HorizontalFlip,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
    VerticalFlip,
)
from mdpipe.vision.utils import Border, ImageBatchFormat, Inter

__all__ = [
    "HWC2CHW",
    "Border",
    "CenterCrop",
    "Crop",
    "HorizontalFlip",
    "ImageBatchFormat",
    "Inter",
    "Normalize",
    "Pad",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Rescale",
    "Resize",
    "ToTensor",
    "ToType",
    "VerticalFlip",
]
