"""The values of a WebDataset's fields, which go by their last extension. Nothing is ever unpickled."""

from __future__ import annotations

import gzip
import io
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from mdpipe._readers import saved
from mdpipe._readers.records import read_up_to
from mdpipe._readers.tar import MAX_MEMBER_BYTES

Decoder = Callable[[bytes], Any]

_DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), json.loads),
    "npy": saved.from_npy,
    "mdjson": saved.from_json,
}


def _inflated(decode: Decoder, data: bytes) -> Any:
    content = read_up_to(gzip.GzipFile(fileobj=io.BytesIO(data)), MAX_MEMBER_BYTES + 1)  # type: ignore[arg-type]
    if len(content) > MAX_MEMBER_BYTES:
        raise ValueError(f"it inflates to over {MAX_MEMBER_BYTES} bytes")
    return decode(bytes(content))


def decoder_of(field: str) -> Decoder:
    if field.startswith("__"):
        return partial(bytes.decode, errors="surrogateescape")
    rest, _, extension = field.rpartition(".")
    if extension == "gz":
        return partial(_inflated, decoder_of(rest))
    return _DECODERS.get(extension, bytes)
