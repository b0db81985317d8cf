"""The frozen graph of a pipeline, and the plan that numbers its ops."""

from __future__ import annotations

import copy
import enum
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Edit = tuple[tuple[str, ...], tuple[str, ...] | None]
"""Column names and their new names, or None to keep just those columns."""


class Kind(enum.Enum):
    INDEXED = "indexed"  # a source whose unit of work is a row
    BLOCKS = "blocks"  # a source whose unit is a block of rows, read from its start
    GROUPS = "groups"  # a unit is `group` input rows, and gives any number of rows
    SEQUENCE = "sequence"  # one worker that keeps rows between chunks
    TAKE = "take"
    SKIP = "skip"
    REPEAT = "repeat"
    CONCAT = "concat"
    INTERLEAVE = "interleave"  # a row from each input in turn, until all have ended
    EDIT = "edit"


MAX_WORKERS = 2048
MAX_DEPTH = 128
POOLED = (Kind.INDEXED, Kind.BLOCKS, Kind.GROUPS, Kind.SEQUENCE)


@dataclass(frozen=True)
class Settings:
    """A snapshot of `config`."""

    seed: int | None = None
    workers: int = 2
    depth: int = 2
    debug: bool = False
    error_mode: str = "return"
    max_bad_share: float = 0.1
    max_row_bytes: int = 2**31
    stall_warning_s: float = 300
    row_timeout_s: float | None = None
    start_method: str = "spawn"
    autotune: bool = False
    autotune_prefix: str | None = None
    autotune_interval_ms: int = 100
    monitor_interval_ms: int = 1000
    policy: str = "model"
    cadence: str = "auto"
    cpu_budget: float | None = None
    memory_budget: int | None = None
    ordered: bool = True
    local_ranks: int = 1
    host_cores: int = 0  # of all local ranks, which only the trainer can find out; 0: not known
    portable: bool = False
    cluster: tuple[str, str] | None = None  # Ray's address, and its runtime_env as JSON
    chunk_units: int | None = None  # fixed, for tests and benchmarks; None follows the cost of a row


@dataclass(frozen=True, eq=False)
class Node:
    kind: Kind
    label: str  # "MapOp"
    inputs: tuple[Node, ...] = ()
    op: Any = None  # the work; a plan keeps it apart, so that the supervisor never loads it
    columns: tuple[str, ...] | None = None  # None: known only from a row
    params: Mapping[str, Any] = field(default_factory=dict)  # the arguments as given
    count: int | None = None  # units of a source, rows to take or skip, repeats; None: no end
    edit: Edit | None = None
    group: int = 1
    exact: bool = True  # each unit gives one row, so a cursor needs no journal
    fallible: bool = False  # the error mode applies to its rows
    batches: bool = False  # its rows are batches of its input's
    sequential: bool = False  # a pool of one
    stateful: bool = False  # its state can be rebuilt only by running it from the start
    fed: int = 0  # a source whose indices come from the trainer, this many at a time
    feed: Any = None  # what gives them; it stays in the trainer
    steps_per_epoch: int | None = None  # on a sharded source; it applies to the whole pipeline
    workers: int | None = None
    depth: int | None = None
    min_workers: int = 1
    max_workers: int | None = None
    cluster: str | None = None  # it runs on the Ray cluster at this address; empty: the default one
    # Set by the plan.
    number: int = -1
    stage: int = -1
    name: str = ""
    salt: tuple[int, int] = (0, 0)  # first source, and distance from it: appending changes no draw
    align: int = 1  # the size of the batch that its rows will join
    rows_per_step: float | None = None
    fused: bool = False  # it has no pool, and runs inside the op that reads it
    stays_remote: bool = False  # the op that reads it is remote too

    @property
    def remote(self) -> bool:
        return self.cluster is not None

    def walk(self) -> Iterator[Node]:
        """Sources first."""
        for child in self.inputs:
            yield from child.walk()
        yield self

    def seekable(self) -> bool:
        """Whether any row can be reached without a journal."""
        plain = self.kind in (Kind.INDEXED, Kind.GROUPS, Kind.EDIT, Kind.TAKE, Kind.SKIP)
        return plain and self.exact and not self.stateful and all(c.seekable() for c in self.inputs)

    def feeders(self) -> Iterator[Node]:
        """The nearest pooled nodes upstream."""
        for child in self.inputs:
            yield from (child,) if child.kind in POOLED and not child.fused else child.feeders()


@dataclass(frozen=True)
class Plan:
    """Plain data: a stage is a node with a pool, and its op is `ops[node.stage]` beside the plan."""

    root: Node
    stages: tuple[Node, ...]
    settings: Settings
    epochs: int | None
    captions: tuple[str, ...] = ()  # what each stage was given, for a profile
    quiet: bool = False  # it only answers a question about the dataset, and no profile shows it


def _refuse_cut_state(node: Node, again: bool, cut: Node | None = None, counted: bool = False) -> None:
    """A stateful function must not see prefetched rows past a cut, if it will be used `again` afterwards.

    A `take` that is `counted` through ops with one row for each unit stops it at the right row.
    """
    if node.stateful and cut is not None and not (counted and node.exact):
        raise ValueError(
            f"{node.name} is stateful, and the {cut.label} after it may stop reading early, so its state in "
            "the next pass would depend on prefetching; put the map after that op, or run a single pass"
        )
    if again and node.kind is Kind.TAKE:
        cut, counted = node, cut is None or counted
    elif again and len(node.inputs) > 1 and node.kind in POOLED:
        cut, counted = node, False
    else:
        counted &= node.kind in (Kind.GROUPS, Kind.EDIT, Kind.SKIP) and node.exact
    for child in node.inputs:
        _refuse_cut_state(child, again or node.kind is Kind.REPEAT, cut, counted)


def make_plan(root: Node, settings: Settings, epochs: int | None) -> tuple[Plan, list[Any]]:
    ops: list[Any] = []
    seen: Counter[str] = Counter()
    total = sum(node.kind in POOLED for node in root.walk())

    def number(node: Node, align: int, per_step: float | None) -> Node:
        keeps_rows = node.exact and not node.batches and node.kind is not Kind.SEQUENCE
        if node.batches and node.kind is Kind.GROUPS:
            below = node.group, per_step and per_step * node.group
        elif node.kind is Kind.INTERLEAVE:
            below = 1, per_step and per_step / len(node.inputs)
        elif keeps_rows or node.group > 1 or node.label == "ShuffleOp":
            below = (align if keeps_rows else node.group), None if node.kind is Kind.CONCAT else per_step
        else:
            below = 1, None
        inputs = tuple(number(child, *below) for child in node.inputs)
        if inputs:
            salt = (inputs[0].salt[0], inputs[0].salt[1] + (node.kind in POOLED))
        else:
            salt = (seen["sources"], 0)
            seen["sources"] += 1
        placed = replace(node, inputs=inputs, op=None, feed=None, params={}, number=seen["nodes"], salt=salt)
        seen["nodes"] += 1
        if node.kind not in POOLED:
            return placed
        ops.append(copy.copy(node.op))
        most = 1 if node.sequential else node.max_workers
        workers = max(node.workers or settings.workers, node.min_workers)
        return replace(
            placed,
            stage=len(ops) - 1,
            name=f"{node.label}(ID:{total - len(ops) + 2})",
            exact=node.exact and not (node.fallible and settings.error_mode == "skip"),
            workers=min(workers, most or workers),
            max_workers=most,
            depth=node.depth or settings.depth,
            align=align if node.group == 1 else 1,
            rows_per_step=per_step,
        )

    numbered = number(root, 1, 1.0)
    _refuse_cut_state(numbered, again=epochs != 1)
    stages = tuple(node for node in numbered.walk() if node.kind in POOLED)
    return Plan(numbered, stages, settings, epochs), ops
