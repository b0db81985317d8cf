"""Real limits, each on a trainer of its own. It works, or the error names the cause."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from fault_support import reported, trainer

slow = pytest.mark.slow


def reported_under(prefix, folder, source, **environment):
    """Like `reported`, behind a command that sets a limit up. Skips where that is not allowed."""
    if not shutil.which(prefix[0]):
        pytest.skip(f"{prefix[0]} is not installed")
    probe = subprocess.run([*prefix, sys.executable, "-c", "import mdpipe"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"{prefix[0]} cannot set this limit here: {probe.stderr.strip()[-200:]}")
    command = [*prefix, sys.executable, "-c", trainer(source)]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=folder, env=os.environ | environment, timeout=100
    )
    assert done.returncode == 0, done.stderr
    return *json.loads(done.stdout), done.stderr


SMALL_SHM = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]


def test_a_64_mb_dev_shm_carries_19_mb_batches_and_a_200_mb_row(tmp_path):
    """pytorch#5040"""
    source = """
        images = numbers(256).map(lambda x: np.full((3, 224, 224), x, np.float32)).batch(32)
        held = list(start(images, num_epochs=1))
        rows = numbers(9).map(lambda x: np.full(200_000_000 if x == 4 else 9, x, np.uint8))
        sizes = [(row.size, int(row[-1])) for (row,) in start(rows, num_epochs=1)]
        shm = os.statvfs("/dev/shm")
        corners = np.concatenate([batch[:, 2, -1, -1] for (batch,) in held]).tolist()
        report(shm.f_blocks * shm.f_frsize, corners, sizes)
    """
    shm_bytes, corners, sizes, err = reported_under(SMALL_SHM, tmp_path, source)
    assert (shm_bytes, corners, err) == (64 << 20, list(range(256)), "")
    assert sizes == [[200_000_000 if x == 4 else 9, x] for x in range(9)]


TOO_LARGE = """
    got = []
    try:
        for (row,) in start(numbers(9).map(lambda x: np.full(size if x == 4 else 9, x, np.uint8))):
            got.append(int(row[-1]))
    except ds.PipelineError as error:
        report(got, error.row, str(error))
"""


def test_the_portable_transport_on_a_full_disk_is_an_error_and_not_a_bus_error(tmp_path):
    source = "    size = 100_000_000" + TOO_LARGE
    got, row, error, _ = reported_under(SMALL_SHM, tmp_path, source, MDPIPE_PORTABLE="1", TMPDIR="/dev/shm")
    assert (got, row) == ([0, 1, 2, 3], 4)
    assert "No space left on device" in error


@pytest.mark.parametrize(
    ("limit", "size", "cause"),
    [("AS", 1900 << 20, "MemoryError"), pytest.param("FSIZE", 100 << 20, "File too large", marks=slow)],
)
def test_a_row_past_a_limit_on_memory_is_named(tmp_path, limit, size, cause):
    source = f"    size = {size}; resource.setrlimit(resource.RLIMIT_{limit}, (size, size))" + TOO_LARGE
    got, row, error, _ = reported(tmp_path, source, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    assert (got, row) == ([0, 1, 2, 3], 4)
    assert cause in error


MANY_WORKERS = """
    dataset = numbers(500).map(abs, num_parallel_workers=40).batch(10)
    for limit in limits:
        resource.setrlimit(kind, (limit, limit))
        try:
            with start(dataset) as iterator:
                assert sum(values(iterator), []) == list(range(500))
                while any(len(op.pids) != op.num_parallel_workers for op in iterator.stats().ops):
                    time.sleep(0.01)
                assert sum(values(iterator), []) == list(range(500))
                outcomes.append(iterator.stats().ops[1].num_parallel_workers)
        except ds.PipelineError as error:
            outcomes.append(str(error))
    report(outcomes)
"""


def check_outcomes(outcomes, err, cause):
    assert 1 <= outcomes[0] < 40
    assert "MapOp(ID:3) stays at" in err and cause in err and "Traceback" not in err
    assert isinstance(outcomes[-1], str)
    assert all(cause in each and "check the limits" in each for each in outcomes if isinstance(each, str))


@pytest.mark.parametrize("limits", [(48, 8), pytest.param((64, 30, 24, 20, 16, 14, 12, 10, 6), marks=slow)])
def test_few_descriptors_give_smaller_pools_or_an_error_that_says_so(tmp_path, limits):
    source = f"    kind, limits, outcomes = resource.RLIMIT_NOFILE, {limits}, []" + MANY_WORKERS
    check_outcomes(*reported(tmp_path, source), "Too many open files")


def test_few_processes_give_smaller_pools_or_an_error_that_says_so(tmp_path):
    """The limit counts a user's processes and does not bind root, so this needs a user that has none."""
    uid = str(200_000 + os.getpid())
    reading = "+dac_override"  # Python and the checkout may lie in root's home
    prefix = ["setpriv", "--reuid", uid, "--regid", uid, "--clear-groups"]
    prefix += ["--inh-caps", reading, "--ambient-caps", reading]
    source = "    kind, limits, outcomes = resource.RLIMIT_NPROC, (12, 5, 2), []" + MANY_WORKERS
    found = reported_under(prefix, tmp_path, source, OPENBLAS_NUM_THREADS="1", PYTHONDONTWRITEBYTECODE="1")
    check_outcomes(*found, "Resource temporarily unavailable")


def test_one_core_closed_streams_blocked_signals_and_a_long_command_line(tmp_path):
    source = """
        import socket
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        socket.setdefaulttimeout(0.001)
        ds.config.set_enable_autotune(True)
        out = os.dup(1)
        os.closerange(0, 2)

        def work(x):
            if x == 7 and not os.path.exists("died"):
                open("died", "w").close()
                os._exit(1)
            print("noise" * 20000)
            return x, len(os.sched_getaffinity(0)), len(sys.argv)

        rows = list(start(numbers(30).map(work, "x", ["x", "cores", "arguments"]), num_epochs=1))
        os.write(out, json.dumps([np.array(rows).tolist()]).encode())
    """
    rows, _ = reported(tmp_path, source, *[f"image-{number:020}.jpg" for number in range(5000)])
    assert rows == [[x, 1, 5001] for x in range(30)]
