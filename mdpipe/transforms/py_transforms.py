"""Another name that MindSpore 1.x scripts use for `mdpipe.transforms`."""

from mdpipe.transforms import transforms as _transforms
from mdpipe.transforms.transforms import *  # noqa: F403

OneHotOp = _transforms.OneHot

__all__ = [*_transforms.__all__, "OneHotOp"]
