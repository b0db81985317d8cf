"""What `cache()` gains, and how well `explain` predicts that. It writes docs/cache.md.

python scripts/bench.py cache [jobs] [advice]
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from statistics import median
from typing import Any

from . import environments, options, pages, quiet, race, statistics, usage, work
from .catalogue import BATCH_SIZE

PARTS = ("jobs", "advice")
CASES = {
    "jpeg": "A function decodes and shrinks a JPEG; then a random crop",
    "python": "The `python` function; then a function of a quarter of its cost that draws",
    "text": "`text`: tokenising; then `pack`",
}


def _apart(envs: Path, function: Any, *arguments: Any) -> Any:
    """Call one of this module's functions in a job of its own."""
    call = json.dumps([function.__name__, *arguments])
    command = [environments.ensure(envs, "mdpipe"), "-m", "benchmark.cache", "--call", call]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


class _Counted(work.Tokenise):
    def __call__(self, texts: list[str]) -> list[list[int]]:
        with open(self.log, "a") as file:
            print(len(texts), file=file)
        return super().__call__(texts)


def _tokens(folder: str, tokenise: work.Tokenise) -> Any:
    import mdpipe as ds

    texts = ds.ParquetDataset(work.text_files(folder), columns=["text"], shuffle=False)
    return texts.map(tokenise, "text", "ids", batched=True)


def text_job(folder: str, place: str, caches: bool) -> list[float]:
    """Seconds to the first batch; rows a second from there; documents tokenised; and a digest."""
    import mdpipe as ds

    ds.config.set_enable_autotune(True)
    tokenise = _Counted(folder)
    tokenise.log = f"{place}/calls"
    Path(tokenise.log).touch()
    before = len(Path(tokenise.log).read_text())
    began, ids = time.perf_counter(), _tokens(folder, tokenise)
    data = (ids.cache(f"{place}/rows") if caches else ids).pack("ids", work.BLOCK_TOKENS).batch(BATCH_SIZE)
    with data.create_tuple_iterator(num_epochs=1, output_numpy=True) as batches:
        digest, rows, first = zlib.crc32(next(batches)[0]), 0, time.perf_counter()
        for (batch,) in batches:
            rows, last = rows + len(batch), time.perf_counter()
            digest = zlib.crc32(batch[-1], digest)
    calls = sum(map(int, Path(tokenise.log).read_text()[before:].split()))
    return [first - began, rows / (last - first), calls, digest]


def jobs(chosen: argparse.Namespace) -> str:
    folder, runs = (
        race.data_folder(chosen, "text"),
        {"No cache": [], "The first job": [], "The second job": []},
    )
    for _ in range(chosen.rounds):
        with tempfile.TemporaryDirectory() as place:
            for name, found in runs.items():
                found.append(_apart(chosen.envs, text_job, folder, place, name != "No cache"))
    if len({digest for found in runs.values() for *_, digest in found}) != 1:
        raise SystemExit("The batches differ with the cache")
    rows, firsts = [], [rate for _, rate, _, _ in runs["The first job"]]
    for name, found in runs.items():
        starts, rates, calls, _ = zip(*found)
        ratio = statistics.paired_ratio(rates, firsts)
        shown = f"{ratio.median:.2f}× ({ratio.low:.2f} to {ratio.high:.2f})" * (name != "The first job")
        rows.append([name, f"{max(calls):,}", f"{median(starts):.2f}", f"{median(rates):,.0f}", shown])
    return pages.table(
        ["", "Documents tokenised", "First batch, s", "Rows/s after it", "Over the first job"], rows
    )


def _shrunk(file: Any) -> Any:
    import cv2
    import simplejpeg

    return cv2.resize(simplejpeg.decode_jpeg(file), (341, 256))


def _jittered(value: Any) -> int:
    import mdpipe as ds

    state = int(ds.rng().integers(100))
    for step in range(2000):
        state = (state * 31 + step) % 65521
    return int(value) + state


def _case(name: str, folder: str, caches: bool) -> Any:
    import mdpipe as ds
    from mdpipe import vision

    def kept(data: Any) -> Any:
        return data.cache() if caches else data

    if name == "text":
        return kept(_tokens(folder, work.Tokenise(folder))).pack("ids", work.BLOCK_TOKENS).batch(BATCH_SIZE)
    if name == "python":
        numbers = ds.NumpySlicesDataset({"x": work.numbers(name)[:6400]})
        return kept(numbers.map(work.compute)).map(_jittered).batch(BATCH_SIZE)
    files = ds.ImageFolderDataset(folder, sampler=ds.SubsetRandomSampler(range(3200)))
    steps = [
        vision.RandomResizedCrop(work.SIDE),
        vision.Normalize(work.JPEG_MEAN, work.JPEG_STD),
        vision.HWC2CHW(),
    ]
    return kept(files.map(_shrunk, "image")).map(steps, "image").batch(BATCH_SIZE)


def steps_a_second(name: str, folder: str, caches: bool) -> list[Any]:
    """From the second epoch on, and what `explain` then says."""
    import mdpipe as ds

    ds.config.set_enable_autotune(True)
    with _case(name, folder, caches).create_tuple_iterator(output_numpy=True) as batches:
        sum(1 for _ in batches)
        began, steps = time.perf_counter(), 0
        while time.perf_counter() < began + 2:
            steps += sum(1 for _ in batches)
        return [steps / (time.perf_counter() - began), batches.explain()]


def advice(chosen: argparse.Namespace) -> str:
    rows = []
    for name, title in CASES.items():
        folder, gains = race.data_folder(chosen, "text" if name == "text" else "jpeg"), []
        for _ in range(chosen.rounds):
            before, text = _apart(chosen.envs, steps_a_second, name, folder, False)
            after, _ = _apart(chosen.envs, steps_a_second, name, folder, True)
            now, later = (
                float(re.search(rf"{words} ([\d,.]+) steps", text)[1].replace(",", ""))
                for words in ("The trainer took", "Later epochs, tuned: about")
            )
            gains.append((later / now, after / before))
        predicted, measured = map(median, zip(*gains))
        rows.append([title, f"{predicted:.2f}×", f"{measured:.2f}×", f"{predicted / measured - 1:+.0%}"])
    return pages.table(["Pipeline", "Predicted gain", "Measured", "Error"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="bench.py cache", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="default: both")
    parser.add_argument("--rounds", type=int, default=3, help="fewer than 3 are not recorded")
    parser.add_argument("--envs", type=Path, default=options.default_envs(), help="as for bench.py peers")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if chosen.call:
        return print(json.dumps(globals()[chosen.call[0]](*chosen.call[1:])))
    if set(chosen.parts) - set(PARTS) or chosen.rounds < 1:
        parser.error(f"the parts are {', '.join(PARTS)}, and --rounds must be at least 1")
    for part in chosen.parts or PARTS:
        watch = usage.Watch()
        print(text := f"{globals()[part](chosen)}\nMeasured on {race.machine()}.", flush=True)
        if chosen.rounds >= 3:
            quiet.record(options.DOCS / "cache.md", part, text, watch)


if __name__ == "__main__":
    sys.exit(main())
