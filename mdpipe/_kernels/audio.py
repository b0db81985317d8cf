"""Audio files as samples, through libsndfile."""

from __future__ import annotations

import io
import logging
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from mdpipe._kernels.media import MediaDecode
from mdpipe._kernels.step import F32, Array

_RUN_UP_S = 0.5  # MP3 and Opus decoders need one after a seek, and a resampler on both sides
_LONGEST_OGG_PAGE = 255 * 4096  # samples
_SHORTEST_MP3_SEEK = 2**19  # samples. A seek can make mpg123 complain on stderr, and these cost milliseconds


def _states_length(file: BinaryIO) -> bool:
    """Whether an MP3's first frame holds its length. ID3 tags come before it, sized in 7 bits a byte."""
    at = file.tell()
    file.seek(0)
    while (tag := file.read(10))[:3] == b"ID3":
        file.seek(sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1])), io.SEEK_CUR)
    first = file.read(1024)
    file.seek(at)
    return b"Xing" in first or b"Info" in first


class _Sound:
    """An open file, with a true length and exact reads: libsndfile gives neither for every format."""

    def __init__(self, sound: Any, file: BinaryIO) -> None:
        self.rate: int = sound.samplerate
        self.channels: int = sound.channels
        self.length: int = sound.frames
        self._sound = sound
        self._whole: Array | None = None
        self.is_estimate = sound.format == "MP3" and not _states_length(file)
        self._file = file

    def measure(self) -> None:
        """Replace an estimated length, by decoding everything."""
        self._whole = self._sound.read(self.length, "float32", always_2d=True)
        at, size = self._file.tell(), self._file.seek(0, io.SEEK_END)
        if len(self._whole) == self.length and size - at > 4096:
            raise ValueError(
                "the MP3 has a variable bit rate and does not state its length, so libsndfile would read "
                "only a part; `ffmpeg -i FILE -c copy NEW.mp3` adds the length"
            )
        self.length = len(self._whole)

    def read(self, start: int, stop: int) -> Array:
        """(samples, channels). Call it once."""
        if self._whole is not None:
            return self._whole[start:stop]
        sound, entry = self._sound, start
        if not sound.seekable() or (sound.format == "MP3" and start < _SHORTEST_MP3_SEEK):
            entry = 0
        elif sound.subtype == "VORBIS":  # a seek into the last page lands elsewhere
            entry = min(start, self.length - _LONGEST_OGG_PAGE)
        elif sound.subtype.startswith(("MPEG", "OPUS")):
            entry = start - int(_RUN_UP_S * self.rate)
        if entry := max(0, entry):
            sound.seek(entry)
        samples: Array = sound.read(stop - entry, "float32", always_2d=True)
        if len(samples) < stop - entry:
            raise ValueError(
                f"the audio is truncated: it has fewer than the {self.length} samples that it states"
            )
        return samples[start - entry :]


@dataclass
class AudioDecode(MediaDecode):
    """`length` is in seconds."""

    rate: int | None
    mono: bool
    gives_rate: bool
    _rates: set[int] = field(default_factory=set, repr=False, compare=False)
    extra = "audio"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rates": set()}

    def prepare(self) -> None:
        self.library("soundfile")
        if self.rate:
            self.library("soxr")

    def read(self, file: BinaryIO, u: float) -> list[Any]:
        soundfile = self.library("soundfile")
        try:
            with soundfile.SoundFile(file) as opened:
                sound = _Sound(opened, file)
                if sound.is_estimate:
                    self.check_size(sound.length * sound.channels * F32.itemsize)
                    sound.measure()
                rate = self.rate or sound.rate
                samples = self._clip(sound, rate, u)
        except soundfile.LibsndfileError as error:
            raise ValueError(
                "the audio is damaged, or of a kind that libsndfile cannot read, such as AAC: "
                f"{error.error_string}"
            ) from None
        if self.gives_rate:
            return [samples, np.array(rate, np.int32)]
        if len(self._rates) == 1 and rate not in self._rates:
            logging.getLogger("mdpipe").warning(
                "audio.Decode has read files at both %d and %d Hz, and its arrays do not say which: "
                "pass sample_rate, or return_rate=True",
                *(*self._rates, rate),
            )
        self._rates.add(rate)
        return [samples]

    def _clip(self, sound: _Sound, rate: int, u: float) -> Array:
        total = sound.length * rate // sound.rate
        wanted = None if self.length is None else max(1, round(self.length * rate))
        if isinstance(self.start, str):
            first = self.place(total - (wanted or total), u)
        else:
            first = round(self.start * rate)
        there = max(0, total - first)
        count = there if wanted is None else wanted
        if (count > there and not self.pad) or (wanted is None and first > total):
            raise ValueError(
                f"the audio lasts {total / rate:g} s, and the clip ends at {(first + count) / rate:g} s"
                + ("" if wanted is None else "; pad_if_needed=True adds silence")
            )
        self.check_size(count * max(1, sound.rate // rate) * sound.channels * F32.itemsize)
        out = np.zeros((1 if self.mono else sound.channels, count), F32)
        if there := min(there, count):
            out[:, :there] = self._samples(sound, rate, first, there).T
        return out[0] if self.mono else out

    def _samples(self, sound: _Sound, rate: int, first: int, count: int) -> Array:
        """(count, channels). `first` and `count` are at `rate`."""
        own = sound.rate
        margin = int(_RUN_UP_S * rate) if rate != own else 0
        # Start where a sample of each rate coincides, so that a clip is a part of the whole file's result.
        period = rate // int(np.gcd(rate, own))
        begin = max(0, first - margin) // period * period
        start = begin * own // rate
        stop = min(sound.length, -(-(first + count + margin) * own // rate))
        samples = sound.read(start, stop)
        if self.mono and sound.channels > 1:
            samples = sum(samples.T[1:], samples[:, 0])[:, None] / np.float32(sound.channels)
        if rate != own:
            samples = self.library("soxr").resample(samples, own, rate)
        return samples[first - begin :][:count]
