"""What the default shuffle of sharded files gives and costs. It writes docs/shuffling.md and docs/scaling.md.

    python scripts/bench.py shuffle [labels] [fetch] [speed] [scale]

It runs in a network namespace that has only loopback. The store is a mock. It needs 3 GB of disk.
"""

from __future__ import annotations

import argparse
import contextlib
import gzip
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import parquet

import mdpipe as ds

from . import object_store, pages

PARTS = ("labels", "fetch", "speed", "scale")
DOCS = Path(__file__).parents[2] / "docs"
ROW_BYTES, BATCH = 110_000, 256
SOURCES = {
    "tar": ds.WebDataset,
    "tar.gz": ds.WebDataset,
    "jsonl": ds.JsonlDataset,
    "parquet": ds.ParquetDataset,
}
SOURCES |= {"txt": ds.TextFileDataset, "csv": ds.CSVDataset}


def tar_of(samples: Iterable[dict[str, bytes]]) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.USTAR_FORMAT) as file:
        for number, sample in enumerate(samples):
            for field, content in sample.items():
                member = tarfile.TarInfo(f"{number:06}.{field}")
                member.size = len(content)
                file.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def write(folder: Path, kind: str, shards: int, rows: int, row_bytes: int = ROW_BYTES) -> Path:
    """Shards of one label each, with `rows` in all. A row is random letters, of about `row_bytes`."""
    if (folder := folder / f"{kind}-{shards}-{row_bytes}").exists():
        return folder
    folder.mkdir()
    rng = np.random.default_rng(0)
    letters = rng.integers(97, 123, 2**22, np.uint8).tobytes().decode()
    for label in range(shards):
        count = rows // shards
        places = zip(
            rng.integers(0, 2**21, count).tolist(), (row_bytes * rng.uniform(0.8, 1.2, count)).tolist()
        )
        texts, path = [letters[at : at + int(size)] for at, size in places], folder / f"{label:03}.{kind}"
        if kind == "parquet":
            table = pa.table({"cls": [label] * count, "txt": texts})
            parquet.write_table(table, path, row_group_size=2**20 // row_bytes + 1, write_statistics=False)
        elif kind.startswith("tar"):
            data = tar_of({"cls": b"%d" % label, "txt": text.encode()} for text in texts)
            path.write_bytes(gzip.compress(data, 0) if kind == "tar.gz" else data)
        else:
            line = {"jsonl": '{{"cls": {}, "txt": "{}"}}\n', "csv": "{},{}\n", "txt": "{} {}\n"}[kind]
            path.write_text(
                "cls,txt\n" * (kind == "csv") + "".join(line.format(label, each) for each in texts)
            )
    return folder


def source(kind: str, files: str, order: str = "new") -> ds.Dataset:
    if order == "old":
        return SOURCES[kind](files, shuffle=ds.Shuffle.FILES).shuffle(10_000)
    return SOURCES[kind](files, shuffle=order == "new")


def memory_mb() -> float:
    """Of this process and all below it, with shared pages counted once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            info = process.memory_full_info()
            total += getattr(info, "pss", info.uss)
    return total / 1e6


def apart(function: Any, *arguments: Any) -> Any:
    """Call one of this module's functions in a new process, so that memory and imports are its own."""
    command = [
        sys.executable,
        "-m",
        "benchmark.shuffle",
        "--call",
        json.dumps([function.__name__, *arguments]),
    ]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def one_epoch(kind: str, files: str) -> list[float]:
    """The mean labels in a batch, the mean share of its commonest, and the peak MB over that before it."""
    before, peak, batches = memory_mb(), 0.0, []
    data = source(kind, files).map(len, "txt").batch(16)
    with data.create_dict_iterator(num_epochs=1, output_numpy=True) as rows:
        for step, row in enumerate(rows):
            batches += row["cls"].tolist()
            peak = peak if step % 4 else max(peak, memory_mb())
    counts = [Counter(batches[at : at + BATCH]) for at in range(0, len(batches) - BATCH + 1, BATCH)]
    return [mean(map(len, counts)), mean(max(each.values()) / BATCH for each in counts), peak - before]


def labels(folder: Path, chosen: argparse.Namespace) -> str:
    full = (
        np.random.default_rng(0).permutation(chosen.rows)[: chosen.rows // BATCH * BATCH].reshape(-1, BATCH)
    )
    distinct = mean(len(set(batch * 100 // chosen.rows)) for batch in full)
    commonest = mean(np.bincount(batch * 10 // chosen.rows).max() / BATCH for batch in full)
    rows = [["A full shuffle, computed", f"{distinct:.1f}", "100%", "", f"{commonest:.0%}"]]
    for kind in ("tar", "tar.gz", "jsonl", "parquet"):
        many, _, peak = apart(one_epoch, kind, str(write(folder, kind, 100, chosen.rows)))
        _, share, _ = apart(one_epoch, kind, str(write(folder, kind, 10, chosen.rows // 2)))
        rows.append([f"`.{kind}`", f"{many:.1f}", f"{many / distinct:.0%}", f"{peak:.0f}", f"{share:.0%}"])
    head = ["Labels in a batch, from 100 shards", "Of a full shuffle", "Peak MB", "Commonest label, from 10"]
    return pages.table(["Shards", *head], rows)


def fetch(folder: Path, chosen: argparse.Namespace) -> str:
    """The ranks run one after another, in debug mode. What they ask for does not depend on either."""
    rows = []
    with object_store.serving(folder) as store:
        for kind in ("tar", "jsonl", "parquet", "tar.gz"):
            shards = write(folder, kind, 100, chosen.rows)
            urls = [f"{store.url}/{shards.name}/{path.name}" for path in sorted(shards.iterdir())]
            size, row = sum(path.stat().st_size for path in shards.iterdir()), [f"`.{kind}`"]
            assert len(source(kind, urls)) == chosen.rows  # builds the index
            ds.config.set_debug_mode(True)
            ds.config._set(chunk_units=16)
            for ranks in (1, 2, 4, 8):
                requests = fetched = seen = 0
                for rank in range(ranks):
                    store.usage()
                    data = source(kind, urls).shard(ranks, rank, exact=True).project("cls")
                    opening = store.usage()
                    seen += sum(1 for _ in data.create_tuple_iterator(num_epochs=1))
                    used = store.usage()
                    requests, fetched = requests + used.requests, fetched + used.bytes
                assert seen == chosen.rows
                row.append(f"{fetched / size:.2f}×, {fetched / requests / 1e3:,.0f} KB")
            ds.config.set_debug_mode(False)
            ds.config._set(chunk_units=None)
            rows.append([*row, f"{opening.requests} requests, {opening.bytes / 1e6:.1f} MB"])
    return pages.table(["Shards", "1 rank", "2 ranks", "4 ranks", "8 ranks", "Making a rank's source"], rows)


def timed(data: ds.Dataset, steps: int, state: Any = None) -> tuple[float, float, Any]:
    """Seconds to the first batch and to the last, and the state at nine tenths."""
    began = time.perf_counter()
    with data.create_tuple_iterator(num_epochs=1, output_numpy=True) as batches:
        if state is not None:
            batches.load_state_dict(state)
        for step in range(steps):
            next(batches)
            if not step:
                first = time.perf_counter() - began
            if step == steps * 9 // 10:
                state = batches.state_dict()
        return first, time.perf_counter() - began, state


def speed(folder: Path, chosen: argparse.Namespace) -> str:
    rows, count = [], chosen.rows * 50
    for kind in ("txt", "csv", "jsonl", "parquet"):
        files = str(write(folder, kind, 20, count, 400))
        steps, seconds, starts, resumes = len(source(kind, files)) // BATCH, {}, [], []
        for _ in range(chosen.rounds):
            for order in ("none", "old", "new"):
                first, last, state = timed(source(kind, files, order).batch(BATCH), steps)
                seconds.setdefault(order, []).append(last)
            starts.append(first)
            began = time.perf_counter()
            data = source(kind, files).batch(BATCH)
            made = time.perf_counter() - began
            resumes.append(made + timed(data, 1, state)[0])
        rates = [f"{count / median(each) / 1e3:,.0f}" for each in seconds.values()]
        rows.append([f"`.{kind}`", *rates, f"{median(starts):.2f}", f"{median(resumes):.2f}"])
    head = ["Unshuffled", "The old order", "The default", "First batch, s", "Resume at 90%, s"]
    return pages.table(["Thousands of rows a second", *head], rows)


def start_up(files: str, ranks: int, share: float, total: int) -> list[float]:
    """Seconds to make the source and to its first batch, that far into the epoch; and the MB it adds."""
    from mdpipe.dataset._state import checksum

    before, began = memory_mb(), time.perf_counter()
    data = ds.WebDataset(files).shard(ranks, 0).batch(32)
    made = time.perf_counter() - began
    with data.create_tuple_iterator(output_numpy=True) as batches:
        if share:  # The position is just a step, so hours of reading are not needed to make one.
            state = {key: value for key, value in batches.state_dict().items() if key != "checksum"}
            state["step"] = int(share * total / ranks / 32)
            batches.load_state_dict(state | {"checksum": checksum(state)})
        next(batches)
        return [made, time.perf_counter() - began - made, memory_mb() - before]


def scale(folder: Path, chosen: argparse.Namespace) -> str:
    """Every shard is a hard link to one file, and gets that file's offsets as its own entry of the index."""
    shards, each = folder / "many", 10_000
    shards.mkdir()
    (first := shards / "00000.tar").write_bytes(tar_of({"txt": b"%400d" % n} for n in range(each)))
    bounds = ds.WebDataset(first)._reader.index.bounds(0)
    for number in range(1, chosen.shards):
        os.link(first, shards / f"{number:05}.tar")
    total = chosen.shards * each
    cases = [("1 rank, no index", apart(start_up, str(shards), 1, 0, total))]
    index = ds.WebDataset(shards)._reader.index
    for number in range(chosen.shards):
        index.keep(number, bounds)
    assert index.counts().sum() == total
    for ranks in (1, 8, 1024):
        for title, share in (("from the start", 0), ("resumed at 90%", 0.9)):
            name = "1 rank" if ranks == 1 else f"One of {ranks:,} ranks"
            cases.append((f"{name}, {title}", apart(start_up, str(shards), ranks, share, total)))
    rows = [[name, f"{made:.2f}", f"{first:.2f}", f"{mb:.0f}"] for name, (made, first, mb) in cases]
    stored = sum(path.stat().st_size for path in Path(index.folder).iterdir())
    table = pages.table(["", "Making the source, s", "Then to the first batch, s", "Memory, MB"], rows)
    size = f"The index takes {stored / 1e6:,.0f} MB of disk."
    return f"{table}\n{chosen.shards:,} shards and {total:,} rows. {size}"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="bench.py shuffle", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rows", type=int, default=4000, help="of 110 KB; `speed` takes 50 times as many")
    parser.add_argument("--shards", type=int, default=10_000, help="for `scale`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--print", action="store_true", help="write no page")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if set(chosen.parts) - set(PARTS) or chosen.rows < 600 or chosen.rows % 100:
        parser.error(f"the parts are {', '.join(PARTS)}, and --rows must be a multiple of 100 from 600 on")
    ds.config.set_seed(0)
    if chosen.call:
        return print(json.dumps(globals()[chosen.call[0]](*chosen.call[1:])))
    if not object_store.is_isolated():
        command = object_store.isolated([sys.executable, "-m", "benchmark.shuffle", *sys.argv[1:]])
        os.execvp(command[0], command)
    with tempfile.TemporaryDirectory() as folder:
        for part in chosen.parts or PARTS:
            os.environ["XDG_CACHE_HOME"] = f"{folder}/cache for {part}"
            print(text := globals()[part](Path(folder), chosen), flush=True)
            if not chosen.print:
                pages.rewrite(DOCS / ("scaling.md" if part == "scale" else "shuffling.md"), part, text)


if __name__ == "__main__":
    main()
