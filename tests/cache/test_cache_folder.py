"""`cache(folder)` across jobs: what it is known by, and faults that may cost only some recomputing."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import digest, numbers, rows_of, wait_until

import mdpipe as ds
from mdpipe._store import folder as folders
from mdpipe._store.rows import RowStore

JOB = """
import json, os, sys, time
import numpy as np
import mdpipe as ds
import helper

OFFSET = {offset}
rows, wait_s, debug = json.loads(sys.argv[1])

class Tokeniser:
    def __init__(self):
        self.table, self.path = {{"scale": {scale}}}, "vocabulary.txt"

    def __call__(self, x):
        with open("calls.log", "a") as log:
            log.write(f"{{int(x)}}\\n")
        time.sleep(wait_s)
        with open(self.path) as file:
            return np.full(300, helper.adjust(x) * self.table["scale"] {sign} OFFSET + int(file.read()))

ds.config.set_debug_mode(debug)
ds.config.set_seed(int(sys.argv[2]))
data = ds.NumpySlicesDataset(np.arange(rows) + {first}, "x").map(Tokeniser(){options}).cache("kept")
with data.create_tuple_iterator(num_epochs=1, output_numpy=True) as found:
    print("ready", flush=True)
    sys.stdin.readline()
    print(sum(int(x[0]) for (x,) in found))
"""
USUAL = {"offset": 0, "scale": 1, "sign": "+", "first": 0, "options": ""}


class Jobs:
    def __init__(self, folder):
        self.folder, self._started = folder, []
        self.write()
        (folder / "helper.py").write_text("def adjust(x):\n    return x\n")
        (folder / "vocabulary.txt").write_text("0")

    def write(self, **changes):
        (self.folder / "job.py").write_text(JOB.format(**USUAL | changes))

    def start(self, rows=20, wait_s=0, debug=True, seed=0):
        command = [sys.executable, "-B", "job.py", json.dumps([rows, wait_s, debug]), str(seed)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self._started.append(job := subprocess.Popen(command, cwd=self.folder, text=True, **pipes))
        return job

    @staticmethod
    def result(job):
        out, err = job.communicate(timeout=100)
        assert (job.returncode, err) == (0, "")
        return int(out.split()[-1])

    def calls(self):
        log = self.folder / "calls.log"
        return Counter(map(int, log.read_text().split())) if log.exists() else Counter()

    def run(self, **arguments):
        """The sum of its rows, and the number that it computed."""
        before = self.calls().total()
        return self.result(self.start(**arguments)), self.calls().total() - before

    def close(self):
        for job in self._started:
            job.kill()
            job.wait()


@pytest.fixture
def jobs(tmp_path):
    yield (made := Jobs(tmp_path))
    made.close()


def test_a_later_job_computes_nothing_in_any_order_or_mode(jobs):
    assert jobs.run() == (190, 20)
    assert jobs.run(seed=1) == (190, 0)
    assert jobs.run(seed=2, debug=False) == (190, 0)
    assert not any(
        path.stat().st_mode & 0o077 for path in [jobs.folder / "kept", *jobs.folder.glob("kept/*")]
    )


CHANGES = {
    "code": (lambda jobs: jobs.write(sign="- 1 +"), 170),
    "a global": (lambda jobs: jobs.write(offset=1), 210),
    "an attribute": (lambda jobs: jobs.write(scale=2), 380),
    "the data": (lambda jobs: jobs.write(first=1), 210),
    "a module": (
        lambda jobs: (jobs.folder / "helper.py").write_text("def adjust(x):\n    return -x\n"),
        -190,
    ),
    "a file": (lambda jobs: (jobs.folder / "vocabulary.txt").write_text("2"), 230),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_never_gets_old_rows(jobs, name):
    change, total = CHANGES[name]
    assert jobs.run() == (190, 20)
    change(jobs)
    assert jobs.run() == (total, 20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seeds", "start_s"),
    [((0, 0, 0, 0), 0), ((0, 0, 0, 0), 1), ((0, 1, 2, 3), 0)],
    ids=["one order", "slow to start", "four orders"],
)
def test_four_jobs_compute_each_row_about_once(jobs, seeds, start_s):
    jobs.write(options=f", worker_init=lambda *_: time.sleep({start_s})")
    started = [jobs.start(400, 0.01, False, seed) for seed in seeds]
    assert [job.stdout.readline() for job in started] == ["ready\n"] * 4
    for job in started:
        print(file=job.stdin, flush=True)
    assert [jobs.result(job) for job in started] == [sum(range(400))] * 4
    assert len(jobs.calls()) == 400 and jobs.calls().total() < 1.3 * 400


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_job_that_is_killed_or_stopped_as_it_writes_stalls_no_other(jobs, number):
    victim, other = started = [jobs.start(400, 0.005, False) for _ in range(2)]
    assert [job.stdout.readline() for job in started] == ["ready\n"] * 2
    print(file=victim.stdin, flush=True)
    wait_until(lambda: jobs.calls().total() > 100)
    family = [psutil.Process(victim.pid), *psutil.Process(victim.pid).children(recursive=True)]
    try:
        for process in family[::-1]:
            process.send_signal(number)
        assert jobs.result(other) == sum(range(400))
    finally:
        for process in family:
            if process.is_running():
                process.kill()
    assert jobs.calls().total() < 600


def wide(x):
    return np.arange(2000) + x


@pytest.mark.parametrize("damage", ["flipped bytes", "cut", "zeroed", "deleted in use"])
def test_damage_costs_only_recomputing(tmp_path, backend, damage):
    ds.config.set_seed(1)
    plain = numbers(60, shuffle=True).filter(lambda x: x % 7).map(wide)
    expected, cached = digest(rows_of(plain, 2)), plain.cache(tmp_path)
    assert digest(rows_of(cached, 2)) == expected
    (path,) = tmp_path.glob("*.rows")
    data = np.fromfile(path, np.uint8)
    if damage == "deleted in use":
        with cached.create_tuple_iterator(num_epochs=2, output_numpy=True) as rows:
            found = [next(rows)]
            path.unlink()
            assert digest([*found, *rows, *rows]) == expected
        return
    data[np.random.default_rng(0).integers(len(data), size=40)] ^= damage == "flipped bytes"
    data[: len(data) // 2] *= damage != "zeroed"
    data[: len(data) // 2 if damage == "cut" else None].tofile(path)
    assert digest(rows_of(cached, 2)) == expected


ON_A_SMALL_DISK = """
import logging, numpy as np, mdpipe as ds
logging.basicConfig()
data = ds.NumpySlicesDataset(np.arange(100), "x").map(lambda x: np.full(10_000, x)).cache("disk/kept")
print([sum(int(x.sum()) for (x,) in data) for epoch in range(2)])
"""


def test_a_full_disk_is_a_warning(tmp_path):
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=1m none disk && exec "$0" -c "$1"'
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("no mount namespace can be made")
    command = ["unshare", "-rm", "sh", "-c", script, sys.executable, ON_A_SMALL_DISK]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert json.loads(done.stdout) == [49_500_000] * 2
    assert "the disk is nearly full" in done.stderr


def test_what_has_no_fingerprint_is_kept_in_memory_with_a_message(tmp_path, caplog):
    ds.config.set_debug_mode(True)
    opaque = iter(each for each in ())
    with caplog.at_level(logging.WARNING, "mdpipe"):
        assert len(rows_of(numbers(4).map(lambda x: next(opaque, x)).cache(tmp_path))) == 4
    assert "holds a builtins.generator" in caplog.text and "not in the folder" in caplog.text
    assert not os.listdir(tmp_path)


def test_an_image_that_changes_is_read_again(tmp_path):
    ds.config.set_debug_mode(True)
    (tmp_path / "images/cat").mkdir(parents=True)
    (path := tmp_path / "images/cat/a.png").write_bytes(b"one")
    data = ds.ImageFolderDataset(tmp_path / "images").cache(tmp_path / "kept")
    assert rows_of(data)[0][0].tobytes() == b"one"
    path.write_bytes(b"three")
    assert rows_of(data)[0][0].tobytes() == b"three"


def test_a_file_of_version_1_opens_whole(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "formats/cache_v1.rows", tmp_path / "sample")
    os.chmod(path, 0o600)
    store, ids = RowStore(folders.FolderFile(str(path), None, ""), 4, salt=7), np.arange(4)
    assert store.find(ids).tolist() == [1, 0, 1, 5]
    (names, first), missing, (_, third), _ = store.get(ids)
    assert (names, missing) == (("dense", "ragged", "text", "nested"), None)
    assert [first[0].tolist(), first[1].tolist(), *first[2:]] == [[1, 2], [[0.5]], "é", {"a": [1, None]}]
    assert [third[0].tolist(), third[1].shape, *third[2:]] == [[3, 4], (0, 1), "", b"\0"]
