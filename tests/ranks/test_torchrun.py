"""A real DDP job over gloo, on loopback alone."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import alive, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

ROWS, BATCH, KILLED_AFTER = 240, 24, 4

TRAINER = f"""
import json, os, signal
from pathlib import Path
import numpy as np, torch, torch.distributed as dist
import mdpipe as ds

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimiser = torch.optim.SGD(model.parameters(), 0.1)
ds.config.set_num_parallel_workers(1)
dataset = ds.NumpySlicesDataset(np.arange({ROWS}), "row").shard()
dataset = dataset.map(lambda row: (row, np.float32([row / {ROWS}])), "row", ["row", "x"])
with dataset.batch({BATCH} // size).create_tuple_iterator(num_epochs=1, output_numpy=True) as batches:
    if os.path.exists("checkpoint.pt"):
        checkpoint = torch.load("checkpoint.pt")
        model.load_state_dict(checkpoint["model"])
        batches.load_state_dict(checkpoint["data"])
    for step, (rows, x) in enumerate(batches, 1):
        optimiser.zero_grad()
        (model(torch.from_numpy(x)) - 1).square().mean().backward()
        optimiser.step()
        with open(f"seen-{{size}}-{{rank}}", "a") as file:
            print(json.dumps(rows.tolist()), file=file)
        if size == 4 and step == {KILLED_AFTER}:
            if rank == 0:
                torch.save({{"model": model.state_dict(), "data": batches.state_dict()}}, "checkpoint.pt")
            Path(f"ready-{{rank}}").touch()
            signal.pause()
Path(f"weight-{{rank}}").write_text(str(model.module.weight.item()))
del os.environ["RANK"]  # as under torch.multiprocessing.spawn
ds.config.set_debug_mode(True)
assert [row for (row,) in ds.NumpySlicesDataset(np.arange(size), shuffle=False).shard()] == [rank]
dist.destroy_process_group()
"""


def torchrun(folder, ranks):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    # Port 0: one that was found free beforehand could be taken by the time that torchrun binds it.
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "train.py"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with open(folder / "log", "a") as log:
        environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
        return psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)


def kill(job):
    """SIGKILL for torchrun and its ranks. Returns the processes of their pipelines."""
    if job.poll() is not None:
        return []
    trainers, everything = job.children(), job.children(recursive=True)
    for process in (job, *trainers):
        process.send_signal(signal.SIGKILL)
    job.wait()
    return [process.pid for process in everything if process not in trainers]


def test_four_ranks_are_killed_and_two_go_on_and_each_row_is_seen_once(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(TRAINER)
    log = (tmp_path / "log").read_text

    job = torchrun(tmp_path, 4)
    try:
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 4 or job.poll() is not None, log, 150)
    finally:
        pipelines = kill(job)
    assert len(pipelines) >= 4 * 3, log()
    wait_until(lambda: not any(map(alive, pipelines)), "a pipeline outlived its rank")

    job = torchrun(tmp_path, 2)
    try:
        assert job.wait(120) == 0, log()
    finally:
        kill(job)

    seen = [list(map(json.loads, path.read_text().splitlines())) for path in sorted(tmp_path.glob("seen-*"))]
    assert [len(batches) for batches in seen] == [ROWS // BATCH - KILLED_AFTER] * 2 + [KILLED_AFTER] * 4
    assert sorted(row for batches in seen for batch in batches for row in batch) == list(range(ROWS))
    assert (tmp_path / "weight-0").read_text() == (tmp_path / "weight-1").read_text()
