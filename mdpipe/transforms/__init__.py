"""Transforms for any column. Those for images are in `mdpipe.vision`."""

from mdpipe.transforms import c_transforms as c_transforms
from mdpipe.transforms import py_transforms as py_transforms
from mdpipe.transforms import transforms as transforms
from mdpipe.transforms.transforms import *  # noqa: F403
from mdpipe.transforms.transforms import __all__ as __all__
