"""Record files, each written by its own library: `python -m benchmark.record_data FORMAT FOLDER PHOTOS`."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

FILES = 8
TOKEN_ROWS, PHOTO_ROWS = 40_000, 300  # in each file
_LENGTH, _MASKED, _VOCABULARY = 128, 20, 30_522

Row = dict[str, Any]


def paths(folder: str | Path) -> list[str]:
    """MindSpore refuses a MindRecord file under another name, so each copy has a folder."""
    return [f"{folder}/{number}/rows" for number in range(FILES)]


def _tokens() -> Iterator[Row]:
    """The seven columns of BERT's pre-training."""
    random, places = np.random.default_rng(0), np.arange(_LENGTH)
    for length in random.integers(_LENGTH // 2, _LENGTH + 1, TOKEN_ROWS):
        mask = (places < length).astype(np.int64)
        yield {
            "input_ids": random.integers(100, _VOCABULARY, _LENGTH) * mask,
            "input_mask": mask,
            "segment_ids": (places > length // 2) * mask,
            "masked_lm_positions": np.sort(random.integers(0, length, _MASKED)),
            "masked_lm_ids": random.integers(100, _VOCABULARY, _MASKED),
            "masked_lm_weights": np.ones(_MASKED, np.float32),
            "next_sentence_labels": random.integers(0, 2, 1),
        }


def _photos(folder: Path) -> Iterator[Row]:
    found = sorted(folder.glob("*/*.jpg"), key=lambda path: (path.name, path))
    return (
        {"label": number % 10, "image": path.read_bytes()} for number, path in enumerate(found[:PHOTO_ROWS])
    )


def _write_mindrecord(path: str, rows: list[Row]) -> None:
    from mindspore.mindrecord import FileWriter

    def entry(value: Any) -> dict[str, Any]:
        if isinstance(value, np.ndarray):
            return {"type": value.dtype.name, "shape": [-1]}
        return {"type": "bytes" if isinstance(value, bytes) else "int32"}

    writer = FileWriter(path)
    writer.add_schema({name: entry(value) for name, value in rows[0].items()})
    writer.write_raw_data(rows)
    writer.commit()


def _write_tfrecord(path: str, rows: list[Row]) -> None:
    import tensorflow as tf

    with tf.io.TFRecordWriter(path) as writer:
        for row in rows:
            example = tf.train.Example()
            for name, value in row.items():
                feature, values = example.features.feature[name], np.ravel(value).tolist()
                if isinstance(value, bytes):
                    feature.bytes_list.value.append(value)
                else:
                    (feature.float_list if type(values[0]) is float else feature.int64_list).value.extend(
                        values
                    )
            writer.write(example.SerializeToString())


def main(kind: str, folder: Path, photos: Path) -> None:
    partial = folder.with_name(folder.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    for name, rows in (("tokens", _tokens()), ("photos", _photos(photos))):
        first, *others = map(Path, paths(partial / name))
        first.parent.mkdir(parents=True)
        (_write_mindrecord if kind == "MindRecord" else _write_tfrecord)(str(first), list(rows))
        for other in others:
            shutil.copytree(first.parent, other.parent)
    partial.rename(folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
