"""The model policy on simulated pipelines."""

import subprocess
import sys
from dataclasses import replace
from logging import WARNING
from pathlib import Path

import pytest
from tune_support import MIB, ROOMY, simulator

from mdpipe._metrics.window import Budget, merge
from mdpipe._tune import gauges
from mdpipe._tune.actions import Action
from mdpipe._tune.tuner import Tuner

Op, Trainer, rate = simulator.Op, simulator.Trainer, simulator.rate
TWO_CORES = replace(ROOMY, cores=2)


def simulate(ops, trainer, budget=ROOMY, cadence="auto", noise=0.1, **options):
    return simulator.Simulation(ops, trainer, budget, Tuner("model", cadence, True), noise=noise, **options)


def waited(windows):
    return gauges.wait_share(merge(windows))


@pytest.mark.parametrize(
    ("workers", "expected"), [(1, (1, 1)), (3, (1, 1 / 3)), (10, (2 * 1024 / 4374, 2 * 335 / 4374))]
)
def test_two_cores_are_shared_by_the_kernels_weights(workers, expected):
    assert simulator.speeds(2, 1, workers) == pytest.approx(expected)


def test_a_waiting_op_passes_the_core_count_within_seconds():
    remote = Op(cpu_s=3e-5, wait_s=0.01)
    run = simulate([remote], Trainer(wait_s=0.008), TWO_CORES)
    run.run(2)
    assert rate(run.run(2)) > 0.95 * 125
    assert 40 <= remote.workers <= 60
    assert len(run.decisions) == 1


def test_epoch_cadence_acts_between_epochs_and_needs_one():
    run = simulate([Op(wait_s=0.0024)], Trainer(wait_s=0.006, epoch_steps=100), TWO_CORES, "epoch")
    windows = run.run(7)
    ends = [round(each.start_s + each.duration_s, 6) for each in windows if each.epoch_end]
    assert {round(at_s, 6) for at_s, _ in run.decisions} <= set(ends)
    assert ends[0] / (ends[1] - ends[0]) > 4.2


def test_ray_65540_cores_are_shared_in_proportion_and_follow_a_swap():
    first, second = Op(cpu_s=0.017), Op(cpu_s=0.021, warm_up_s=1.0)
    run = simulate([first, second], Trainer(wait_s=1e-3, batch=8), replace(ROOMY, cores=9), noise=0.05)
    run.run(20)
    assert (first.workers, second.workers) == (4, 5)
    first.cpu_s, second.cpu_s = second.cpu_s, first.cpu_s
    run.run(20)
    assert (first.workers, second.workers) == (5, 4)


@pytest.mark.parametrize("cadence", ["auto", "epoch"])
@pytest.mark.parametrize("pause_s", [0.5, 20])
def test_ray_45331_validation_pauses_cause_no_collapse_and_regrowth(cadence, pause_s):
    heavy = Op(cpu_s=1e-3, workers=8)
    run = simulate([heavy], Trainer(wait_s=0.02, epoch_steps=150, pause_s=pause_s), cadence=cadence)
    windows = run.run(6 * (3 + pause_s))
    assert 2 <= heavy.workers <= 3
    assert len(run.decisions) == 1
    assert sum(each.trainer_wait_s for each in windows) < 0.02 * 6 * 3


def test_ray_40753_a_long_pause_in_mid_epoch_changes_nothing():
    remote, trainer = Op(wait_s=0.005), Trainer(wait_s=0.02)
    run = simulate([remote], trainer)
    run.run(8)
    decisions = len(run.decisions)
    trainer.wait_s = 600
    run.run(0.1)
    trainer.wait_s = 0.02
    run.run(610)
    assert len(run.decisions) == decisions
    assert waited(run.run(2)) < 0.02


def test_tensorflow_33516_rows_that_jump_in_size_are_brought_back_into_the_budget():
    loader = Op(wait_s=0.02, row_bytes=10_000)
    run = simulate([loader], Trainer(wait_s=0.005, batch=8), replace(ROOMY, memory_bytes=512 * MIB))
    run.run(5)
    assert loader.workers > 30
    loader.row_bytes = 20 * MIB
    run.run(0.2)
    assert all(gauges.held_bytes(each) <= 512 * MIB for each in run.run(20))
    assert loader.workers >= 4  # the device ring pins whole batches of 160 MiB
    assert any(line.level == WARNING and "memory budget is 512.0 MiB" in line.text for line in run.lines)
    assert "set_memory_budget" in run.tuner.explain()


def test_a_slow_trainer_gets_workers_and_memory_back():
    ops = [Op(cpu_s=cpu_s, workers=8, depth=16, row_bytes=10**5) for cpu_s in (2e-5, 4e-4)]
    run = simulate(ops, Trainer(wait_s=0.03))
    before = run.run(1)[-1]
    windows = run.run(10)
    assert [op.workers for op in ops] == [1, 1]
    assert gauges.held_bytes(windows[-1]) < 0.3 * gauges.held_bytes(before)
    assert waited(windows) < 0.02


@pytest.mark.parametrize(("served", "most"), [(2, 3), pytest.param(10, 14, marks=pytest.mark.slow)])
def test_growth_stops_where_a_shared_service_does(served, most):
    limited = Op(wait_s=0.01, served=served)
    run = simulate([limited], Trainer(wait_s=0.004, batch=16), TWO_CORES)
    run.run(15)
    assert served <= limited.workers <= most
    assert rate(run.run(4)) > 0.93 * run.optimum()
    assert "more workers did not speed up MapOp(ID:3)" in run.tuner.explain()
    assert max(each.ops[0].workers for each in run.run(40)) <= 2 * most
    assert len(run.decisions) <= 4


def test_a_lifted_service_limit_is_found_by_a_later_retry():
    limited = Op(wait_s=0.01, served=2)
    run = simulate([limited], Trainer(wait_s=0.02, batch=16))
    run.run(15)
    limited.served = 100
    run.run(40)
    assert waited(run.run(2)) < 0.02


@pytest.mark.parametrize("factor", [4, 1 / 4])
def test_it_follows_a_cost_that_changes(factor):
    remote = Op(wait_s=0.008)
    run = simulate([remote], Trainer(wait_s=0.02))
    run.run(10)
    remote.wait_s *= factor
    run.run(12)
    assert 1 <= remote.workers / (12.8 * factor) <= 1.6
    assert waited(run.run(3)) < 0.02


def test_rare_slow_rows_are_met_with_depth():
    source, trainer = Op(wait_s=4e-4, workers=1, sequential=True), Trainer(wait_s=0.02)
    run = simulate([source], trainer, noise=1.2)
    assert waited(run.run(2)) > 0.02
    run.run(30)
    assert source.depth > 2
    assert waited(run.run(10)) < 0.02


def test_a_cap_holds_and_other_pools_are_sized_to_it():
    capped, after = Op(wait_s=0.01, max_workers=5), Op(wait_s=0.01)
    run = simulate([capped, after], Trainer(wait_s=0.002))
    run.run(10)
    assert capped.workers == 5
    assert 5 <= after.workers <= 7
    assert "MapOp(ID:4) has the most workers that you allow it" in run.tuner.explain()


def test_a_cpu_budget_holds_on_a_larger_machine():
    ops = [Op(cpu_s=0.003), Op(cpu_s=0.007, workers=20)]
    run = simulate(
        ops, Trainer(cpu_s=0.01, batch=16), Budget(6.5, 2**34, 256, strict_cores=True), machine_cores=64
    )
    run.run(10)
    whole = merge(run.run(10))
    used = (whole.trainer_cpu_s + sum(op.cpu_s for op in whole.ops)) / whole.duration_s
    assert 0.8 * 6.5 < used <= 6.5


def test_a_process_budget_is_shared_between_waiting_ops():
    ops = [Op(wait_s=0.01), Op(wait_s=0.02)]
    run = simulate(ops, Trainer(wait_s=0.002), replace(ROOMY, processes=31))
    assert max(map(gauges.local_workers, run.run(15))) <= 31
    assert [op.workers for op in ops] == [pytest.approx(10, abs=1), pytest.approx(20, abs=1)]
    assert "the limit of 31 workers" in run.tuner.explain()


def test_a_resize_by_hand_is_not_undone_as_a_failed_move():
    remote = Op(wait_s=0.005)
    run = simulate([remote], Trainer(wait_s=0.02))
    while not run.decisions:
        run.run(0.1)
    run.apply([Action("MapOp(ID:3)", "num_parallel_workers", remote.workers, 1, "by hand")])
    run.run(10)
    assert run.decisions[1][1][0].old == 1
    assert not any("did not pay" in line.text for line in run.lines)
    assert waited(run.run(2)) < 0.02


@pytest.mark.parametrize(
    ("op", "machine_cores", "words"),
    [
        (Op(cpu_s=2e-3, workers=1, sequential=True), 2, ["cannot grow", "__getitem__"]),
        (Op(cpu_s=2e-3), 2, ["computes", "no cores are left, and MapOp(ID:3) takes"]),
        (Op(cpu_s=2e-3), 1, ["starved of a core", "other programs"]),
        (Op(wait_s=5e-5), 2, ["waits", "The network is the bottleneck"]),
    ],
)
def test_explain_names_the_limit(op, machine_cores, words):
    run = simulate([op], Trainer(wait_s=0.004), TWO_CORES, machine_cores=machine_cores)
    run.run(12)
    for expected in words:
        assert expected in run.tuner.explain()


def test_explain_predicts_the_rate_with_twice_the_cores():
    runs = [simulate([Op(cpu_s=2e-3)], Trainer(cpu_s=0.004), replace(ROOMY, cores=cores)) for cores in (3, 6)]
    for run in runs:
        run.run(8)
    predicted = float(runs[0].tuner.explain().split("about ")[-1].split()[0])
    assert predicted == pytest.approx(rate(runs[1].run(4)), rel=0.1)


@pytest.mark.parametrize("count", [2, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])])
def test_invented_pipelines_reach_the_optimum_and_hold_still(count):
    script = Path(__file__).parents[2] / "scripts" / "simulator.py"  # it uses every core
    printed = subprocess.check_output([sys.executable, script, "--pipelines", str(count)], text=True)
    found = dict(line.split(": ", 1) for line in printed.splitlines())
    assert found["over a budget"] == "[]"
    assert int(found["meet every condition"]) >= 0.95 * count
