"""One task's overlapped calls. Each queues for the service, waits, and then computes under the GIL."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from .parts import Pool

Later = Callable[[float, Callable[[], None]], None]  # spend that many seconds, then call back


@dataclass
class Flight:
    """As with real threads, a wait for the GIL or a core shows only as a longer call."""

    pool: Pool
    rows: int
    now: Callable[[], float]
    wait: Later
    compute: Later
    jitter: Callable[[], float]
    landed: Callable[[float], None]  # with the sum of the calls' durations
    _begun: int = 0
    _done: int = 0
    _in_flight_s: float = 0.0
    _runnable: deque[float] = field(default_factory=deque)  # each call's start; the first holds the GIL

    def __post_init__(self) -> None:
        for _ in range(min(self.rows, self.pool.stage.concurrency)):
            self._begin()

    def _begin(self) -> None:
        pool, began_s = self.pool, self.now()
        self._begun += 1

        def serve() -> None:
            pool.waiting += 1
            self.wait(pool.op.wait_s * self.jitter(), served)

        def served() -> None:
            pool.waiting -= 1
            while pool.queue and pool.waiting < pool.op.served:
                pool.queue.popleft()()
            self._runnable.append(began_s)
            if len(self._runnable) == 1:
                self.compute(pool.op.cpu_s, self._computed)

        if pool.waiting < pool.op.served:
            serve()
        else:
            pool.queue.append(serve)

    def _computed(self) -> None:
        self._in_flight_s += self.now() - self._runnable.popleft()
        self._done += 1
        if self._runnable:
            self.compute(self.pool.op.cpu_s, self._computed)
        if self._begun < self.rows:
            self._begin()
        elif self._done == self.rows:
            self.landed(self._in_flight_s)
