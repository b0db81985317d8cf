"""The benchmark's own judgement: `pytest scripts/benchmark`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from . import check, data, report, statistics, store, usage
from .catalogue import Job
from .loaders import plain_loop


@pytest.mark.parametrize(("count", "dropped"), [(1, 0), (5, 0), (7, 0), (8, 1), (11, 2), (20, 5)])
def test_intervals_follow_the_sign_test(count, dropped):
    found = statistics.estimate(range(count))
    assert (found.low, found.high) == (dropped, count - 1 - dropped)


def test_a_drift_that_both_loaders_share_cancels():
    assert statistics.paired_ratio([20, 200, 2], [10, 100, 1]) == statistics.Estimate(2, 2, 2)


@pytest.mark.parametrize(("ratio", "verdict"), [(2, "met"), (1.9, "short, within noise"), (1.7, "missed")])
def test_a_target_is_judged_against_the_control(ratio, verdict):
    assert statistics.verdict(ratio, 2, statistics.control_spread([100, 90], [90, 100])) == verdict


@pytest.mark.parametrize("pipeline", ["cifar32", "cifar224", "jpeg"])
def test_the_check_refuses_wrong_images(pipeline, tmp_path):
    folder = tmp_path / "probe"
    data.generate(pipeline.rstrip("0123456789") + "-probe", folder)
    images, labels = next(plain_loop.batches(Job(pipeline, str(folder), "default")))
    assert check.problem(pipeline, str(folder), (images, labels)) is None
    for wrong in (images[:, ::-1], images + np.float32(0.2), images.astype(float), images[::-1], images[:31]):
        assert check.problem(pipeline, str(folder), (wrong, labels))


@pytest.mark.parametrize("pipeline", ["python", "tiny"])
def test_the_check_refuses_wrong_numbers(pipeline):
    (values,) = next(plain_loop.batches(Job(pipeline, "", "default")))
    assert check.problem(pipeline, "", (values,)) is None
    for wrong in (values - 1, values + (1 << 30), values[:16].repeat(2)):
        assert check.problem(pipeline, "", (wrong,))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_counts_a_childs_unmapped_shared_pages():
    code = (
        "import os; os.posix_fallocate(os.memfd_create('held'), 0, 100_000_000); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        assert child.pid in usage.family(os.getpid())
        assert 102e6 < usage.memory_bytes([child.pid]) < 130e6
        child.communicate(b"\n")


def test_a_rerun_replaces_one_entry_and_other_versions_are_refused(tmp_path):
    path = tmp_path / "results.json"
    path.write_text('{"version": 1, "entries": {"jpeg": 1, "tiny": 2}}')
    store.merge(path, {"tiny": 3})
    assert store.load(path) == {"jpeg": 1, "tiny": 3}
    path.write_text(json.dumps({"version": 2}))
    with pytest.raises(SystemExit, match="version 1"):
        store.load(path)


def test_the_page_keeps_its_prose_and_shows_losses_failures_and_load(tmp_path):
    pytest.importorskip("matplotlib")

    def record(rows):
        turns = [{"rows": rows, "seconds": 1, "cpu_s": 1, "foreign": 0.5}]
        return {"setting": "auto", "swept": True, "first_batch_s": 1, "turns": turns}

    loaders = {"mdpipe": record(90), "spdl": record(60), "grain": record(30), "loop": record(900)}
    run = {"machine": "invented", "date": "", "data": "generated", "rounds": 1, "seconds": 1}
    page = tmp_path / "benchmarks.md"
    page.write_text(f"before {report.BEGIN} stale {report.END} after")
    report.rewrite_page(tmp_path, {"tiny": {**run, "loaders": {**loaders, "torch": {"error": "broke"}}}})
    text = page.read_text("utf-8")
    assert text.startswith("before ") and text.endswith(" after") and "stale" not in text
    assert "| tiny | SPDL, the fastest peer | 1.50× (1.50–1.50) | 2× | no control | missed |" in text
    assert "DataLoader failed on `tiny`" in text and "was disturbed" in text
    assert "SPDL" in (tmp_path / "benchmarks.svg").read_text()
