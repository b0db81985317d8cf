"""Transforms for audio. They need the extra of that name: `pip install 'mdpipe[audio]'`."""

from __future__ import annotations

from mdpipe._kernels import Transform
from mdpipe._kernels.audio import AudioDecode
from mdpipe._kernels.media import check_start
from mdpipe._util.checks import check_bool, check_int, check_number

__all__ = ["Decode"]


class Decode(Transform):
    """Turn an audio file's bytes, or its path, into float32 of shape (channels, samples).

    Full scale is 1. `sample_rate` resamples. `mono` averages the channels, and gives (samples,).
    With `duration`, a clip of that many seconds is read by seeking. It begins at `start`: "random" (drawn
    by the row's key), "center", or a time in seconds. A file that ends before the clip does is an error,
    unless `pad_if_needed` adds silence. `return_rate` gives the sample rate as a second column.
    """

    _home = "audio"

    def __init__(
        self,
        sample_rate: int | None = None,
        *,
        mono: bool = False,
        duration: float | None = None,
        start: str | float = "random",
        pad_if_needed: bool = False,
        return_rate: bool = False,
    ) -> None:
        if duration is not None and check_number("duration", duration, 0, 2**31) == 0:
            raise ValueError("duration must be above 0")
        self._step = AudioDecode(
            None if duration is None else float(duration),
            check_start(start),
            check_bool("pad_if_needed", pad_if_needed),
            None if sample_rate is None else check_int("sample_rate", sample_rate, 1, 2**24),
            check_bool("mono", mono),
            check_bool("return_rate", return_rate),
        )
