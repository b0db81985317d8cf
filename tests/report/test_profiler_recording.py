import html
import json
import logging
import os
import re
import signal
import threading

import pytest
from profiles import SLOW_OP, data_bound, read_until_tuned
from support import debug_mode, first_column, numbers, run_script, wait_until

import mdpipe as ds
from mdpipe._report import recording, saved


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def steps_of(profiler):
    return [pipeline.whole().steps for pipeline in saved.load(profiler.samples_path).pipelines]


def test_a_tuned_run_gives_the_verdict_the_decisions_and_settings_that_run(tmp_path, caplog):
    ds.config.set_enable_autotune(True)
    dataset = data_bound()
    with ds.Profiler(tmp_path / "run.html") as profiler, dataset.create_tuple_iterator() as iterator:
        read_until_tuned(iterator)
    stats = iterator.stats()
    assert sum("AutoTune and the Profiler are both on" in text for text in warnings_in(caplog)) == 1
    assert sorted(os.listdir(tmp_path)) == ["run.html", "run.samples.json", "run.trace.json"]

    (pipeline,) = saved.load(profiler.samples_path).pipelines
    assert pipeline.whole().steps == stats.steps
    assert pipeline.verdict.op == SLOW_OP and pipeline.verdict.text.startswith("Data is the bottleneck: ")
    assert pipeline.captions[SLOW_OP] == "fetch"
    logged = [record.getMessage() for record in caplog.records]
    grown = next(each for each in pipeline.decisions if each.setting == "num_parallel_workers")
    assert any(text.endswith(f"new value {grown.new}: {grown.reason}") for text in logged)

    code = html.unescape(re.search("<pre>(.*?)</pre>", (tmp_path / "run.html").read_text(), re.S)[1])
    with debug_mode(), dataset.create_tuple_iterator() as fresh:
        exec(code, {"iterator": fresh})
        sizes = [
            [(op.num_parallel_workers, op.prefetch_size) for op in s.ops] for s in (fresh.stats(), stats)
        ]
    assert sizes[0] == sizes[1]


def test_profilers_nest_and_change_no_data(tmp_path, caplog):
    outer, inner = ds.Profiler(tmp_path / "outer"), ds.Profiler(tmp_path / "inner")
    with numbers(100).create_tuple_iterator(output_numpy=True) as iterator:

        def read(count):
            return [int(next(iterator)[0]) for _ in range(count)]

        seen = read(3)
        with outer:
            seen += read(5)
            with inner:
                seen += read(7)
                with pytest.raises(RuntimeError, match="on already"):
                    inner.__enter__()
            seen += read(11)
        assert (steps_of(inner), steps_of(outer)) == ([7], [23])
        seen += read(13)
        with inner:
            seen += [int(row[0]) for row in iterator]
    assert seen == list(range(100))
    assert not warnings_in(caplog)


def test_a_block_holds_exactly_its_own_steps(tmp_path):
    profiler = ds.Profiler(tmp_path)
    with numbers(1000).batch(10).create_tuple_iterator() as iterator:
        for outside, inside, total in ((3, 5, 5), (7, 11, 16)):
            for _ in range(outside):
                next(iterator)
            with profiler:
                for _ in range(inside):
                    next(iterator)
            assert steps_of(profiler) == [total]


def test_pipelines_are_kept_apart_and_reruns_joined(tmp_path):
    train, validation = numbers(40).batch(4), numbers(6).filter(lambda x: True)
    with ds.Profiler(tmp_path) as profiler, train.create_tuple_iterator() as iterator:
        assert validation.get_dataset_size() == 6  # a run that is no part of training
        for _ in range(2):
            list(iterator)
            first_column(validation)
    pipelines = saved.load(profiler.samples_path).pipelines
    assert [(each.whole().steps, each.runs) for each in pipelines] == [(20, 1), (12, 2)]
    assert (tmp_path / "profile.html").read_text().count('<section id="pipeline-') == 2


def test_the_blocks_error_passes_and_a_dead_supervisor_loses_no_samples(tmp_path):
    with numbers(8).create_tuple_iterator() as iterator:
        with pytest.raises(KeyError), ds.Profiler(tmp_path) as profiler:
            list(iterator)
            os.kill(iterator.stats().supervisor_pid, signal.SIGKILL)
            raise KeyError
        assert steps_of(profiler) == [8]
        with pytest.raises(ds.PipelineError, match="has died"):
            list(iterator)


def test_leaving_the_block_does_not_disturb_a_thread_that_waits_for_a_row(tmp_path):
    reached, gate = tmp_path / "reached", tmp_path / "gate"

    def held(value):
        if value == 3:
            wait_until(gate.exists)
        return value

    def read():
        for row in iterator:
            rows.append(int(row[0]))
            reached.touch()

    rows = []
    ds.config.set_multiprocessing_start_method("fork")
    with numbers(6).map(held).create_tuple_iterator() as iterator:
        with ds.Profiler(tmp_path) as profiler:
            thread = threading.Thread(target=read)
            thread.start()
            wait_until(reached.exists)
        gate.touch()
        thread.join()
    assert rows == list(range(6)) and os.path.exists(profiler.report_path)


def test_a_killed_job_leaves_its_samples(tmp_path):
    source = f"""
        import os, signal, numpy as np, mdpipe as ds
        import {recording.__name__} as recording
        recording.SAVE_EVERY_S = 0
        with ds.Profiler("run.json"):
            list(ds.NumpySlicesDataset(np.arange(9), "x"))
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_script(tmp_path, source)[0] == -signal.SIGKILL
    assert saved.load(tmp_path / "run.json").pipelines[0].whole().steps == 9


def test_an_empty_profile_says_so(tmp_path, caplog):
    with debug_mode(), ds.Profiler(tmp_path):
        first_column(numbers(3))
    assert "Nothing was recorded" in (tmp_path / "profile.html").read_text()
    assert json.loads((tmp_path / "profile.samples.json").read_text())["pipelines"] == []
    assert "The profile is empty" in warnings_in(caplog)[0]


@pytest.mark.parametrize(
    ("given", "ranks", "page", "samples", "trace"),
    [
        ("a/run.html", 1, "a/run.html", "a/run.samples.json", "a/run.trace.json"),
        ("v1.2.HTM", 1, "v1.2.HTM", "v1.2.samples.json", "v1.2.trace.json"),
        ("run.json", 1, "run.html", "run.json", "run.trace.json"),
        ("run.samples.json", 1, "run.html", "run.samples.json", "run.trace.json"),
        ("out", 1, "out/profile.html", "out/profile.samples.json", "out/profile.trace.json"),
        ("o.json/", 1, "o.json/profile.html", "o.json/profile.samples.json", "o.json/profile.trace.json"),
        ("run.html", 4, "run_rank0.html", "run_rank0.samples.json", "run_rank0.trace.json"),
        ("run.json", 4, "run_rank0.html", "run_rank0.json", "run_rank0.trace.json"),
    ],
)
def test_what_a_path_means(tmp_path, monkeypatch, given, ranks, page, samples, trace):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    with ds.Profiler(given) as profiler:
        monkeypatch.chdir("/")
    expected = [str(tmp_path / name) for name in (page, samples, trace)]
    assert [profiler.report_path, profiler.samples_path, profiler.trace_path] == expected
    assert sorted(str(path) for path in tmp_path.rglob("*") if path.is_file()) == sorted(expected)


def test_a_bad_path_is_refused_before_training(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(OSError, match="Cannot write a profile in this folder"):
        ds.Profiler(tmp_path / "file").__enter__()
    assert (tmp_path / "file").read_text() == "mine"
    with pytest.raises(TypeError, match="output_path"):
        ds.Profiler(None)
    with pytest.raises(ValueError, match="output_path"):
        ds.Profiler("")
