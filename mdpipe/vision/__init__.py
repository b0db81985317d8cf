"""Transforms for images. An image is an array of shape (H, W) or (H, W, C), or a PIL image."""

from mdpipe.vision import c_transforms as c_transforms
from mdpipe.vision import py_transforms as py_transforms
from mdpipe.vision import transforms as transforms
from mdpipe.vision import utils as utils
from mdpipe.vision.transforms import *  # noqa: F403
from mdpipe.vision.transforms import __all__ as __all__
