"""A pipeline's numbered ops, without their code, so that the supervisor never loads any."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from mdpipe._plan.settings import Settings
from mdpipe._plan.traits import Traits


class PoolSize(NamedTuple):
    """None leaves a size to the settings."""

    workers: int | None = None
    depth: int | None = None
    min_workers: int = 1
    max_workers: int | None = None


class Calls(NamedTuple):
    """How the user's function may be called."""

    concurrency: int | Literal["auto"] | None = None  # rows in flight in a worker; None: it has not opted in
    retries: int = 0
    per_unit: int = 1  # calls for one unit of work: a DataLoader's unit is a batch


class BufferInfo(NamedTuple):
    """The rows that an op keeps, in words, for a warning about memory."""

    name: str  # "10,000-row shuffle buffer"
    advice: str  # how to make it smaller
    rows: int = 0  # when it is full, if that is known


class RngId(NamedTuple):
    """What keys an op's draws. It counts from the source, so appending an op changes no draw."""

    source: int  # the first one that it reads from
    distance: int  # in ops with a pool


@dataclass(frozen=True, eq=False)
class PlanNode:
    name: str  # "MapOp(ID:3)"; an op with no pool has no ID
    traits: Traits
    inputs: tuple[PlanNode, ...] = ()
    number: int = 0  # its place in `walk`
    stage: int = -1  # its place among the ops that are shipped to workers; -1 if it has no work to do
    rng_id: RngId = RngId(0, 0)  # noqa: RUF009
    pool: PoolSize = PoolSize()  # noqa: RUF009
    calls: Calls = Calls()  # noqa: RUF009
    functions: tuple[str, ...] = ()  # the names of the parts of its work that are timed apart
    align: int = 1  # the size of the batch that its rows will join
    rows_per_step: float | None = None
    distinct_rows: int = 0  # that all passes choose from, where the sources tell
    buffer: BufferInfo | None = None
    may_share: bool = False  # it is on a branch, and its first worker may share a process with other ops'
    remote: bool = False  # its workers are on the plan's cluster
    includes: tuple[PlanNode, ...] = ()  # remote ops before it that run inside its workers, sources first

    def walk(self) -> Iterator[PlanNode]:
        """Sources first."""
        for child in self.inputs:
            yield from child.walk()
        yield self

    def seekable(self) -> bool:
        """Whether any row can be reached without a journal."""
        own = self.traits.direct and self.traits.one_to_one and not self.traits.stateful
        return own and all(child.seekable() for child in self.inputs)

    @cached_property
    def follows_mix(self) -> bool:
        """If so, its record must say just how much of its input was used, whatever was prefetched."""
        return any(child.traits.mixes or child.follows_mix for child in self.inputs)

    def pools_before(self) -> Iterator[PlanNode]:
        """The nearest nodes upstream that have a pool."""
        for child in self.inputs:
            yield from (child,) if child.traits.pooled else child.pools_before()


@dataclass(frozen=True)
class Plan:
    """A stage is a node with a pool. Its op is `ops[node.stage]`, in a list that travels beside the plan."""

    root: PlanNode
    stages: tuple[PlanNode, ...]
    settings: Settings
    epochs: int | None
    captions: tuple[str, ...] = ()  # what each stage was given, for a profile
    quiet: bool = False  # it only answers a question about the dataset, and no profile shows it
    cached_images: tuple[int, int] = (0, 0)  # the bytes and images that a saved AutoTune result kept
    cluster: Any = None  # the `_runtime.cluster.Cluster` of its remote nodes
    cacheable: frozenset[int] = frozenset()  # the stages that a `cache()` could follow
    offloadable: frozenset[int] = frozenset()  # the maps that `offload=True` would change
    stores: tuple[Any, ...] = ()  # the `_store.file.MemoryFile` of each cache, which the budget counts
