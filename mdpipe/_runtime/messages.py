"""All that the processes say to each other. None of it is row data."""

from __future__ import annotations

from typing import Any, NamedTuple

from mdpipe._plan.errors import Failure
from mdpipe._plan.graph import Plan
from mdpipe._plan.work import Held, Outcome, Piece, Work

Notes = list[tuple[Any, Any]]
Sizes = dict[str, tuple[int, int]]  # workers and depth, by op name


class Open(NamedTuple):
    """With four descriptors: the pipeline's channel, its template's, its segment, and its stack file."""

    plan: Plan
    template_pid: int
    sizes: Sizes


# From the trainer to the supervisor.


class Ship(NamedTuple):
    """With the descriptor of the pickled ops. It goes on to the template, and all workers are replaced."""

    template_pid: int | None = None  # of a new template, whose channel is a second descriptor


class Start(NamedTuple):
    generation: int
    cursor: Any
    stop_epoch: int | None


class Took(NamedTuple):
    number: int  # this delivery, and any before it, has left the device ring
    released: list[int]  # deliveries of which no view is left


class Supply(NamedTuple):
    generation: int
    place: Any
    items: list[Any]


class Call(NamedTuple):
    """Answered by one Reply."""

    method: str
    arguments: tuple[Any, ...] = ()


# From the supervisor to the trainer.


class Deliver(NamedTuple):
    generation: int
    notes: Notes
    number: int
    piece: Piece


class Event(NamedTuple):
    generation: int
    notes: Notes
    content: Any  # END, a Failure, a Lost, or None when there are only notes


class Lost(NamedTuple):
    """Work was lost that only a rewind can redo."""

    failure: Failure  # to raise if rewinding does not help
    template: bool = False  # the template must be started again too
    loaded: bool | None = True  # False: it could not load the ops; None: it died before it had
    sizes: Sizes | None = None


class Log(NamedTuple):
    level: int
    text: str
    final: bool = False


class Sampled(NamedTuple):
    """For the profiler."""

    closed_s: float  # on the monotonic clock
    window: Any
    actions: list[Any]  # since the last one
    verdict: Any  # now and then


class Reply(NamedTuple):
    value: Any


# Between the supervisor and the template.


class Spawn(NamedTuple):
    """With the descriptor of the worker's channel."""

    stage: int
    worker: int
    seat: int
    pool_size: int


class Spawned(NamedTuple):
    seat: int
    pid: int | None  # None: it failed, or is remote
    error: str = ""


class Exited(NamedTuple):
    seat: int
    code: int  # minus the signal's number, if one ended it
    cause: str = ""  # of a remote worker, which has no code


class LoadFailed(NamedTuple):
    failure: Failure


# From the template to its gateway and back. It also passes on Spawn, Held, Spawned, Exited and Log.

ACTORS_PER_CORE = 16  # each reserves this part of a CPU, so that waiting ops can outnumber the cores


class ShipRemote(NamedTuple):
    """With two descriptors of pickled ops, unless there is a refusal."""

    plan: Plan
    paths: dict[int, str]  # by source: a file that every node must see
    refusal: str


class Joined(NamedTuple):
    """Sent again when the cluster's size changes."""

    cores: float
    gateway_pid: int


# Between the supervisor and a worker, besides Work and Outcome.


class Ready(NamedTuple):
    actor: tuple[str, int] | None = None  # of a remote worker: its node's address, and its pid there


class Relayed(NamedTuple):
    """From a worker or the template to the trainer. The supervisor passes it on unread."""

    payload: bytes


class NeedSlot(NamedTuple):
    size: int


class Granted(NamedTuple):
    extent: tuple[int, int] | None
    refusal: str = ""


ALL = (
    Work, Outcome, Open, Ship, Start, Took, Supply, Call, Deliver, Event, Log, Sampled, Reply,
    Spawn, Spawned, Exited, LoadFailed, Ready, NeedSlot, Granted,
    ShipRemote, Joined, Held, Lost, Relayed,
)  # fmt: skip
