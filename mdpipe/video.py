"""Transforms for video. They need the extra of that name: `pip install 'mdpipe[video]'`."""

from __future__ import annotations

from mdpipe._kernels import Transform
from mdpipe._kernels.media import check_start
from mdpipe._kernels.video import VideoDecode
from mdpipe._util.checks import check_bool, check_int

__all__ = ["Decode"]


class Decode(Transform):
    """Turn a video file's bytes, or its path, into RGB uint8 of shape (frames, H, W, 3).

    Every `stride`th frame is kept. With `num_frames`, a clip of that many is read by seeking. It begins at
    `start`: "random" (drawn by the row's key), "center", or a time in seconds. A file that ends before the
    clip does is an error, unless `pad_if_needed` repeats the clip's last frame. The transforms of
    `mdpipe.vision` take the result, and give all its frames the same draws.
    """

    _home = "video"

    def __init__(
        self,
        num_frames: int | None = None,
        stride: int = 1,
        *,
        start: str | float = "random",
        pad_if_needed: bool = False,
    ) -> None:
        self._step = VideoDecode(
            None if num_frames is None else check_int("num_frames", num_frames, 1),
            check_start(start),
            check_bool("pad_if_needed", pad_if_needed),
            check_int("stride", stride, 1),
        )
