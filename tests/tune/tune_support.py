"""Invented windows, and the way to the simulator and the HTTP server in scripts/."""

import sys
from pathlib import Path

from mdpipe._metrics.window import Budget, OpWindow, Window

sys.path.append(str(Path(__file__).parents[2] / "scripts"))
from benchmark import service
from simulation import simulator

__all__ = ["MIB", "ROOMY", "changes", "op", "service", "simulator", "window"]

MIB = 2**20
ROOMY = Budget(cores=16, memory_bytes=2**34, processes=256)


def op(name, inputs=(), workers=2, depth=4, full=0.6, cpu=0.5, **fields):
    """An op over one second: its ring is `full`, and each worker uses `cpu` of a core."""
    measured = {
        "rows": 3200,
        "rows_taken": 3200,
        "chunks": 100,
        "busy_s": cpu * workers,
        "cpu_s": cpu * workers,
    }
    return OpWindow(name, tuple(inputs), workers, depth, occupancy=full * depth, **{**measured, **fields})


def window(*ops, **fields):
    last = ops[-1]
    usual = {"epoch_end": True, "steps": 100, "device_size": last.occupancy, "device_capacity": last.depth}
    return Window(**{"start_s": 0.0, "duration_s": 1.0, "ops": ops, **usual, **fields})


def changes(actions):
    return {(action.op, action.setting): action.new for action in actions}
