"""The benchmark's own judgement: `pytest scripts/benchmark`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from . import check, data, environments, machine, options, quiet, report, statistics, store, sweep, usage
from .catalogue import Job, ladders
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


@pytest.mark.parametrize("pipeline", ["cifar32", "cifar224", "offload", "jpeg"])
def test_the_check_refuses_wrong_images(pipeline, tmp_path):
    folder = tmp_path / "probe"
    data.generate(data.KINDS[pipeline] + "-probe", folder)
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


def record(*rows, setting="2 threads"):
    turns = [{"rows": each, "seconds": 1, "cpu_s": 1} for each in rows]
    return {
        "setting": setting,
        "swept": True,
        "first_batch_s": 1,
        "memory_bytes": rows[0] * 1e6,
        "turns": turns,
    }


def test_the_pages_keep_their_prose_and_show_losses_memory_and_failures(tmp_path):
    pytest.importorskip("matplotlib")
    loaders = {
        "mdpipe": record(90, 90),
        "spdl": record(120, 120),
        "grain": record(30),
        "loop": record(100, 100),
    }
    run = {"machine": "invented", "date": "", "data": "generated", "rounds": 2, "seconds": 1}
    page, readme = tmp_path / "benchmarks.md", tmp_path / "README.md"
    for path, section in ((page, "results"), (readme, "speed")):
        path.write_text(f"before <!-- {section}: begin --> stale <!-- {section}: end --> after")
    report.publish(tmp_path, readme, {"jpeg": {**run, "loaders": {**loaders, "torch": {"error": "broke"}}}})
    text, short = page.read_text("utf-8"), readme.read_text("utf-8")
    for each in (text, short):
        assert each.startswith("before ") and each.endswith(" after") and "stale" not in each
        assert "| 0.75× (0.75–0.75) | 90 / 120 | our built-ins, its per-row Python |" in each
    assert "| 1.05× | no control | missed |" in text and "DataLoader failed on `jpeg`" in text
    assert "only 1 rounds: Grain." in text and "plain-loop): mdpipe; Grain." in text
    assert "SPDL" in (tmp_path / "benchmarks.svg").read_text()


@pytest.mark.parametrize(("old", "verdict"), [(100, "not slower"), (120, "SLOWER")])
def test_a_baseline_is_judged_against_the_control(old, verdict):
    loaders = {"mdpipe": record(100), "control": record(90), "baseline": record(old)}
    assert f"| 10% | {verdict} |" in report.against_baseline({"tiny": loaders})


@pytest.mark.parametrize(("peak", "tried", "gaining"), [(1024, 4, False), (4096, 5, True)])
def test_a_sweep_goes_on_until_it_stops_gaining(peak, tried, gaining):
    found = sweep.climb(ladders("spdl", "remote", 2), lambda each: min(int(each.split()[0]), peak))
    assert (found.best, len(found.rates), found.still_gaining) == (f"{peak} threads", tried, gaining)


def test_a_sweep_tries_every_ladder_though_a_setting_fails():
    rates = {"a1": 0, "b1": 100, "b2": 90, "c1": 40, "d1": 110}
    found = sweep.climb([["a1", "a2"], ["b1", "b2", "b3"], ["c1", "c2"], ["d1"]], rates.__getitem__)
    assert (found.rates, found.best, found.still_gaining) == (rates, "d1", False)


def test_a_disturbed_measurement_is_repeated_and_at_last_refused(monkeypatch, tmp_path):
    shares = [0.5, 0.0]
    monkeypatch.setattr(usage, "_lost_seconds", lambda: (0, 0))
    monkeypatch.setattr(usage.Watch, "read", lambda _: usage.Disturbance(shares.pop(0) if shares else 0.5, 0))
    monkeypatch.setattr(quiet, "_wait_for_quiet", lambda: None)
    referee, results = quiet.Referee("tiny"), iter(range(100))
    assert referee.undisturbed(results.__next__) == 1
    with pytest.raises(quiet.Disturbed, match="50% of the machine"):
        referee.undisturbed(results.__next__)
    assert not quiet.record(tmp_path / "page.md", "hops", "text", usage.Watch())
    assert not (tmp_path / "page.md").exists()


@pytest.mark.skipif(sys.platform != "linux" or sys.version_info < (3, 11), reason="as the benchmark does")
def test_a_busy_run_may_not_write_the_docs(capsys):
    with pytest.raises(SystemExit):
        options.parse(["--allow-busy"])
    assert "not recorded in the docs" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux" or sys.version_info < (3, 11), reason="as the benchmark does")
def test_the_machine_survey_writes_one_file_and_says_what_it_skipped(tmp_path):
    assert [machine.core_counts(cores) for cores in (1, 2, 12)] == [[1], [2, 1], [12, 1, 2, 4, 8]]
    arguments = ["--workloads", "tiny", "text", "--seconds", "0.2", "--envs", "none"]
    command = [sys.executable, environments.REPOSITORY / "scripts/bench.py", "machine", *arguments]
    one_core = {min(os.sched_getaffinity(0))}
    subprocess.run(command, cwd=tmp_path, check=True, preexec_fn=lambda: os.sched_setaffinity(0, one_core))
    (path,) = tmp_path.iterdir()
    found = json.loads(path.read_text())
    (ours,) = [each for each in found["scaling"] if each["loader"] == "mdpipe"]
    assert (ours["workload"], ours["cores"]) == ("tiny", 1)
    assert ours["rows_a_second"] > 0 and 0 < ours["supervisor_share"] < 1
    assert any(each.startswith("text: ") for each in found["skipped"])
