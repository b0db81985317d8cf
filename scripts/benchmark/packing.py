"""Best-fit packing beside Grain's, on the same documents. It writes docs/language-models.md.

    python scripts/bench.py pack

Each run is a new process that packs every document once. It is timed from its first batch.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from . import environments, options, pages, quiet, race, statistics, usage
from .catalogue import BATCH_SIZE
from .work import BLOCK_TOKENS

DOCUMENTS = 60_000
GRAIN = [(kind, bins, workers) for kind in ("Best", "First") for bins in (128, 1000) for workers in (0, 2)]


def documents(count: int) -> list[Any]:
    """Log-normal lengths with a mean of about 120 tokens. None is longer than a row."""
    lengths = np.random.default_rng(0).lognormal(4.6, 0.6, count).clip(1, BLOCK_TOKENS).astype(int)
    return [np.ones(length, np.int32) for length in lengths]


def _ours(rows: list[Any]) -> Iterator[Any]:
    import mdpipe as ds

    data = ds.GeneratorDataset(rows, "ids", shuffle=False).pack("ids", BLOCK_TOKENS, strategy="best_fit")
    for ids, _, _ in data.batch(BATCH_SIZE).create_tuple_iterator(num_epochs=1, output_numpy=True):
        yield ids


def _grain(rows: list[Any], kind: str, bins: int, workers: int) -> Iterator[Any]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    source = grain.MapDataset.source([{"ids": row} for row in rows]).to_iter_dataset(grain.ReadOptions(0, 0))
    packer = getattr(grain.experimental, f"{kind}FitPackIterDataset")
    data = packer(source, length_struct={"ids": BLOCK_TOKENS}, num_packing_bins=bins, shuffle_bins=False)
    data = data.batch(BATCH_SIZE)
    for batch in data.mp_prefetch(grain.MultiprocessingOptions(workers, 16)) if workers else data:
        yield batch["ids"]


def measure(count: int, setting: list[Any] | None) -> list[float]:
    """Tokens a second, and the share of padding."""
    rows = documents(count)
    batches = _grain(rows, *setting) if setting else _ours(rows)
    first = next(batches)
    began, tokens, places = time.perf_counter(), 0, first.size
    for batch in batches:
        tokens, places, ended = tokens + np.count_nonzero(batch), places + batch.size, time.perf_counter()
    total = tokens + np.count_nonzero(first)
    if total != sum(map(len, rows)):
        raise SystemExit("tokens were lost")
    return [tokens / (ended - began), 1 - total / places]


def _apart(envs: Path, setting: Any) -> list[float]:
    python = environments.ensure(envs, "grain" if setting else "mdpipe")
    command = [python, "-m", "benchmark.packing", "--call", json.dumps([DOCUMENTS, setting])]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _title(setting: Any) -> str:
    if setting is None:
        return "mdpipe, best fit"
    kind, bins, workers = setting
    return f"Grain, {kind.lower()} fit, {bins:,} bins, {workers or 'no'} processes"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="bench.py pack", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3, help="fewer than 3 are not recorded")
    parser.add_argument("--envs", type=Path, default=options.default_envs(), help="as for bench.py peers")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if chosen.call:
        return print(json.dumps(measure(*chosen.call)))
    watch, swept = usage.Watch(), {each: _apart(chosen.envs, each) for each in GRAIN}
    print(*(f"{_title(each)}: {rate:,.0f}, {pad:.2%}" for each, (rate, pad) in swept.items()), sep="\n")
    fastest, tightest = (
        max(GRAIN, key=lambda each: swept[each][0]),
        min(GRAIN, key=lambda each: swept[each][1]),
    )
    runs: dict[Any, list[list[float]]] = {None: [], fastest: [], tightest: []}
    for _ in range(max(1, chosen.rounds)):
        for setting, found in runs.items():
            found.append(_apart(chosen.envs, setting))
    rows = []
    for setting, found in runs.items():
        rates = [rate for rate, _ in found]
        ratio = statistics.paired_ratio([rate for rate, _ in runs[None]], rates)
        shown = f"{ratio.median:.2f}× ({ratio.low:.2f} to {ratio.high:.2f})" * bool(setting)
        rows.append([_title(setting), f"{found[0][1]:.2%}", f"{median(rates) / 1e6:.1f}", shown])
    table = pages.table(["Packer", "Padding", "Million tokens a second", "mdpipe over it"], rows)
    print(text := f"{table}\nMeasured on {race.machine()}.")
    if chosen.rounds >= 3:
        quiet.record(options.DOCS / "language-models.md", "pack", text, watch)


if __name__ == "__main__":
    main()
