import os
import resource

import pytest

from mdpipe._runtime.limits import detect

GIB = 2**30
V2 = {
    "proc/self/cgroup": "0::/pod/job",
    "proc/self/mountinfo": "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
    "sys/fs/cgroup/pod/cpu.max": "250000 100000",
    "sys/fs/cgroup/pod/memory.max": str(GIB),
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/job/memory.max": "max",
}
V1 = {
    "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc/job\n3:memory:/docker/abc\n0::/",
    "proc/self/mountinfo": (
        "31 20 0:27 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        "32 20 0:28 /docker/abc /my\\040groups/memory ro shared:1 - cgroup cgroup rw,memory"
    ),
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "250000",
    "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000",
    "my groups/memory/memory.limit_in_bytes": str(GIB),
}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Writes files under the root of a 64-core host."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)

    def write(files):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text + "\n")
        return str(tmp_path)

    return write


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize("ranks", [1, 4])
def test_ray_8983_the_tighter_limit_is_divided_among_ranks(host, files, ranks):
    budget = detect(None, None, ranks, host(files))
    assert (budget.cores, budget.memory_bytes, budget.strict_cores) == (2.5 / ranks, GIB // 2 // ranks, False)


def test_affinity_counts_when_it_is_tighter(host, monkeypatch):
    root = host(V2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 7})
    assert detect(None, None, root=root).cores == 2


def test_a_set_budget_holds_within_what_is_granted(host):
    less, more = detect(1.5, 1000, root=host(V2)), detect(8, 8 * GIB, root=host(V2))
    assert (less.cores, less.memory_bytes, less.strict_cores) == (1.5, 1000, True)
    assert (more.cores, more.memory_bytes, more.strict_cores) == (2.5, GIB, False)


def test_processes_stay_under_the_limits_on_tasks_and_descriptors(host, monkeypatch):
    pids = {"sys/fs/cgroup/pod/pids.max": "100", "sys/fs/cgroup/pod/pids.current": "20"}
    assert 40 <= detect(None, None, root=host({**V2, **pids})).processes < 80
    limits = {resource.RLIMIT_NOFILE: 128, resource.RLIMIT_NPROC: resource.RLIM_INFINITY}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits[kind], limits[kind]))
    assert detect(None, None, root=host(V2)).processes == 32


def test_garbled_files_set_no_limit(host):
    files = {**V2, "sys/fs/cgroup/pod/cpu.max": "0 lots", "proc/self/mountinfo": "nonsense - \n"}
    assert detect(None, None, root=host(files)).cores == 64


def test_a_system_without_cgroups_or_affinity_uses_the_cpu_count(host, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    budget = detect(None, None, root=host({}))
    assert budget.cores == os.cpu_count()
    assert budget.memory_bytes > 0
