"""A snapshot of a pipeline, for its user."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mdpipe._metrics.text import Rows, html_table, markup, show_bytes, text_table


@dataclass(frozen=True)
class OpStats:
    """One op with a pool."""

    name: str
    """Such as "MapOp(ID:3)". IDs grow toward the source."""
    num_parallel_workers: int
    prefetch_size: int
    """How many finished slots may wait in its ring."""
    pids: tuple[int, ...] = ()
    occupancy: float = 0.0
    """How full its ring was lately, from 0 to 1. The slow op's is low, and its input's is high."""
    cpu_percent: float = 0.0
    """Lately, for each worker. Near 100 it computes; low in a slow op, it waits or lacks a core."""
    shared_bytes: int = 0
    """What its ring holds, without the batches that were delivered."""
    rows: int = 0
    """Rows that it has made, prefetched ones included."""
    restarts: int = 0
    """Workers that died and were replaced."""
    remote: bool = False
    """Whether its workers are Ray actors. It then has no `pids`."""
    actors: tuple[tuple[str, int], ...] = ()
    """For each actor that runs, its node's address and its pid there."""
    includes: tuple[str, ...] = ()
    """Remote ops before it that run inside its workers, and so are not listed themselves."""
    concurrency: int = 1
    """The rows that each worker may have in flight."""
    retries: int = 0
    """Calls that failed and were made again."""
    cache_hits: int = 0
    """Images that came from AutoTune's cache, and so were not decoded."""
    drawn: tuple[int, ...] = ()
    """For a mix, the rows that each dataset gave to delivered items and buffers, over epochs and resumes."""


@dataclass(frozen=True)
class BadRow:
    """A row that was skipped or replaced."""

    op: str
    index: int | None
    """Its index in its source."""
    path: str | None
    cause: str


@dataclass(frozen=True)
class Stats:
    """What `iterator.stats()` returns. It prints as a table, and shows as one in a notebook."""

    ops: tuple[OpStats, ...]
    """Sources first."""
    supervisor_pid: int | None = None
    """None in debug mode."""
    shared_bytes: int = 0
    """What all rings hold, without the batches that were delivered."""
    bottleneck: str | None = None
    """Either "data" or "network", or None until there is evidence."""
    steps: int = 0
    """Items delivered, over all epochs."""
    wait_s: float = 0.0
    """How long the trainer has waited for them."""
    bad_rows: tuple[BadRow, ...] = ()
    """Each once, in the order found; the first 10,000 are kept."""
    cache_bytes: int = 0
    """The memory in which AutoTune keeps decoded images."""

    def as_flat_dict(self, prefix: str = "mdpipe/") -> dict[str, float]:
        """Every figure under one key, for TensorBoard or any logger.

        Keys are such as "mdpipe/wait_s" and "mdpipe/MapOp_3/retries". "bad_rows" is a count, and
        "data_bound" is 1 when the bottleneck is the data, else 0.
        """
        flat = _figures(self, prefix)
        flat.pop(f"{prefix}supervisor_pid", None)
        flat[f"{prefix}data_bound"] = int(self.bottleneck == "data")
        flat[f"{prefix}bad_rows"] = len(self.bad_rows)
        for op in self.ops:
            name = re.sub(r"\(ID:(\d+)\)", r"_\1", op.name)  # some loggers refuse brackets in a key
            flat |= _figures(op, f"{prefix}{name}/")
            flat |= {f"{prefix}{name}/drawn_{number}": rows for number, rows in enumerate(op.drawn)}
        return flat

    def _table(self) -> Rows:
        columns: dict[str, Callable[[OpStats], object]] = {
            "op": lambda op: op.name,
            "workers": lambda op: op.num_parallel_workers,
            "depth": lambda op: op.prefetch_size,
            "ring fill": lambda op: f"{op.occupancy:.0%}",
            "cpu/worker": lambda op: f"{op.cpu_percent:.0f}%",
            "memory": lambda op: show_bytes(op.shared_bytes),
            "rows": lambda op: f"{op.rows:,}",
            "restarts": lambda op: op.restarts,
        }
        if any(op.concurrency > 1 for op in self.ops):
            columns["concurrency"] = lambda op: op.concurrency
        if any(op.retries for op in self.ops):
            columns["retries"] = lambda op: f"{op.retries:,}"
        if any(op.cache_hits for op in self.ops):
            columns["cache hits"] = lambda op: f"{op.cache_hits:,}"
        if any(op.drawn for op in self.ops):
            columns["drawn"] = lambda op: " + ".join(f"{rows:,}" for rows in op.drawn)
        return [list(columns), *([str(cell(op)) for cell in columns.values()] for op in self.ops)]

    def _summary(self) -> str:
        return (
            f"bottleneck: {self.bottleneck or 'not known yet'}; steps: {self.steps:,}; "
            f"waited: {self.wait_s:,.2f} s; bad rows: {len(self.bad_rows):,}"
        ) + (f"; cached images: {show_bytes(self.cache_bytes)}" if self.cache_bytes else "")

    def __str__(self) -> str:
        return f"{text_table(self._table())}\n{self._summary()}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return f"{html_table(self._table())}<p>{markup(self._summary())}</p>"


def _figures(record: object, prefix: str) -> dict[str, float]:
    return {prefix + name: value for name, value in vars(record).items() if type(value) in (int, float)}
