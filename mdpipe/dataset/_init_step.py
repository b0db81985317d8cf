"""`set_init_step`: going to a step for which no state was saved."""

from __future__ import annotations

from typing import Any

from mdpipe._schedule.resume import Cursor
from mdpipe.dataset._graph import Node
from mdpipe.dataset._iterator import Iterator


def go_to(rows: Iterator[Any], root: Node, epoch: int, step: int) -> None:
    run = rows._run
    rows.set_epoch(epoch)
    if run.plan.settings.error_mode != "skip" and all(map(_needs_no_record, root.walk())):
        run.move_to(Cursor(run.seed, epoch, step, {}), epoch)
        return
    for _ in range(step):
        if run.next() is None:
            raise ValueError(f"set_init_step needs step {step} of an epoch, and that epoch is shorter")


def _needs_no_record(node: Node) -> bool:
    """Whether its place follows from the step by arithmetic alone."""
    traits = node.traits
    return traits.one_to_one and not traits.repeats and not traits.sequential and len(node.inputs) < 2
