import re
from logging import DEBUG, INFO, WARNING

import pytest
from tune_support import MIB, ROOMY, op, simulator, window

from mdpipe._metrics.window import merge
from mdpipe._runtime import log
from mdpipe._tune.tuner import Tuner
from mdpipe._tune.voice import Voice

STARVED = window(
    op("CifarOp(ID:4)", full=1.0, cpu=0.1),
    op("MapOp(ID:3)", ["CifarOp(ID:4)"], full=0.1, cpu=0.99, slot_bytes=MIB),
    op("BatchOp(ID:2)", ["MapOp(ID:3)"], depth=1, full=0.05, cpu=0.01),
    trainer_wait_s=0.8,
    device_empty_s=0.95,
)


def text_at(lines, level):
    return "\n".join(line.text for line in lines if line.level == level)


def test_an_epoch_logs_the_guides_fields():
    tuner = Tuner("classic", "auto", True)
    assert "AutoTune started" in text_at(tuner.start(), INFO)
    _, lines = tuner.observe(STARVED, ROOMY)
    info, warnings = text_at(lines, INFO), text_at(lines, WARNING)
    assert "Epoch #1: Average Pipeline time is 10.000 ms; for all epochs, 10.000 ms" in info
    assert "Device Connector Size: 0.05, Connector Capacity: 1, Utilization: 5.0%, Empty Freq: 95.0%" in info
    assert "Utilization 5.0% is below the 75% threshold" in warnings
    assert (
        "MapOp(ID:3) is slow: input connector utilization 100.0%, output connector utilization 10.0%"
        in warnings
    )
    assert re.search(r"low worker CPU.*BatchOp\(ID:2\) 1.0%", warnings)
    assert "MapOp(ID:3) num_parallel_workers: old value 2, new value 4" in warnings
    assert "BatchOp(ID:2) prefetch_size: old value 1, new value 5" in warnings


def test_the_end_gives_the_tree_with_the_last_changes_and_advice():
    tuner = Tuner("classic", "auto", True)
    tuner.observe(STARVED, ROOMY)
    finished, *final = tuner.finish()
    assert (finished.text, finished.final) == ("AutoTune finished", False)
    assert all(line.final and line.level == INFO for line in final)
    assert [line.text for line in final[1:4]] == [
        "CifarOp(ID:4) num_parallel_workers: 2 prefetch_size: 4",
        "MapOp(ID:3) num_parallel_workers: 4 prefetch_size: 4",
        "BatchOp(ID:2) num_parallel_workers: 2 prefetch_size: 5",
    ]
    for advice in ("set_prefetch_size(5)", "set_num_parallel_workers(4)", "9.0 MiB"):
        assert advice in final[4].text


@pytest.mark.parametrize("policy", ["classic", "model"])
def test_a_tuner_that_is_off_only_observes(policy):
    tuner = Tuner(policy, "auto", False)
    assert tuner.bottleneck is None
    assert "Nothing has been measured" in tuner.explain()
    assert [tuner.observe(STARVED, ROOMY) for _ in range(4)] == [([], [])] * 4
    assert tuner.start() == tuner.finish() == []
    assert tuner.bottleneck == "data"
    assert "MapOp(ID:3) has too few workers" in tuner.explain()
    assert "set_enable_autotune(True)" in tuner.explain()


@pytest.mark.parametrize("cadence", ["auto", "epoch"])
def test_a_pipeline_that_keeps_up_logs_each_epoch_and_no_warning(cadence):
    trainer = simulator.Trainer(wait_s=0.02, epoch_steps=100)
    run = simulator.Simulation(
        [simulator.Op(cpu_s=1e-4)], trainer, ROOMY, Tuner("model", cadence, True), noise=0.2
    )
    run.run(11)
    assert not text_at(run.lines, WARNING)
    assert re.findall(r"Epoch #(\d): Average", text_at(run.lines, INFO)) == list("12345")


@pytest.mark.parametrize("policy", ["classic", "model"])
def test_a_shortage_that_nothing_can_cure_is_warned_of_once(policy):
    source = simulator.Op(cpu_s=1e-3, workers=1, sequential=True)
    trainer = simulator.Trainer(wait_s=0.005, epoch_steps=60)
    run = simulator.Simulation([source], trainer, ROOMY, Tuner(policy, "auto", True))
    run.ops[-1].depth = 128  # so that the classic rules have nothing left to add
    run.run(11)
    assert text_at(run.lines, WARNING).count("Data is the bottleneck: Utilization") == 1
    assert text_at(run.lines, INFO).count("Data is the bottleneck: Utilization") >= 3


def test_merging_adds_totals_weighs_means_and_keeps_the_last_settings():
    first = window(op("a", workers=1, full=0.0, run_delay_s=0.25), duration_s=3.0, epoch_end=False)
    both = merge([first, window(op("a", workers=3, full=1.0), start_s=3.0)])
    assert (both.start_s, both.duration_s, both.steps, both.epoch_end, both.device_size) == (
        0,
        4,
        200,
        True,
        1,
    )
    merged = both.ops[0]
    assert (merged.workers, merged.rows, merged.occupancy, merged.run_delay_s) == (3, 6400, 1.0, 0.25)


def simulated(only, voice, seconds=20):
    trainer = simulator.Trainer(wait_s=0.005, epoch_steps=60)
    run = simulator.Simulation([only], trainer, ROOMY, Tuner("model", "auto", True, voice))
    run.run(seconds)
    return run, [*run.lines, *run.tuner.finish()]


def audible(lines):
    return [line for line in lines if line.level > DEBUG or line.final]


def test_a_job_that_did_not_ask_for_the_log_is_silent_while_tuning_helps():
    run, lines = simulated(simulator.Op(wait_s=1e-3, workers=1), Voice(brief=True), seconds=6)
    assert run.decisions and "old value 1" in text_at(lines, DEBUG)
    assert not audible(lines)


def test_it_hears_once_of_what_tuning_cannot_cure_however_many_pipelines_find_that(caplog, monkeypatch):
    monkeypatch.setattr(log, "_said_once", set())
    for cpu_s in (1e-3, 2e-3):
        _, lines = simulated(simulator.Op(cpu_s=cpu_s, workers=1, sequential=True), Voice(brief=True))
        (line,) = audible(lines)
        log.log(line.level, line.text, line.final)
    (said,) = caplog.records
    assert said.levelno == WARNING and "MapOp(ID:3) runs in one process" in said.message
    assert "\n" not in said.message


@pytest.mark.parametrize("sequential", [False, True])
def test_a_loader_hears_its_own_names_for_things(sequential):
    tuner = Tuner("model", "auto", True, Voice(loader=True))
    only = op("DataLoaderOp(ID:2)", workers=1, depth=2, full=0, busy_s=1.0, cpu_s=0.1, sequential=sequential)
    lines, explanations = [], []
    for second in range(4):
        lines += tuner.observe(window(only, start_s=second, trainer_wait_s=0.9), ROOMY)[1]
        explanations.append(tuner.explain())
    logged = "\n".join(line.text for line in lines + tuner.finish())
    workers, factor = map(
        int, re.search(r"ended with num_workers=(\d+), prefetch_factor=(\d+)", logged).groups()
    )
    (ended,) = tuner.ops
    assert workers == ended.workers and (factor - 2) * workers + 1 < ended.depth <= (factor - 1) * workers + 1
    assert ("raise num_workers" if sequential else "num_workers: old value 1") in logged
    assert "Epoch #1: Average Pipeline time" in logged
    assert explanations[-1].split()[:4] == ["op", "num_workers", "prefetch_factor", "ms/batch"]
    assert not re.search("num_parallel_workers|prefetch_size", logged + "".join(explanations))


def test_advice_does_not_wait_for_the_end_of_an_epoch():
    source = simulator.Op(cpu_s=1e-3, workers=1, sequential=True)
    trainer = simulator.Trainer(wait_s=0.005, epoch_steps=10**9)
    run = simulator.Simulation([source], trainer, ROOMY, Tuner("model", "auto", True, Voice(brief=True)))
    run.run(20)
    assert [line.level for line in audible(run.lines)] == [WARNING]
