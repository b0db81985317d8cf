"""Two ranks that a real launcher starts on this host each get half of the rows, and half of the host."""

import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

REPORT = """
import json, os, sys
import mdpipe as ds

def report():
    ds.config.set_debug_mode(True)
    rows = [row.item() for (row,) in ds.NumpySlicesDataset(list(range(6)), shuffle=False).shard()]
    with open(f"report-{os.getpid()}", "w") as file:
        json.dump([rows, ds.config._snapshot().local_ranks], file)
"""


def check(folder, script, launcher=(sys.executable,), **variables):
    (folder / "train.py").write_text(REPORT + textwrap.dedent(script))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"} | variables
    job = subprocess.run(
        [*launcher, "train.py"], cwd=folder, env=environment, capture_output=True, text=True, timeout=250
    )
    assert job.returncode == 0, job.stderr
    reports = sorted(json.loads(path.read_text()) for path in folder.glob("report-*"))
    assert reports == [[[0, 2, 4], 2], [[1, 3, 5], 2]], job.stderr
    assert "mdpipe:" not in job.stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_the_group_of_ranks_that_one_srun_task_starts_wins(tmp_path):
    pytest.importorskip("torch")
    script = """
        import torch

        def rank(number):
            store = f"file://{os.getcwd()}/store"
            torch.distributed.init_process_group("gloo", store, rank=number, world_size=2)
            report()
            torch.distributed.destroy_process_group()

        torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
    """
    check(tmp_path, script, SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="1", SLURM_STEP_TASKS_PER_NODE="1")


def test_a_group_that_meets_on_loopback_is_on_one_host(tmp_path):
    pytest.importorskip("torch")
    script = """
        import torch

        def rank(number):
            address = f"tcp://127.0.0.1:{os.environ['PORT']}"
            torch.distributed.init_process_group("gloo", address, rank=number, world_size=2)
            report()
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()

        torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
    """
    check(tmp_path, script, PORT=free_port())


def test_lightnings_own_launch(tmp_path):
    pytest.importorskip("lightning")
    script = """
        from lightning.fabric import Fabric

        if "LOCAL_RANK" in os.environ:  # the second rank, before the group has started
            report()
        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        if fabric.is_global_zero:
            report()
        fabric.barrier()
    """
    check(tmp_path, script)


def test_mpich(tmp_path):
    if not (mpiexec := shutil.which("mpiexec.hydra")):
        pytest.skip("MPICH is not installed")
    script = "report(); assert 'torch' not in sys.modules"
    check(tmp_path, script, [mpiexec, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2", sys.executable])


def test_jax_distributed(tmp_path):
    pytest.importorskip("jax")
    script = """
        import subprocess, jax

        first = len(sys.argv) == 1
        second = first and subprocess.Popen([sys.executable, __file__, "second"])
        address = f"127.0.0.1:{os.environ['PORT']}"
        jax.distributed.initialize(address, 2, 0 if first else 1, coordinator_bind_address=address)
        report()
        jax.distributed.shutdown()
        sys.exit(second and second.wait())
    """
    check(tmp_path, script, PORT=free_port())


def test_msrun(tmp_path):
    if not (msrun := shutil.which("msrun", path=os.path.dirname(sys.executable))):
        pytest.skip("MindSpore is not installed")
    script = "os.environ['MS_ROLE'] == 'MS_SCHED' or report()"
    options = ["--worker_num=2", "--local_worker_num=2", f"--master_port={free_port()}", "--join=True"]
    check(tmp_path, script, [msrun, *options], PATH=os.path.dirname(msrun) + os.pathsep + os.environ["PATH"])
