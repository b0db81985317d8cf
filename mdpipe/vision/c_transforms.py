"""The name that MindSpore 1.x scripts use for `mdpipe.vision`."""

from mdpipe.vision.transforms import *  # noqa: F403
from mdpipe.vision.transforms import __all__ as __all__
