"""The shard and the budget under each launcher's variables. test_real_launchers.py runs some for real."""

import os
import subprocess
import sys

import pytest
from support import first_column, numbers

import mdpipe as ds
from mdpipe._runtime import limits

SLURM = "SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=2(x3),1"
MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4"
MSRUN = "MS_ROLE=MS_WORKER MS_WORKER_NUM=14 RANK_SIZE=14"
LIGHTNING = "LOCAL_RANK=3 WORLD_SIZE=14"
SAGEMAKER = 'SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-2'


@pytest.fixture
def setenv(monkeypatch):
    ds.config.set_debug_mode(True)

    def assign(text):
        for pair in text.split():
            monkeypatch.setenv(*pair.split("="))

    return assign


def check_place(rank, size, local):
    assert first_column(numbers(56).shard()) == list(range(rank, 56, size))
    assert ds.config._snapshot().local_ranks == local


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("", (0, 1, 1)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", (5, 8, 4)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_SIZE=4", (5, 8, 4)),  # DeepSpeed
        ("RANK=5 WORLD_SIZE=8 MASTER_ADDR=localhost", (5, 8, 8)),
        ("RANK=5 WORLD_SIZE=8 NODE_RANK=2 LOCAL_RANK=1", (5, 8, 2)),
        (f"{LIGHTNING} NODE_RANK=0 MASTER_ADDR=127.0.0.1", (3, 14, 14)),
        (f"{MSRUN} RANK_ID=9 MS_NODE_ID=9 MS_SCHED_HOST=127.0.0.1", (9, 14, 14)),
        (f"{MSRUN} RANK_ID=0 MS_NODE_ID=0 MS_SCHED_HOST=head LOCAL_WORLD_SIZE=7", (0, 14, 7)),
        (f"{SLURM} {MSRUN} RANK_ID=9 MS_NODE_ID=9", (9, 14, 4)),
        ("RANK_ID=1 RANK_SIZE=2 LOCAL_WORLD_SIZE=2", (1, 2, 2)),
        ("HOROVOD_RANK=5 HOROVOD_SIZE=8 HOROVOD_LOCAL_SIZE=2", (5, 8, 2)),
        ("PADDLE_GLOBAL_RANK=5 PADDLE_GLOBAL_SIZE=8 PADDLE_LOCAL_SIZE=2", (5, 8, 2)),
        (f"{MPI} PMIX_RANK=2", (2, 8, 4)),
        (f"{MPI} RANK_SIZE=8", (2, 8, 4)),
        (f"{MPI} PMIX_RANK=2 RANK=0 WORLD_SIZE=1", (0, 1, 4)),  # separate jobs share the host
        ("MV2_COMM_WORLD_RANK=5 MV2_COMM_WORLD_SIZE=8 MV2_COMM_WORLD_LOCAL_SIZE=2", (5, 8, 2)),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALNRANKS=2", (5, 8, 2)),
        ("PMI_RANK=5 PMI_SIZE=8 PMI_LOCAL_SIZE=2", (5, 8, 2)),
        ("PALS_RANKID=5 PMIX_RANK=5 PALS_LOCAL_SIZE=2 WORLD_SIZE=8", (5, 8, 2)),
        ("JSM_NAMESPACE_RANK=5 JSM_NAMESPACE_SIZE=8 JSM_NAMESPACE_LOCAL_SIZE=2", (5, 8, 2)),
        ("FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_JOB_NNODES=2", (5, 8, 4)),
        (SAGEMAKER, (1, 2, 1)),
        (f"{SAGEMAKER} RANK=5 WORLD_SIZE=8", (5, 8, 4)),
        (f"{SAGEMAKER} RANK=5 WORLD_SIZE=8 MASTER_ADDR=127.0.0.1", (5, 8, 8)),
        (f"{SLURM} SLURM_NODEID=2", (6, 7, 2)),
        (f"{SLURM} SLURM_NODEID=3", (6, 7, 1)),
        (f"{SLURM} PMI_RANK=6 PMI_SIZE=7", (6, 7, 2)),
        (f"{SLURM} WORLD_SIZE=7 LOCAL_RANK=0 NODE_RANK=0", (6, 7, 2)),
        (f"{SLURM} {MPI}", (2, 8, 4)),
        (f"{SLURM} RANK=9 WORLD_SIZE=28 LOCAL_WORLD_SIZE=4", (9, 28, 4)),
        (f"{SLURM} RANK=6 WORLD_SIZE=7", (6, 7, 2)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", (0, 1, 1)),  # a batch script, with no srun
    ],
)
def test_a_launcher_gives_the_shard_and_the_share_of_the_host(setenv, caplog, variables, place):
    setenv(variables)
    check_place(*place)
    assert not caplog.text


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=4", "PALS_RANKID is set"),
        ("PMIX_RANK=3", "PMIX_RANK is set"),
        ("LOCAL_RANK=1", "LOCAL_RANK is set"),
        (f"{LIGHTNING} NODE_RANK=1", "there are 14 ranks, and RANK does not say"),
        (f"{SLURM} WORLD_SIZE=28", "there are 28 ranks, and RANK does not say"),
        (f"{MSRUN} MS_SCHED_HOST=head", "there are 14 ranks, and RANK_ID does not say"),
        (f"{MSRUN} MS_SCHED_HOST=head RANK_ID=0", "there are 14 ranks, and RANK_ID does not say"),
    ],
)
def test_ranks_that_cannot_be_told_are_named_before_step_one(setenv, caplog, variables, named):
    setenv(variables)
    numbers(8).shard(4, 1)
    assert not caplog.text
    numbers(8).shard()
    assert named in caplog.text


def test_a_launcher_that_knows_only_its_host_still_divides_the_budget(setenv):
    setenv("PALS_RANKID=5 PALS_LOCAL_SIZE=4")
    assert ds.config._snapshot().local_ranks == 4


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("RANK=5 WORLD_SIZE=14 MASTER_ADDR=head", (5, 14, 1)),
        (f"{LIGHTNING} NODE_RANK=0 MASTER_ADDR=head", (3, 14, 8)),
        (f"{MSRUN} RANK_ID=9 MS_NODE_ID=9 MS_SCHED_HOST=head", (9, 14, 8)),
        ("RANK_ID=1 RANK_SIZE=4", (1, 4, 4)),
    ],
)
def test_an_assumed_share_of_the_host_is_said_once(setenv, caplog, variables, place):
    setenv(variables)
    check_place(*place)
    assert caplog.text.count(f"assumes {place[2]}. Set LOCAL_WORLD_SIZE") == 1


def test_a_shard_that_was_taken_before_the_ranks_started_is_named(setenv, caplog):
    early, explicit = numbers(8).shard(), numbers(8).shard(4, 3)
    setenv("LOCAL_RANK=0 NODE_RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1")
    first_column(explicit)
    assert not caplog.text
    with early.create_tuple_iterator():
        assert "took shard 0 of 1, and this process has since become rank 0 of 2" in caplog.text


@pytest.mark.parametrize(
    "variables", ["RANK=4 WORLD_SIZE=4", "RANK=gold WORLD_SIZE=4", "RANK=0 WORLD_SIZE=0"]
)
def test_senseless_variables_stop_only_a_shard(setenv, variables):
    setenv(variables)
    assert first_column(numbers(2)) == [0, 1]
    with pytest.raises(ValueError, match=r"RANK=.* and WORLD_SIZE="):
        numbers(2).shard()


@pytest.mark.parametrize(
    ("variables", "own", "launchers", "quota", "cores"),
    [
        ("RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", 64, 64, "250000", 2.5 / 4),  # ray#8983
        (f"{MPI} SLURM_CPUS_ON_NODE=64", 64, 64, "250000", 2.5 / 4),
        ("RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 SLURM_CPUS_ON_NODE=64", 16, 16, "max", 4),
        (f"{SLURM} SLURM_CPUS_ON_NODE=16", 16, 64, "max", 8),
        # Ranks that are bound already: by srun, by submitit, one a NUMA node, and four to a NUMA node.
        (f"{SLURM} SLURM_CPUS_ON_NODE=16", 8, 64, "max", 8),
        (f"{SLURM} SLURM_CPUS_ON_NODE=24 RANK=6 WORLD_SIZE=7 LOCAL_WORLD_SIZE=2", 12, 12, "max", 12),
        ("RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=8", 12, 96, "max", 12),
        ("RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=8", 48, 96, "max", 12),
    ],
)
def test_the_cores_are_divided_once(setenv, monkeypatch, tmp_path, variables, own, launchers, quota, cores):
    setenv(variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launchers if pid else own), raising=False)
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/cpu.max").write_text(f"{quota} 100000")
    assert limits.detect(None, None, ds.config._snapshot().local_ranks, str(tmp_path)).cores == cores


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="it binds to cores")
def test_a_bound_rank_is_told_from_a_bound_launcher():
    """Each `sh` stays as the parent of what it starts, since a command follows."""
    ask = f'{sys.executable} -c "$ASK"; true'
    rank, bind = "env RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", f"taskset -c {min(os.sched_getaffinity(0))}"
    environment = os.environ | {"ASK": "from mdpipe._runtime import ranks; print(ranks.host_cores())"}
    commands = [f"{rank} {bind} sh -c '{ask}'; true", f"{bind} sh -c '{rank} {ask}'; true"]
    found = [int(subprocess.check_output(each, shell=True, env=environment, timeout=60)) for each in commands]
    assert found == [len(os.sched_getaffinity(0)), 1]
