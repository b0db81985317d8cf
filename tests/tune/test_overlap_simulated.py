"""The model policy on simulated ops whose rows overlap, whose service saturates, or whose workers grow."""

from dataclasses import replace

import pytest
from tune_support import MIB, ROOMY, op, simulator, window

from mdpipe._metrics.window import merge
from mdpipe._tune import gauges, sizing
from mdpipe._tune.actions import CONCURRENCY, WORKERS
from mdpipe._tune.costs import measure
from mdpipe._tune.tuner import Tuner

Op, Trainer, rate = simulator.Op, simulator.Trainer, simulator.rate
AUTO = {"concurrency": 16, "auto": True}
TWO_CORES = replace(ROOMY, cores=2)
slow = pytest.mark.slow


def simulate(op, step_s=1e-5, budget=TWO_CORES, policy="model", cadence="auto", **trainer):
    tuner = Tuner(policy, cadence, True)
    return simulator.Simulation([op], Trainer(wait_s=step_s, **trainer), budget, tuner, noise=0.2)


def in_flight(windows):
    return [each.ops[0].in_flight for each in windows]


def test_calls_in_flight_grow_until_the_cores_are_full_in_a_handful_of_processes():
    remote = Op(cpu_s=4e-4, wait_s=0.04, **AUTO)
    run = simulate(remote)
    run.run(5)
    assert rate(run.run(4)) > 0.9 * run.optimum()
    assert remote.workers <= 4


def test_a_worker_is_counted_as_one_core():
    parsing = Op(cpu_s=2e-3, wait_s=0.02, **AUTO)
    run = simulate(parsing, budget=replace(ROOMY, cores=8))
    run.run(4)
    assert rate(run.run(2)) > 0.9 * run.optimum()
    assert 8 <= parsing.workers <= 12


def test_calls_that_queue_for_the_gil_get_no_more_in_flight():
    run = simulate(Op(cpu_s=2e-3, wait_s=0.01, max_workers=2, **AUTO), budget=ROOMY)
    assert max(in_flight(run.run(10))) == 32


@pytest.mark.parametrize(("cores_each", "workers"), [(1, 11), (4, 3)])
def test_threads_that_were_seen_to_use_several_cores_need_fewer_processes(cores_each, workers):
    times = {
        "busy_s": 2.0,
        "cpu_s": 2.0 * cores_each,
        "calls": 3200,
        "in_flight_s": 32.0,
        "rows_per_step": 32,
    }
    measured = window(op("map", concurrency=16, may_overlap=True, tunes_concurrency=True, **times))
    measured = replace(measured, trainer_wait_s=1.0)
    eight = replace(ROOMY, cores=8)
    assert sizing.plan(measure(measured, measured, eight), eight, {}).settings["map", WORKERS] == workers


def test_a_remote_op_is_sized_by_the_remote_cores_though_the_local_ones_are_full():
    times = {"busy_s": 2.0, "cpu_s": 0.2, "calls": 3200, "in_flight_s": 32.0, "rows_per_step": 32}
    fields = {"remote": True, "concurrency": 16, "may_overlap": True, "tunes_concurrency": True}
    measured = window(op("map", **fields, **times), trainer_wait_s=1.0, trainer_cpu_s=0.01)
    budget = replace(ROOMY, cores=1, remote_cores=4)
    plan = sizing.plan(measure(measured, measured, budget), budget, {})
    assert plan.limit.cause == "remote cores"
    assert 4 <= plan.settings["map", WORKERS] <= 6
    assert 640 <= plan.settings["map", WORKERS] * plan.settings["map", CONCURRENCY] <= 900


def test_a_slow_trainer_gets_calls_in_flight_back():
    remote = Op(cpu_s=5e-5, wait_s=0.01, workers=3, concurrency=256, auto=True)
    run = simulate(remote, 0.03)
    run.run(14)
    assert 11 <= remote.workers * remote.concurrency <= 20
    assert gauges.wait_share(merge(run.run(3))) < 0.02


def test_a_fixed_concurrency_is_kept_and_the_pool_is_sized():
    remote = Op(cpu_s=5e-5, wait_s=0.04, concurrency=8)
    run = simulate(remote, 0.02)
    run.run(6)
    assert remote.concurrency == 8
    assert 8 <= remote.workers <= 14
    assert gauges.wait_share(merge(run.run(2))) < 0.02


def test_rows_too_large_for_a_long_task_get_more_workers():
    images = Op(cpu_s=2e-4, wait_s=0.05, row_bytes=10**6, **AUTO)
    run = simulate(images, 0.03)
    run.run(8)
    assert images.concurrency <= 8
    assert gauges.wait_share(merge(run.run(3))) < 0.02


@pytest.mark.parametrize("form", [AUTO, {}, pytest.param({"concurrency": 8}, marks=slow)], ids=str)
def test_it_stops_at_the_knee_of_a_service_and_retries_gently(form):
    run = simulate(Op(cpu_s=2e-4, wait_s=0.1, served=64, **form))
    run.run(20)
    settled = run.run(35)
    assert rate(settled) > 0.9 * run.optimum()
    assert max(in_flight(run.windows)) <= 128
    assert min(in_flight(settled)) < max(in_flight(settled))  # it did retry


@pytest.mark.parametrize("served", [4, 12, pytest.param(40, marks=slow), pytest.param(150, marks=slow)])
def test_a_knee_is_found_wherever_it_lies(served):
    run = simulate(Op(cpu_s=1e-4, wait_s=0.04, served=served, **AUTO))
    run.run(45 if served < 32 else 15)
    settled = run.run(20)  # steps come in bursts
    assert rate(settled) > 0.9 * run.optimum()
    assert max(in_flight(settled)) <= 2 * served


def test_a_blocking_pool_stops_at_its_knee_while_another_ops_calls_grow():
    overlapped, blocking = Op(cpu_s=1e-4, wait_s=0.1, **AUTO), Op(cpu_s=1e-4, wait_s=0.02, served=16)
    run = simulator.Simulation([overlapped, blocking], Trainer(1e-5), TWO_CORES, Tuner("model", "auto", True))
    run.run(20)
    assert 16 <= blocking.workers <= 32
    assert rate(run.run(10)) > 0.9 * run.optimum()


@slow
def test_calls_in_flight_follow_a_service_whose_limit_changes():
    limited = Op(cpu_s=1e-4, wait_s=0.04, served=48, **AUTO)
    run = simulate(limited)
    run.run(12)
    limited.served = 12
    run.run(40)
    assert limited.workers * limited.concurrency <= 24
    limited.served = 48
    run.run(150)
    assert rate(run.run(20)) > 0.9 * run.optimum()


@pytest.mark.parametrize("after_s", [8, pytest.param(10, marks=slow), pytest.param(14, marks=slow)])
def test_a_limit_that_falls_in_the_middle_of_a_trial_is_found(after_s):
    limited = Op(cpu_s=1e-4, wait_s=0.04, served=48, **AUTO)
    run = simulate(limited)
    run.run(after_s)
    limited.served = 12
    run.run(30)
    assert limited.workers * limited.concurrency <= 24


def test_the_classic_rules_raise_concurrency_for_an_op_that_waits():
    remote = Op(cpu_s=5e-5, wait_s=0.05, **AUTO)
    simulate(remote, 0.002, policy="classic", epoch_steps=40).run(6)
    assert remote.concurrency == 128


@pytest.mark.parametrize("cadence", ["auto", pytest.param("epoch", marks=slow)])
@pytest.mark.parametrize("fills_s", [0.3, 3, pytest.param(30, marks=slow)])
def test_workers_that_fill_a_cache_stay_within_the_budget(fills_s, cadence):
    caching = Op(cpu_s=5e-5, wait_s=0.01, cache_bytes=300 * MIB, cache_s=fills_s)
    run = simulate(
        caching, budget=replace(TWO_CORES, memory_bytes=1024 * MIB), cadence=cadence, epoch_steps=20
    )
    assert max(map(gauges.held_bytes, run.run(fills_s + 15))) <= 1.2 * 1024 * MIB
    assert caching.workers == 3
    decisions = len(run.decisions)
    run.run(40)
    assert len(run.decisions) == decisions


@pytest.mark.parametrize("after_s", [0.3, 0.7, 1.2])
def test_a_hiccup_does_not_undo_a_cut(after_s):
    remote = Op(wait_s=0.018, workers=8)
    run = simulate(remote, 0.05, batch=4)
    while not run.decisions:
        run.run(0.1)
    cut = remote.workers
    run.run(after_s)
    remote.wait_s = 0.3
    run.run(0.1)
    remote.wait_s = 0.018
    windows = run.run(10)
    assert sum(each.trainer_wait_s for each in windows) > 0.03
    assert max(in_flight(windows)) <= cut + 1 <= 4
