"""The options of the image transforms."""

import enum

__all__ = ["AutoAugmentPolicy", "Border", "ImageBatchFormat", "Inter"]


class Inter(enum.IntEnum):
    """How to interpolate. ANTIALIAS (Lanczos) and PILCUBIC are Pillow's filters, and need it."""

    NEAREST = 0
    ANTIALIAS = 1
    BILINEAR = 2
    LINEAR = 2
    BICUBIC = 3
    CUBIC = 3
    AREA = 4
    PILCUBIC = 5


class Border(str, enum.Enum):
    """How to pad: with a colour, with the edge, or with a mirror image without or with the edge."""

    CONSTANT = "constant"
    EDGE = "edge"
    REFLECT = "reflect"
    SYMMETRIC = "symmetric"


class ImageBatchFormat(enum.IntEnum):
    """The order of the axes in a batch of images."""

    NHWC = 0
    NCHW = 1


class AutoAugmentPolicy(str, enum.Enum):
    """The data set on which a policy of `AutoAugment` was learnt."""

    IMAGENET = "imagenet"
    CIFAR10 = "cifar10"
    SVHN = "svhn"
