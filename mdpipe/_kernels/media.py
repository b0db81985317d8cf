"""What audio and video have in common: a file for each row, from which a clip is read."""

from __future__ import annotations

import importlib
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar

import numpy as np

from mdpipe._kernels.step import U8, Array, Shapes, Step, Uniforms
from mdpipe._shm.columns import Allocate, Values
from mdpipe._util.checks import check_choice, check_number

MAX_CLIP_BYTES = 2**31
Start = str | float  # "random", "center", or seconds


def check_start(value: Any) -> Start:
    if isinstance(value, str):
        return check_choice("start", value, ("random", "center"))
    return check_number("start", value, 0, 2**31)


@dataclass
class MediaDecode(Step):
    length: int | float | None  # of a clip; None reads to the end
    start: Start
    pad: bool
    extra: ClassVar[str]  # of this package, which installs the libraries
    shapes = Shapes.ANY
    takes_masked = False

    def __post_init__(self) -> None:
        self.draws = int(self.length is not None and self.start == "random")

    def read(self, file: BinaryIO, u: float) -> list[Any]:
        """A value for each output column."""
        raise NotImplementedError

    def library(self, name: str) -> Any:
        try:
            return importlib.import_module(name)
        except ImportError as error:
            raise ImportError(
                f"{self.extra}.Decode needs {name}: pip install 'mdpipe[{self.extra}]'"
            ) from error

    def place(self, spare: int, u: float) -> int:
        """Where a clip starts, for a `start` that is a word, if the file has this much more than the clip."""
        if self.length is None or spare <= 0:
            return 0
        return int(u * (spare + 1)) if self.start == "random" else spare // 2

    def check_size(self, nbytes: int) -> None:
        if nbytes > MAX_CLIP_BYTES:
            raise ValueError(
                f"the {self.extra} would decode to {nbytes / 2**30:.1f} GiB, and the limit is "
                f"{MAX_CLIP_BYTES >> 30}; ask for a shorter clip"
            )

    def row_bytes(self, x: Array) -> int:
        return 2**40  # one file at a time

    def run(self, columns: list[Array], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        return self.run_row([column[0, ...] for column in columns], u, allocate)

    def run_row(self, values: list[Any], u: Uniforms, allocate: Allocate) -> Sequence[Values]:
        self.check_columns(len(values))
        with self._open(values[0]) as file:
            if not file.read(1):
                raise ValueError(f"the {self.extra} file is empty")
            file.seek(0)
            return [[value] for value in self.read(file, float(u[0, 0]) if self.draws else 0)]

    def _open(self, value: Any) -> BinaryIO:
        """Paths are opened here, since FFmpeg would take some for addresses or devices."""
        if isinstance(value, np.ndarray) and not value.ndim:
            value = value.tobytes() if value.dtype.kind == "S" else value.item()
        if isinstance(value, Mapping) and (
            "bytes" in value or "path" in value
        ):  # as Hugging Face stores them
            value = value.get("path") if value.get("bytes") is None else value["bytes"]
        if isinstance(value, str | os.PathLike):
            return open(value, "rb")
        if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == U8:
            value = value.tobytes()
        if not isinstance(value, bytes | bytearray | memoryview):
            found = type(value).__name__
            if isinstance(value, np.ndarray):
                found = f"{value.dtype} of shape {value.shape}; is it decoded already?"
            raise TypeError(f"{self.extra}.Decode needs a file's bytes or its path, not {found}")
        return io.BytesIO(value)
