"""Runs the demo as a user does, in a process of its own, with a cache of its own."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]


@dataclass
class Run:
    code: int
    out: str
    err: str
    saved: dict | None

    @property
    def losses(self):
        return [epoch["loss"] for epoch in self.saved["epochs"]]

    @property
    def settings(self):
        return {(op["num_parallel_workers"], op["prefetch_size"]) for op in self.saved["tree"]}


def environment(folder):
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(("MDPIPE_", "PYTHONPATH"))
    }
    return {**kept, "XDG_CACHE_HOME": str(folder / "cache"), "no_proxy": "127.0.0.1"}


def run_demo(folder, *arguments, start=(sys.executable, "-m", "mdpipe.demo"), check=True, **variables):
    saved = folder / "result.json"
    saved.unlink(missing_ok=True)
    command = [*start, "--json", saved.name, *map(str, arguments)]
    env = {**environment(folder), **variables}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return Run(
        done.returncode, done.stdout, done.stderr, json.loads(saved.read_text()) if saved.exists() else None
    )


def small_data(folder, train_rows=96):
    from mdpipe.demo import _stand_in

    (folder / "data").mkdir()
    _stand_in.write(folder / "data", train_rows, test_rows=100)
    return folder / "data"
