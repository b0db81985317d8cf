"""All that the processes say to each other. None of it is row data."""

from __future__ import annotations

from typing import Any, NamedTuple

from mdpipe._metrics.stats import Stats
from mdpipe._metrics.window import Budget, OpWindow, Verdict, Window
from mdpipe._plan.errors import Failure
from mdpipe._plan.plan import Plan
from mdpipe._schedule.op_run import End
from mdpipe._schedule.resume import Cursor, Notice, RunId
from mdpipe._schedule.task import Piece, TaskResult, TaskSpec
from mdpipe._tune.actions import Action

Sizes = dict[str, tuple[int, int, int | None]]  # workers, depth and concurrency, by op name


# From the trainer to the supervisor.


class Open(NamedTuple):
    """With four descriptors: the pipeline's channel, its template's, its segment, and its stack file."""

    plan: Plan
    template_pid: int
    sizes: Sizes
    restartable: bool = False  # a new template would load the very same ops, as a fork of the trainer may not


class Ship(NamedTuple):
    """With the descriptor of the pickled ops. It goes on to the template, and all workers are replaced."""

    template_pid: int | None = None  # of a new template, whose channel is a second descriptor
    snapshot_bytes: int = 0


class Start(NamedTuple):
    generation: int  # counts the rewinds, so that the trainer can ignore what was sent before this one
    cursor: Cursor
    stop_epoch: int | None


class Took(NamedTuple):
    number: int  # this delivery, and any before it, has left the device ring
    released: list[int]  # deliveries of which no view is left


class Supply(NamedTuple):
    """Answers an IndexRequest."""

    generation: int
    run: RunId
    items: list[Any]


# Requests of the trainer's. It waits for the answer: a Report to the last three, and Done to the others.


class EndEpoch(NamedTuple):
    epoch: int


class Retire(NamedTuple):
    """The template and its workers go. The trainer sees them gone before it starts any work again."""


class ResizePool(NamedTuple):
    op: str
    workers: int | None
    depth: int | None
    concurrency: int | None = None


class SetProfiled(NamedTuple):
    on: bool


class GetStats(NamedTuple):
    pass


class Explain(NamedTuple):
    pass


class Finish(NamedTuple):
    pass


Request = EndEpoch | Retire | ResizePool | SetProfiled | GetStats | Explain | Finish


# From the supervisor to the trainer.


class Done(NamedTuple):
    pass


class Tuned(NamedTuple):
    """What a saved AutoTune result is made from."""

    ops: tuple[OpWindow, ...]
    budget: Budget
    steps: int
    cached_images: tuple[int, int] = (0, 0)  # their bytes and their number


class Report(NamedTuple):
    stats: Stats
    explanation: str = ""  # for Explain and Finish
    tuned: Tuned | None = None  # for Finish


class Deliver(NamedTuple):
    generation: int
    notices: list[Notice]
    number: int
    piece: Piece


class Lost(NamedTuple):
    """Work was lost that only a rewind can redo. A remote worker says it too, of its task's input."""

    failure: Failure  # to raise if rewinding does not help
    template: bool = False  # the template must be started again too
    loaded: bool | None = True  # False: it could not load the ops; None: it died before it had
    sizes: Sizes | None = None
    gave_way: bool = False  # nothing died: the pipeline was idle, and another needed its memory


GAVE_WAY = Lost(Failure("The pipeline", "other pipelines keep taking its memory"), gave_way=True)


class Event(NamedTuple):
    generation: int
    notices: list[Notice]
    content: End | Failure | Lost | None  # None: there are only notices


class Log(NamedTuple):
    level: int
    text: str
    final: bool = False


class Measured(NamedTuple):
    """For the profiler."""

    closed_s: float  # on the monotonic clock
    window: Window
    actions: list[Action]  # since the last one
    verdict: Verdict | None  # now and then


# Between the supervisor and the template.


class Spawn(NamedTuple):
    """With the descriptor of the worker's channel."""

    stage: int
    worker: int
    cell: int  # its status cell, which also names it in these messages
    pool_size: int
    group: int = 0  # workers with the same number, if it is not 0, share a process


class Spawned(NamedTuple):
    cell: int
    pid: int | None  # None: it failed, or is remote
    error: str = ""


class Exited(NamedTuple):
    cell: int
    code: int  # minus the signal's number, if one ended it
    cause: str = ""  # of a remote worker, which has no code
    others: tuple[int, ...] = ()  # the cells of workers that shared its process


class LoadFailed(NamedTuple):
    failure: Failure


class ClusterSize(NamedTuple):
    """Sent once the cluster is reached, and again when its size changes."""

    cores: float
    max_workers: int  # more could not be placed
    link_pid: int  # of the local process that talks to it, whose CPU time counts as the supervisor's


class RemoteChunk(NamedTuple):
    """Where a chunk lies if it is on the cluster. Sent to the template, it lets the chunk go."""

    number: int


# Between the supervisor and a worker, besides TaskSpec and TaskResult.


class Ready(NamedTuple):
    place: tuple[str, int] | None = None  # of a remote worker: its machine's address, and its pid there
    label: str = ""  # that place in words


class Relayed(NamedTuple):
    """From a worker or the template to the trainer. The supervisor passes it on unread."""

    payload: bytes


class NeedSlot(NamedTuple):
    size: int


class Granted(NamedTuple):
    extent: tuple[int, int] | None
    refusal: str = ""


ALL = (
    TaskSpec, TaskResult, Open, Ship, Start, Took, Supply,
    EndEpoch, Retire, ResizePool, SetProfiled, GetStats, Explain, Finish,
    Done, Report, Deliver, Lost, Event, Log, Measured,
    Spawn, Spawned, Exited, LoadFailed, ClusterSize, RemoteChunk, Ready, Relayed, NeedSlot, Granted,
)  # fmt: skip
