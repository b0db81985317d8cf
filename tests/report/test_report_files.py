import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from profiles import HOSTILE, invented

from mdpipe.__main__ import _main as main
from mdpipe._report import page, recording, saved, trace

SAMPLE = Path(__file__).with_name("profile_v1.json")
LATEST = Path(__file__).with_name("profile_v2.json")


def test_hours_of_training_stay_small_and_keep_totals_peaks_and_decisions(tmp_path):
    profile = invented(tmp_path / "x.json", 3000, decide_every=100, window_s=12.0).snapshot()  # ten hours
    (pipeline,) = profile.pipelines
    assert len(pipeline.samples) <= recording.MAX_SAMPLES
    whole = pipeline.whole()
    assert (whole.steps, whole.duration_s, whole.ops[0].rows) == (30_000, 36_000, 240_000)
    assert max(sample.window.ops[0].ring_bytes for sample in pipeline.samples) == 2**30
    assert [each.reason for each in pipeline.decisions] == [f"Zip {at}" for at in range(100, 3001, 100)]
    assert all(one.end_s == pytest.approx(two.window.start_s) for one, two in pairwise(pipeline.samples))
    assert max(sample.window.duration_s for sample in pipeline.samples) < 36_000 / 100
    assert len(page.render(profile)) < 150_000 and len(saved.render(profile)) < 500_000


def test_decisions_and_pipelines_have_limits_that_the_page_states(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MAX_DECISIONS", 4)
    monkeypatch.setattr(recording, "MAX_PIPELINES", 1)
    made = invented(tmp_path / "x.json", 9, decide_every=1)
    made.attach({"another": ""}, None)
    profile = made.snapshot()
    assert [each.reason for each in profile.pipelines[0].decisions] == ["Zip 1", "Zip 2", "Zip 8", "Zip 9"]
    text = page.render(profile)
    assert "5 more, from the middle" in text and "1 more pipelines were left out" in text


def test_the_page_shows_remote_ops_and_names_as_text(tmp_path):
    names = [f"{HOSTILE}{at}\udcff" for at in range(3)]
    text = page.render(invented(tmp_path / "x.json", 20, decide_every=5, names=names).snapshot())
    assert "<img" not in text and "<!--" not in text and text.count("</script>") == 2
    assert "remote workers" in text and "0.4 remote" in text
    text.encode()


def test_an_untuned_run_gets_the_predicted_settings():
    profile = saved.load(SAMPLE)
    untuned = replace(profile.pipelines[0], policy=None, decisions=())
    text = page.render(replace(profile, pipelines=(untuned,)))
    assert "Predicted from this run" in text and "AutoTune was off" in text
    assert "Other&quot;, num_parallel_workers=1," in text
    assert "Other&quot;, num_parallel_workers=3," in page.render(profile)


def test_the_trace_has_spans_that_never_overlap_counters_and_decisions():
    events = json.loads(trace.render(saved.load(SAMPLE)))["traceEvents"]
    threads = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    assert list(threads.values()) == ["AutoTune", "Trainer", "Source", "Other", "Zip"]
    for tid in list(threads)[1:]:
        spans = [each for each in events if each["ph"] == "X" and each["tid"] == tid]
        assert spans and all(one["ts"] + one["dur"] <= two["ts"] for one, two in pairwise(spans))
    workers = [each["args"]["Other"] for each in events if each["name"] == "Workers"]
    assert workers == [1, 1, 2, 2]
    decisions = [(each["ts"], each["args"]["reason"]) for each in events if each["ph"] == "i"]
    assert decisions == [(200_000, "Zip 2"), (400_000, "Zip 4")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_report_draws_from_version_1(tmp_path, capsys, encoding):
    path = tmp_path / "run.samples.json"
    path.write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    assert main(["report", str(path)]) == 0
    assert capsys.readouterr().out.split() == [str(tmp_path / "run.html"), str(tmp_path / "run.trace.json")]
    assert "No remote cores are left for Other" in (tmp_path / "run.html").read_text()
    path.write_text(saved.render(saved.load(SAMPLE)))
    assert saved.load(path) == saved.load(SAMPLE)


def test_version_1_loses_nothing():
    assert json.loads(saved.render(saved.load(SAMPLE))) == json.loads(SAMPLE.read_text()) | {"version": 2}


def test_version_2_has_functions_concurrency_and_retries_on_the_page_and_in_the_trace():
    profile = saved.load(LATEST)
    assert json.loads(saved.render(profile)) == json.loads(LATEST.read_text())
    text = page.render(profile)
    for part in (
        "Time in MapOp(ID:2), by function: fetch 75%, parse 25%.",
        "Calls in flight in MapOp(ID:2): 8.0 on average, with concurrency=4 in each worker",
        "Retries in MapOp(ID:2): 12, for 320 calls.",
        "num_parallel_workers=2, prefetch_size=2, concurrency=6)",  # as the last decision left it
    ):
        assert part in text
    events = json.loads(trace.render(profile))["traceEvents"]
    counters = {each["name"]: each["args"] for each in events if each["ph"] == "C"}
    shown = [counters[name] for name in ("Concurrency", "Calls in flight", "Retries (a second)")]
    assert shown == [{"MapOp(ID:2)": value} for value in (4, 8, 30)]


def test_a_loaders_page_gives_a_loaders_arguments():
    profile = saved.load(LATEST)
    (pipeline,) = profile.pipelines
    samples = tuple(
        replace(each, window=replace(each.window, ops=(replace(each.window.ops[1], inputs=(), depth=5),)))
        for each in pipeline.samples
    )
    loader = replace(pipeline, captions={"MapOp(ID:2)": ""}, samples=samples, verdict=None, loader=True)
    text = page.render(replace(profile, pipelines=(loader,)))
    assert "num_workers=2, prefetch_factor=3, concurrency=6" in text
    assert "num_parallel_workers" not in text and "prefetch_size" not in text


def test_report_takes_a_folder_and_an_output_and_never_writes_over_its_input(tmp_path, capsys):
    shutil.copy(SAMPLE, tmp_path / "profile.samples.json")
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "new/page.html")]) == 0
    assert (tmp_path / "new/page.html").exists()
    odd = shutil.copy(SAMPLE, str(tmp_path / "odd.html"))
    assert main(["report", odd, "-o", odd]) == 1
    assert "written over" in capsys.readouterr().err and Path(odd).read_text() == SAMPLE.read_text()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:200], "not JSON"),
        (lambda text: "[" * 100_000, "cannot be read"),
        (lambda text: "<!doctype html>", "it is a page"),
        (lambda text: '{"traceEvents": []}', "it is a trace"),
        (lambda text: '{"tree": {}}', 'no "format"'),
        (lambda text: text.replace('"version":1', '"version":3'), "version is 3"),
        (lambda text: text.replace('"steps":10', '"steps":"<b>"'), "samples[0].window.steps cannot be"),
        (lambda text: text.replace('"duration_s":0.1', '"duration_s":NaN'), "duration_s cannot be nan"),
        (lambda text: text.replace('["Source","Other"]', '["Zip"]'), "do not form a tree"),
        (lambda text: None, "No such file"),
    ],
)
def test_report_names_the_cause_of_a_bad_file(tmp_path, capsys, change, cause):
    path = tmp_path / "bad.json"
    if (content := change(SAMPLE.read_text())) is not None:
        path.write_text(content)
    assert main(["report", str(path)]) == 1
    error = capsys.readouterr().err
    assert cause in error and "bad.json" in error and not (tmp_path / "bad.html").exists()


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.data(), st.sampled_from([..., None, 0, -1, 1e-320, 2**62, 1e300, HOSTILE, [], {}, True]))
def test_a_damaged_file_is_drawn_or_refused(data, value):
    document = json.loads(data.draw(st.sampled_from([SAMPLE, LATEST])).read_text())
    spots = list(places(document))
    holder, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    if value is ...:
        del holder[key]
    else:
        holder[key] = value
    try:
        profile = saved._parse(json.dumps(document).encode())
    except ValueError:
        return
    assert "<img" not in page.render(profile)
    json.loads(trace.render(profile), parse_constant=pytest.fail)


def test_doctor_prints_budgets_shared_memory_and_versions():
    ranks = {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MDPIPE_PORTABLE": "1"}
    command = [sys.executable, "-m", "mdpipe", "doctor"]
    out = subprocess.run(command, env=os.environ | ranks, capture_output=True, text=True, check=True).stdout
    for part in ("1 of 4; 2 share", "CPU budget", "Memory budget", "unlinked files", "numpy ", "pyarrow "):
        assert part in out


def test_doctor_fails_where_no_segment_can_be_made(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MDPIPE_PORTABLE", "1")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert main(["doctor"]) == 1
    assert "PROBLEM: a segment cannot be made" in capsys.readouterr().out
