"""Tables from saved results, and the page that holds them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from mdpipe._plan.files import write_atomically

from . import statistics
from .catalogue import FASTEST, LOADERS, PEERS, WORKLOADS

BEGIN, END = "<!-- results: begin -->", "<!-- results: end -->"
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
        records = results[name]["loaders"]
        if turns := {loader: each["turns"] for loader, each in records.items() if "turns" in each}:
            yield Series(name, WORKLOADS[name].targets, turns, records)
        if turns := {loader: each["read_turns"] for loader, each in records.items() if "read_turns" in each}:
            yield Series(f"{name}, every byte read", {}, turns, {})


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) + "\n" if rows else ""


def _ratio(series: Series, loader: str) -> str:
    if loader == "mdpipe" or "mdpipe" not in series.turns:
        return ""
    ratio = statistics.paired_ratio(series.rates("mdpipe"), series.rates(loader))
    return f"{ratio.median:.2f}× ({ratio.low:.2f}–{ratio.high:.2f})"


def _speed_targets(series: Series) -> Iterator[list[str]]:
    ours, spread = series.rates("mdpipe"), None
    if "control" in series.turns:
        spread = statistics.control_spread(ours, series.rates("control"))
    for against, target in (series.targets or {FASTEST: 0}).items():
        rival = series.fastest if against == FASTEST else against
        if rival in series.turns:
            ratio = statistics.paired_ratio(ours, series.rates(rival)).median
            yield [
                series.title,
                LOADERS[rival].title + (f", the {FASTEST}" if against == FASTEST else ""),
                _ratio(series, rival),
                f"{target:g}×" if target else "none",
                "no control" if spread is None else f"{spread:.0%}",
                statistics.verdict(ratio, target, spread or 0) if target else "",
            ]


def _cost_targets(series: Series) -> Iterator[list[str]]:
    def row(figure: str, rival: str, ratio: float, limit: float) -> list[str]:
        verdict = "met" if ratio < limit else "missed"
        return [series.title, figure, LOADERS[rival].title, f"{ratio:.2f}×", f"under {limit:g}×", verdict]

    ours, torch = series.records["mdpipe"], series.records["torch"] if "torch" in series.turns else None
    if torch and series.title == "cifar224":
        yield row("memory", "torch", ours["memory_bytes"] / torch["memory_bytes"], 0.5)
    if torch and "ready" in torch:
        yield row(
            "wait for a ready batch", "torch", ours["ready"]["median_s"] / torch["ready"]["median_s"], 1
        )
    if firsts := {peer: series.records[peer]["first_batch_s"] for peer in series.peers}:
        soonest = min(firsts, key=firsts.__getitem__)
        yield row("time to the first batch", soonest, ours["first_batch_s"] / firsts[soonest], 1)


def _setting(record: dict[str, Any]) -> str:
    text = {
        "auto": "own tuner",
        "1 threads": "1 thread",
        "0 threads": "no workers",
        "0 processes": "no workers",
    }
    return str(text.get(record["setting"], record["setting"])) + ("" if record["swept"] else " (not swept)")


def _details(series: Series) -> str:
    head = ["Loader", "Rows a second (range)", "mdpipe over it", "CPU s a 1,000 rows"]
    if series.records:
        head += ["Setting", "Memory, MB", "First batch, s", "Ready batch, µs: median, p99"]
    rows = []
    for loader, turns in series.turns.items():
        each = series.rates(loader)
        cpu_s = median(1000 * turn["cpu_s"] / turn["rows"] for turn in turns)
        rate = f"{median(each):,.0f} ({min(each):,.0f}–{max(each):,.0f})"
        row = [LOADERS[loader].title, rate, _ratio(series, loader), f"{cpu_s:.3g}"]
        if record := series.records.get(loader):
            waits = (record.get("ready", {}).get(key) for key in ("median_s", "p99_s"))
            row += [
                _setting(record),
                f"{record['memory_bytes'] / 1e6:,.0f}" if "memory_bytes" in record else "",
                f"{record['first_batch_s']:.2f}",
                ", ".join(f"{wait * 1e6:.0f}" for wait in waits if wait is not None),
            ]
        rows.append(row)
    return f"### {series.title}\n\n{table(head, rows)}"


def _conditions(results: dict[str, Any]) -> str:
    runs: dict[str, list[str]] = {}
    notes, versions = [], set()
    for name, run in results.items():
        how = "{machine}, {date}, {data} data, {rounds} rounds of {seconds:g} s".format(**run)
        runs.setdefault(how, []).append(f"`{name}`")
        shares = [turn["foreign"] for record in run["loaders"].values() for turn in record.get("turns", ())]
        if shares and median(shares) >= statistics.DISTURBED_SHARE:
            notes.append(
                f"- **`{name}` was disturbed:** other programs took {median(shares):.0%} of the machine."
            )
        for loader, record in run["loaders"].items():
            versions |= {" ".join(each) for each in record.get("versions", {}).items()}
            if "error" in record:
                notes.append(f"- **{LOADERS[loader].title} failed on `{name}`:** {record['error']}.")
    lines = [f"- {', '.join(names)}: {how}." for how, names in runs.items()]
    return "\n".join([*lines, f"- Versions: {', '.join(sorted(versions))}.", *notes]) + "\n"


def tables(results: dict[str, Any]) -> str:
    every = list(all_series(results))
    ours = [series for series in every if "mdpipe" in series.turns]
    speed = [row for series in ours for row in _speed_targets(series)]
    costs = [row for series in ours if series.records for row in _cost_targets(series)]
    parts = [
        table(["Workload", "Against", "Rows a second, mdpipe over it", "Target", "Noise", "Result"], speed),
        table(["Workload", "Figure", "Against", "mdpipe over it", "Target", "Result"], costs),
        _conditions(results),
        *map(_details, every),
    ]
    return "\n".join(filter(None, parts))


def around_results(page: Path) -> tuple[str, str]:
    before, _, rest = (page.read_text("utf-8") if page.exists() else f"{BEGIN}{END}\n").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise SystemExit(f"{page} must hold {BEGIN} and then {END}")
    return before, after


def rewrite_page(folder: Path, results: dict[str, Any]) -> None:
    from . import chart

    every = list(all_series(results))
    if not every:
        raise SystemExit(f"{folder / 'benchmarks.json'} holds no result to draw")
    page = folder / "benchmarks.md"
    before, after = around_results(page)
    panels = {each.title: {loader: each.rates(loader) for loader in each.turns} for each in every}
    write_atomically(folder / "benchmarks.svg", chart.draw(panels))
    picture = "![Rows a second of each loader on each workload](benchmarks.svg)"
    write_atomically(page, f"{before}{BEGIN}\n{picture}\n\n{tables(results)}{END}{after}")
    print(f"Wrote {page}")
