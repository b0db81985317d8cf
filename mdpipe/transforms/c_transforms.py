"""The name that MindSpore 1.x scripts use for `mdpipe.transforms`."""

from mdpipe.transforms.transforms import *  # noqa: F403
from mdpipe.transforms.transforms import __all__ as __all__
