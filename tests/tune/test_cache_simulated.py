"""When the tuner keeps decoded images, and when it lets them go, on simulated jobs."""

from dataclasses import replace

import pytest
from tune_support import MIB, ROOMY, simulator

from mdpipe._tune.actions import CACHE
from mdpipe._tune.tuner import Tuner

Op, Trainer, rate = simulator.Op, simulator.Trainer, simulator.rate
IMAGES = 1600
TWO_CORES = replace(ROOMY, cores=2)


def simulate(step_s=1e-4, budget=TWO_CORES, epochs=1000, policy="model", **fields):
    costs = {"cpu_s": 2e-3, "decode_s": 1.6e-3, "hit_s": 1e-4, "image_bytes": MIB // 2} | fields
    trainer = Trainer(wait_s=step_s, epoch_steps=IMAGES // 32, epochs=epochs)
    return simulator.Simulation([Op(**costs)], trainer, budget, Tuner(policy, "auto", True), noise=0.1)


def cache_actions(run):
    return [action for _, actions in run.decisions for action in actions if action.setting == CACHE]


def test_with_no_cores_left_it_keeps_every_image_and_says_why():
    run = simulate()
    run.run(6)
    assert rate(run.run(6)) > 3 * run.optimum()
    (action,) = cache_actions(run)
    assert action.new == run.images.nbytes == IMAGES * MIB // 2
    (line,) = (line.text for line in run.lines if "cache of decoded images" in line.text)
    assert "no cores are left" in line
    assert "all 1,600 images are kept decoded, in 800.0 MiB" in line
    assert "AutoTune keeps 800.0 MiB of decoded images, and 100% of the images" in run.tuner.explain()


@pytest.mark.parametrize(
    "job",
    [
        {"step_s": 0.1},
        {"epochs": 1},
        {"wait_s": 0.02, "max_workers": 2},
        {"decode_s": 1.5e-4},
        {"image_bytes": 1024 * MIB},
        {"policy": "classic"},
    ],
    ids=["slow trainer", "one epoch", "cores are free", "little to save", "little fits", "classic"],
)
def test_it_keeps_nothing_where_that_would_not_pay(job):
    run = simulate(**job)
    run.run(6)
    assert not cache_actions(run)
    assert not run.images.nbytes


def test_an_open_ended_iterator_caches_from_its_second_epoch():
    run = simulate(epochs=None)
    assert not any(window.cache_bytes for window in run.run(1.5))
    run.run(2)
    assert run.images.nbytes


def test_it_keeps_what_fits_and_gives_way_to_workers():
    run = simulate(budget=replace(TWO_CORES, memory_bytes=420 * MIB))
    run.run(6)
    assert rate(run.run(3)) > 1.35 * run.optimum()
    run.ops[0].worker_bytes = 100 * MIB
    run.run(12)
    assert run.ops[0].workers >= 2
    assert 0 < run.images.nbytes <= 220 * MIB
    assert "need the memory" in cache_actions(run)[-1].reason


def test_it_lets_go_for_a_slow_trainer_but_not_for_one_that_only_the_cache_feeds():
    run = simulate(step_s=0.02)
    run.run(20)
    assert run.tuner.bottleneck == "network"
    assert len(cache_actions(run)) == 1
    run.trainer.wait_s = 0.1
    run.run(20)
    assert not run.images.nbytes
    assert [action.new for action in cache_actions(run)[1:]] == [0]
    assert rate(run.run(5)) > 9.5
    run.trainer.wait_s = 1e-4
    run.run(15)
    assert run.images.stored == IMAGES


def test_images_that_never_come_back_are_let_go_for_good():
    run = simulate(images_change=True)
    run.run(20)
    assert [action.new > 0 for action in cache_actions(run)] == [True, False]
    assert not run.images.nbytes
