"""Clips of video files, through PyAV. A frame is known by its number in the order of display."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice, pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mdpipe._kernels.media import MediaDecode
from mdpipe._kernels.step import U8, Array

# A playlist, or a file that refers to others, must not make FFmpeg open them.
_OPTIONS = {"protocol_whitelist": "none"}
_STILL_PICTURE = 0x400  # AV_DISPOSITION_ATTACHED_PIC, such as an album's cover


class _Timeline(NamedTuple):
    times: Sequence[int]  # of each frame, in ticks
    tick_s: Fraction
    stamped: bool  # the frames carry these times; otherwise they only follow from the frame rate


def _listed(stream: Any) -> _Timeline | None:
    """From an MP4's own index, if its frames are evenly spaced. No frame is read."""
    index = stream.index_entries
    if len(index) != stream.frames or len(index) < 2 or stream.start_time is None:
        return None
    if "mp4" not in stream.container.format.name or not index[0].is_keyframe:
        return None
    step = index[1].timestamp - index[0].timestamp
    if step <= 0 or any(b.timestamp - a.timestamp != step or a.is_discard for a, b in pairwise(index)):
        return None
    count = len(index) - index[len(index) - 1].is_discard
    return _Timeline(range(stream.start_time, stream.start_time + count * step, step), stream.time_base, True)


def _scanned(stream: Any) -> _Timeline:
    """From the packets, which are read and not decoded."""
    listed = len(stream.index_entries)
    packets = [
        (packet.pts, packet.is_keyframe, packet.is_discard)
        for packet in stream.container.demux(stream)
        if packet.size
    ]
    if not packets:
        raise ValueError("the video is truncated, or has no frames")
    if len(packets) < listed:
        raise ValueError(f"the video is truncated: it has {len(packets)} of its {listed} or more frames")
    # A recording that was cut from a stream can begin with frames that need an earlier one.
    key = next((number for number, packet in enumerate(packets) if packet[1]), 0)
    times = [pts for pts, _, discarded in packets[key:] if not discarded]
    # AVI stores no times of display, so those of frames that are decoded out of order are guesses.
    guessed = stream.container.format.name == "avi" and stream.codec_context.has_b_frames
    if guessed or None in times or len(set(times)) < len(times):
        return _Timeline(range(len(times)), 1 / (stream.guessed_rate or Fraction(25)), False)
    return _Timeline(sorted(pts for pts in times if pts >= packets[key][0]), stream.time_base, True)


def _decoded(stream: Any, wanted: Container[int]) -> Iterator[Any]:
    """Frames from where the file stands. Of H.264, none that is neither wanted nor needed by another."""
    codec = stream.codec_context
    skips = codec.name == "h264"  # in HEVC, another temporal layer may need a frame that is marked as free
    for packet in stream.container.demux(stream):
        if skips:
            codec.skip_frame = "DEFAULT" if packet.pts is None or packet.pts in wanted else "NONREF"
        yield from packet.decode()


def _sought(stream: Any, times: Sequence[int], numbers: range) -> Iterator[Any]:
    """These frames, for as long as they come at the expected times."""
    wanted = [times[number] for number in numbers]
    # Some formats seek by the time of decoding, or roughly, and land past the keyframe.
    for back in (0, 16, 300):
        stream.container.seek(times[max(0, numbers[0] - back)], stream=stream)
        done, keyed = 0, False
        for frame in _decoded(stream, set(wanted)):
            keyed = keyed or frame.key_frame
            if frame.pts is not None and frame.pts < wanted[done]:
                continue
            if not keyed or frame.pts != wanted[done]:
                break
            yield frame
            if (done := done + 1) == len(wanted):
                return
        if done or back >= numbers[0]:
            return


@dataclass
class VideoDecode(MediaDecode):
    length: int | None  # in frames
    stride: int
    extra = "video"

    def prepare(self) -> None:
        self.library("av")

    @contextmanager
    def _stream(self, file: BinaryIO) -> Iterator[Any]:
        file.seek(0)
        with self.library("av").open(file, "r", options=_OPTIONS, metadata_errors="replace") as container:
            streams = [each for each in container.streams.video if not each.disposition & _STILL_PICTURE]
            if not streams or streams[0].codec_context is None:
                raise ValueError("the file has no video stream that FFmpeg can decode")
            streams[0].thread_count = 1  # the pool has the cores
            yield streams[0]

    def read(self, file: BinaryIO, u: float) -> list[Any]:
        try:
            return [self._clip(file, u)]
        except self.library("av").FFmpegError as error:
            cause = error.strerror
            raise ValueError(f"the video is damaged, or of a kind that FFmpeg cannot read: {cause}") from None

    def _clip(self, file: BinaryIO, u: float) -> Array:
        with self._stream(file) as stream:
            timeline = _listed(stream) or _scanned(stream)
            numbers = self._numbers(timeline, u)
            size = stream.width, stream.height
            self.check_size((self.length or len(numbers)) * size[0] * size[1] * 3)
            clip = None
            if timeline.stamped and stream.container.format.name != "gif":
                clip = self._convert(_sought(stream, timeline.times, numbers), len(numbers), size)
        if clip is None:  # it cannot be entered in the middle, so count frames from the start
            with self._stream(file) as stream:
                frames = islice(stream.container.decode(stream), numbers[0], None, self.stride)
                clip = self._convert(frames, len(numbers), size)
        if clip is None:
            raise ValueError(f"the video is truncated or damaged: frame {numbers[-1]} could not be decoded")
        return clip

    def _numbers(self, timeline: _Timeline, u: float) -> range:
        """The clip's frames that the file has."""
        times, total = timeline.times, len(timeline.times)
        span = total if self.length is None else (self.length - 1) * self.stride + 1
        if isinstance(self.start, str):
            first = self.place(total - span, u)
        else:
            first = bisect_left(times, times[0] + round(self.start / timeline.tick_s)) if total else 0
        if first >= total:
            raise ValueError(f"the video has {total} frames, and none at the clip's start")
        if self.length is not None and first + span > total and not self.pad:
            raise ValueError(
                f"the video has {total} frames, and the clip needs {first + span}; "
                "pad_if_needed=True repeats the clip's last frame"
            )
        return range(first, min(total, first + span), self.stride)

    def _convert(self, frames: Iterator[Any], count: int, size: tuple[int, int]) -> Array | None:
        """`count` frames as upright RGB, or None if they end too soon."""
        reformatter = self.library("av").video.reformatter.VideoReformatter()
        for done, frame in enumerate(frames):
            if frame.is_corrupt:
                raise ValueError("the video is damaged: a frame of the clip has errors")
            if not done:
                turns = round(frame.rotation / 90)  # phones store an upright video on its side
                out = np.empty((self.length or count, *(size if turns % 2 else size[::-1]), 3), U8)
            out[done] = np.rot90(reformatter.reformat(frame, *size, "rgb24", threads=1).to_ndarray(), turns)
            if done == count - 1:
                out[count:] = out[done]
                return out
        return None
