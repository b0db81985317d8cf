"""Tables from saved results, and the pages that hold them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from . import pages, statistics
from .catalogue import BATCH_SIZE, BUILT_IN, COPIES, FASTEST, LOADERS, PEERS, WORKLOADS, Workload
from .pages import table

Turns = list[dict[str, float]]


def rates(turns: Turns) -> list[float]:
    return [turn["rows"] / turn["seconds"] for turn in turns]


def summarise_waits(waits: list[float]) -> dict[str, float | None]:
    p99 = statistics.percentile(waits, 0.99) if len(waits) >= 100 else None
    return {"count": len(waits), "median_s": median(waits), "p99_s": p99}


@dataclass(frozen=True)
class Series:
    """One workload under one consumer."""

    title: str
    workload: Workload
    settings: dict[str, str]
    targets: dict[str, float]
    turns: dict[str, Turns]
    records: dict[str, dict[str, Any]]

    def rates(self, loader: str) -> list[float]:
        return rates(self.turns[loader])

    @property
    def peers(self) -> list[str]:
        return [loader for loader in self.turns if loader in PEERS]

    @property
    def fastest(self) -> str | None:
        return max(self.peers, key=lambda loader: median(self.rates(loader)), default=None)


def all_series(results: dict[str, Any]) -> Iterator[Series]:
    for name in filter(results.__contains__, WORKLOADS):
        records, workload = results[name]["loaders"], WORKLOADS[name]
        settings = {loader: each.get("setting", "") for loader, each in records.items()}
        if turns := {loader: each["turns"] for loader, each in records.items() if "turns" in each}:
            yield Series(name, workload, settings, workload.targets, turns, records)
        if turns := {loader: each["read_turns"] for loader, each in records.items() if "read_turns" in each}:
            yield Series(f"{name}, every byte read", workload, settings, {}, turns, {})


def _ratio(series: Series, loader: str, ours: str = "mdpipe") -> str:
    if loader == ours or ours not in series.turns:
        return ""
    ratio = statistics.paired_ratio(series.rates(ours), series.rates(loader))
    return f"{ratio.median:.2f}× ({ratio.low:.2f}–{ratio.high:.2f})"


def _megabytes(series: Series, *loaders: str) -> str:
    sizes = [series.records.get(loader, {}).get("memory_bytes") for loader in loaders]
    return " / ".join(f"{size / 1e6:,.0f}" for size in sizes) if all(sizes) else ""


def _code_compared(series: Series, rival: str, ours: str = "mdpipe") -> str:
    if rival in ("transforms", "memset"):
        return "the same built-ins" if rival == "transforms" else "our built-ins, no work"
    if not series.workload.built_ins and ours != "built-in":
        return "the same Python"
    own_ops = series.settings[rival].endswith(BUILT_IN)
    return "our built-ins, its built-ins" if own_ops else "our built-ins, its per-row Python"


def _speed_targets(series: Series) -> Iterator[list[str]]:
    ours, spread = series.rates("mdpipe"), None
    if "control" in series.turns:
        spread = statistics.control_spread(ours, series.rates("control"))
    pairs = [("mdpipe", against, target) for against, target in (series.targets or {FASTEST: 0}).items()]
    for loader, against, target in [
        *pairs,
        *((name, FASTEST, least) for name, least in series.workload.variants.items()),
    ]:
        rival = series.fastest if against == FASTEST else against
        if rival in series.turns and loader in series.turns:
            ratio = statistics.paired_ratio(series.rates(loader), series.rates(rival)).median
            yield [
                series.title + ("" if loader == "mdpipe" else f": {LOADERS[loader].title}"),
                LOADERS[rival].title + (f", the {FASTEST}" if against == FASTEST else ""),
                _ratio(series, rival, loader),
                _megabytes(series, loader, rival),
                _code_compared(series, rival, loader),
                f"{target:g}×" if target else "none",
                "no control" if spread is None else f"{spread:.0%}",
                statistics.verdict(ratio, target, spread or 0) if target else "",
            ]


def _cost_targets(series: Series) -> Iterator[list[str]]:
    def row(figure: str, rival: str, ratio: float, limit: float) -> list[str]:
        verdict = "met" if ratio < limit else "missed"
        return [series.title, figure, LOADERS[rival].title, f"{ratio:.2f}×", f"under {limit:g}×", verdict]

    ours, torch = series.records["mdpipe"], series.records["torch"] if "torch" in series.turns else None
    if "spdl" in series.turns and series.title == "cifar224":
        yield row("memory", "spdl", ours["memory_bytes"] / series.records["spdl"]["memory_bytes"], 1)
    if torch and "ready" in torch:
        yield row(
            "wait for a ready batch", "torch", ours["ready"]["median_s"] / torch["ready"]["median_s"], 1
        )
    if firsts := {peer: series.records[peer]["first_batch_s"] for peer in series.peers}:
        soonest = min(firsts, key=firsts.__getitem__)
        yield row("time to the first batch", soonest, ours["first_batch_s"] / firsts[soonest], 1)


def _spelled(setting: str) -> str:
    names = {
        "auto": "own tuner",
        "1 threads": "1 thread",
        "1 processes": "1 process",
        "0 threads": "no workers",
        "0 processes": "no workers",
    }
    pool = setting.removesuffix(BUILT_IN)
    return names.get(pool, pool) + setting.removeprefix(pool)


def _setting(record: dict[str, Any]) -> str:
    if not record["swept"]:
        return f"{_spelled(record['setting'])} (not swept)"
    gaining = record.get("sweep", {}).get("still_gaining")
    return _spelled(record["setting"]) + (" (the most tried, and still gaining)" if gaining else "")


def _remarks(series: Series) -> Iterator[str]:
    most = max(map(len, series.turns.values()))
    if early := [loader for loader, turns in series.turns.items() if len(turns) < most]:
        titles = "; ".join(LOADERS[loader].title for loader in early)
        yield f"Far behind, and so given only {len(series.turns[early[0]])} rounds: {titles}."
    if series.records and "loop" in series.turns:
        pace = median(series.rates("loop"))
        slower = (each for each in series.turns if each != "control" and median(series.rates(each)) < pace)
        if titles := "; ".join(LOADERS[loader].title for loader in slower):
            yield f"[Slower than the plain loop](#when-a-loader-is-slower-than-the-plain-loop): {titles}."
    sweeps = {loader: each["sweep"]["rates"] for loader, each in series.records.items() if "sweep" in each}
    if sweeps:
        lines = (
            f"- {LOADERS[loader].title}: "
            + "; ".join(_spelled(setting) + ("" if rate else " (failed)") for setting, rate in rates.items())
            for loader, rates in sweeps.items()
        )
        yield "\n".join(["<details><summary>Settings tried</summary>", "", *lines, "", "</details>"])


def _details(series: Series) -> str:
    head = ["Loader", "Rows a second (range)", "mdpipe over it", "CPU s a 1,000 rows"]
    if trains := series.workload.module == "training":
        head += ["Steps a second", "Waited for data"]
    if series.records:
        head += ["Setting", "Memory, MB", "First batch, s", "Ready batch, µs: median, p99"]
    rows = []
    for loader, turns in series.turns.items():
        each = series.rates(loader)
        cpu_s = median(1000 * turn["cpu_s"] / turn["rows"] for turn in turns)
        rate = f"{median(each):,.0f} ({min(each):,.0f}–{max(each):,.0f})"
        row = [LOADERS[loader].title, rate, _ratio(series, loader), f"{cpu_s:.3g}"]
        if trains:
            waited = median(turn["waited_s"] / turn["seconds"] for turn in turns)
            row += [f"{median(each) / BATCH_SIZE:.1f}", f"{waited:.0%}"]
        if record := series.records.get(loader):
            waits = (record.get("ready", {}).get(key) for key in ("median_s", "p99_s"))
            row += [
                _setting(record),
                _megabytes(series, loader),
                f"{record['first_batch_s']:.2f}",
                ", ".join(f"{wait * 1e6:.0f}" for wait in waits if wait is not None),
            ]
        rows.append(row)
    return f"### {series.title}\n\n{table(head, rows)}" + "".join(f"\n{each}\n" for each in _remarks(series))


def _conditions(results: dict[str, Any]) -> str:
    runs: dict[str, list[str]] = {}
    notes, versions = [], set()
    for name, run in results.items():
        how = "{machine}, {date}, {data} data, {rounds} rounds of {seconds:g} s".format(**run)
        how += f". Image kernels: {run['kernels']}" if "kernels" in run else ""
        runs.setdefault(how, []).append(f"`{name}`")
        if run.get("disturbed"):
            notes.append(f"- **`{name}` was disturbed** by other programs, so its figures mean little.")
        if run.get("repeated"):
            notes.append(f"- On `{name}`, disturbed measurements that were repeated: {run['repeated']}.")
        for loader, record in run["loaders"].items():
            versions |= {" ".join(each) for each in record.get("versions", {}).items()}
            if "error" in record:
                notes.append(f"- **{LOADERS[loader].title} failed on `{name}`:** {record['error']}.")
    lines = [f"- {', '.join(names)}: {how}." for how, names in runs.items()]
    return "\n".join([*lines, f"- Versions: {', '.join(sorted(versions))}.", *notes]) + "\n"


def summary(results: dict[str, Any]) -> str:
    rows = [row for each in all_series(results) if "mdpipe" in each.turns for row in _speed_targets(each)]
    head = ["Workload", "Against", "Rows a second, mdpipe over it", "Memory in MB, mdpipe / it"]
    return table([*head, "Code compared", "Target", "Noise", "Result"], rows)


def tables(results: dict[str, Any]) -> str:
    every = list(all_series(results))
    costs = [row for each in every if each.records and "mdpipe" in each.turns for row in _cost_targets(each)]
    parts = [
        summary(results),
        table(["Workload", "Figure", "Against", "mdpipe over it", "Target", "Result"], costs),
        _conditions(results),
        *map(_details, every),
    ]
    return "\n".join(filter(None, parts))


def headline(results: dict[str, Any]) -> str:
    """The README's table."""
    rows = []
    for series in all_series(results):
        for rival in (series.fastest, "transforms"):
            if series.records and {"mdpipe", rival} <= set(series.turns):
                peer = f"{LOADERS[rival].title}, {_spelled(series.settings[rival])}"
                figures = _ratio(series, rival), _megabytes(series, "mdpipe", rival)
                rows.append([series.workload.title, peer, *figures, _code_compared(series, rival)])
    head = [
        "Workload",
        "Peer",
        "mdpipe's rate over the peer's",
        "Memory in MB, mdpipe / peer",
        "Code compared",
    ]
    machines = "; ".join(sorted({run["machine"] for run in results.values()}))
    disturbed = " **The run was disturbed.**" * any(run.get("disturbed", False) for run in results.values())
    return f"{table(head, rows)}\nMeasured on {machines}.{disturbed}"


def against_baseline(records: dict[str, dict[str, dict[str, Any]]]) -> str:
    """This tree over `--baseline`, for each workload. Both copies of this tree count, to halve the noise."""
    rows = []
    for name, loaders in records.items():
        first, second, old = (rates(loaders.get(each, {}).get("turns", [])) for each in ("mdpipe", *COPIES))
        if old and len(first) == len(second) == len(old):
            ratio = statistics.paired_ratio([(a + b) / 2 for a, b in zip(first, second)], old)
            spread = statistics.control_spread(first, second)
            verdict = "SLOWER" if 1 - ratio.median > spread else "not slower"
            started = " / ".join(f"{loaders[each]['first_batch_s']:.2f}" for each in ("mdpipe", "baseline"))
            interval = f"{ratio.median:.2f} ({ratio.low:.2f}–{ratio.high:.2f})"
            rows.append([name, interval, f"{spread:.0%}", verdict, started])
    return table(["Workload", "New / old", "Control's spread", "Result", "First batch in s, new / old"], rows)


def publish(folder: Path, readme: Path, results: dict[str, Any]) -> None:
    from . import chart

    every = list(all_series(results))
    if not every:
        raise SystemExit(f"{folder / 'benchmarks.json'} holds no result to draw")
    panels = {each.title: {loader: each.rates(loader) for loader in each.turns} for each in every}
    pages.write_atomically(folder / "benchmarks.svg", chart.draw(panels))
    picture = "![Rows a second of each loader on each workload](benchmarks.svg)"
    pages.rewrite(folder / "benchmarks.md", "results", f"{picture}\n\n{tables(results)}")
    pages.rewrite(readme, "speed", headline(results))
