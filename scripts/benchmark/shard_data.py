"""Writes the shards with the peers' writers. Run as `python -m benchmark.shard_data FOLDER JPEG SCALE`."""

from __future__ import annotations

import os
import random
import shutil
import sys
from pathlib import Path
from typing import Any

from . import work

JPEG_SHARDS, JPEG_ROWS = 32, 400
SMALL_SHARDS, SMALL_ROWS, SMALL_BYTES = 32, 5000, 1000


def _photo(file: tuple[str, int]) -> dict[str, Any]:
    return {"jpg": Path(file[0]).read_bytes(), "cls": file[1]}


def generate(folder: Path, jpeg: str, scale: float) -> None:
    import litdata
    import webdataset

    partial, draws = folder.with_name(folder.name + ".partial"), random.Random(0)
    shutil.rmtree(partial, ignore_errors=True)
    photos = draws.choices(work.jpeg_files(jpeg), k=JPEG_SHARDS * int(JPEG_ROWS * scale))
    small = range(SMALL_SHARDS * int(SMALL_ROWS * scale))
    for name, shards, items, sample in [
        ("jpeg", JPEG_SHARDS, photos, _photo),
        ("small", SMALL_SHARDS, small, lambda row: {"bin": draws.randbytes(SMALL_BYTES), "cls": row}),
    ]:
        (partial / name).mkdir(parents=True)
        with webdataset.ShardWriter(f"{partial}/{name}/%03d.tar", len(items) // shards, verbose=0) as writer:
            for row, item in enumerate(items):
                writer.write({"__key__": f"{row:08}", **sample(item)})
    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = f"{partial}/scratch"
    litdata.optimize(_photo, photos, output_dir=f"{partial}/litdata", chunk_bytes="64MB", num_workers=1)
    partial.rename(folder)


if __name__ == "__main__":
    generate(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
