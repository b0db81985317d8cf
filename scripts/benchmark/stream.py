"""Show that the language-model stream's memory stays level, and its time grows linearly, with its rows.

    python scripts/bench.py stream [--rows 100000] [--rounds 2]

A mix that is tokenised, shuffled and packed runs over files of ROWS documents and of ten times as many, in
turn, each time in a new process. It takes as many tokens as the files hold. The text is random letters.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

import mdpipe as ds

LENGTH, BATCH = 2048, 8
SHORTEST, LONGEST = 100, 900  # letters in a document
SHARDS, ROW_GROUP = 4, 5000
SAMPLES = 40


def write_files(folder: Path, rows: int) -> None:
    """Three quarters as Parquet and one as JSONL. More rows make larger files, not more of them."""
    import pyarrow as pa
    from pyarrow import parquet

    rng = np.random.default_rng(0)
    folder.mkdir()

    def groups(count: int) -> Iterator[list[str]]:
        for start in range(0, count, ROW_GROUP):
            lengths = rng.integers(SHORTEST, LONGEST, min(ROW_GROUP, count - start))
            yield [rng.integers(97, 123, length, np.uint8).tobytes().decode() for length in lengths]

    for shard in range(SHARDS):
        with parquet.ParquetWriter(folder / f"{shard}.parquet", pa.schema({"text": pa.string()})) as file:
            for texts in groups(rows * 3 // 4 // SHARDS):
                file.write_table(pa.table({"text": texts}))
        with open(folder / f"{shard}.jsonl", "w") as file:
            for texts in groups(rows // 4 // SHARDS):
                file.writelines(json.dumps({"text": text}) + "\n" for text in texts)


def tokenise(texts: list[str]) -> list[NDArray[np.int32]]:
    return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]


def usage() -> tuple[int, float]:
    """Bytes in memory, with shared pages counted once, and CPU seconds, of this process and all below it."""
    memory = cpu_s = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            info = process.memory_full_info()
            memory += getattr(info, "pss", info.uss)
            cpu_s += sum(process.cpu_times()[:2])
    return memory, cpu_s


def measure(folder: Path, rows: int) -> dict[str, float]:
    """Times run from the first batch, so that starting up is left out."""
    ds.config.set_seed(0)
    web = ds.ParquetDataset(folder / "*.parquet", shuffle=ds.Shuffle.FILES).repeat()
    code = ds.JsonlDataset(folder / "*.jsonl", shuffle=ds.Shuffle.FILES).repeat()
    stream = ds.mix([web, code], [3, 1]).map(tokenise, "text", "tokens", batched=True)
    stream = stream.shuffle(1000).pack("tokens", LENGTH).batch(BATCH)
    steps = rows * (SHORTEST + LONGEST) // 2 // (LENGTH * BATCH)
    with stream.create_tuple_iterator(output_numpy=True) as batches:
        next(batches)
        memory, first_cpu_s, began, sampling_s = [], usage()[1], time.perf_counter(), 0.0
        for step in range(steps):
            assert next(batches)[0].shape == (BATCH, LENGTH)
            if step % max(1, steps // SAMPLES) == 0:
                before = time.thread_time()
                memory.append(usage()[0] / 2**20)
                sampling_s += time.thread_time() - before
        wall_s, cpu_s = time.perf_counter() - began, usage()[1] - first_cpu_s - sampling_s
        state = len(json.dumps(batches.state_dict()))
    fifths = " ".join(f"{part.max():.0f}" for part in np.array_split(memory, 5))
    print(f"{rows:,} rows: {wall_s:.1f} s; peak MiB in each fifth: {fifths}", file=sys.stderr)
    return {"peak MiB": max(memory), "wall s": wall_s, "CPU s": cpu_s, "state KiB": state / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="bench.py stream", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rows < 1000 or options.rounds < 1:
        parser.error("--rows must be at least 1000, and --rounds at least 1")
    if options.measure:
        return print(json.dumps(measure(options.measure, options.rows)))
    results = {options.rows: [], options.rows * 10: []}
    with tempfile.TemporaryDirectory() as folder:
        for rows in results:
            write_files(Path(folder, str(rows)), rows)
        for _ in range(options.rounds):
            for rows, runs in results.items():
                command = [
                    sys.executable,
                    "-m",
                    "benchmark.stream",
                    f"--rows={rows}",
                    f"--measure={folder}/{rows}",
                ]
                runs.append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
    print(f"{'median':10}", *(f"{rows:>12,}" for rows in results), "   ratio  in each round")
    small, large = results.values()
    for name in small[0]:
        low, high = (statistics.median(run[name] for run in runs) for runs in (small, large))
        rounds = " ".join(f"{big[name] / little[name]:.2f}" for little, big in zip(small, large))
        print(f"{name:10} {low:12.1f} {high:12.1f} {high / low:8.2f}  {rounds}")


if __name__ == "__main__":
    main()
