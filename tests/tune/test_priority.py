"""Workers get niceness only where it is the job itself that crowds its trainer."""

import os

import pytest
from support import numbers
from tune_support import op, window

from mdpipe._runtime.supervisor.priority import Priority


@pytest.mark.parametrize(
    ("workers_s", "trainer_s", "more"),
    [(1.0, 0.9, 5), (0.5, 0.4, 0), (1.9, 0.05, 0)],
    ids=["a full machine", "other programs have half", "an idle trainer"],
)
def test_niceness_follows_the_load(workers_s, trainer_s, more):
    with numbers(100).create_tuple_iterator() as rows:
        next(rows)
        pids, priority = rows.stats().ops[0].pids, Priority()
        for _ in range(3):
            priority.observe(window(op("a", cpu_s=workers_s), trainer_cpu_s=trainer_s), 2, pids)
        assert {os.getpriority(os.PRIO_PROCESS, pid) for pid in pids} == {min(19, os.nice(0) + more)}
