"""AutoTune on real processes. Work and training are waits, so that a busy machine changes little."""

import itertools
import json
import logging
import time

import numpy as np
import psutil
import pytest
from support import alive, numbers, run_script, wait_until
from tune_support import MIB

import mdpipe as ds

QUICK_STEP_S = 0.01  # calls for five workers even where a busy machine doubles it


@pytest.fixture(autouse=True)
def tuned(fresh_config, caplog):
    ds.config.set_enable_autotune(True)
    caplog.set_level(logging.INFO, "mdpipe")


def waits(seconds):
    def fetch(x):
        time.sleep(seconds)
        return x

    return fetch


class Remote:
    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        return (waits(0.03)(index),)


def starving(rows=10**5, **pool):
    """A trainer with steps of 20 ms needs six workers, and one with `QUICK_STEP_S` twice as many."""
    return numbers(rows).map(waits(0.03), **pool).batch(4)


def opened(dataset):
    return dataset.create_tuple_iterator(output_numpy=True)


def train_until(iterator, condition, step_s=0.02):
    """Returns the first column of each batch."""
    batches, deadline = [], time.monotonic() + 30
    for batch in itertools.chain.from_iterable(itertools.repeat(iterator)):
        batches.append(batch[0].ravel()[:4].tolist())
        time.sleep(step_s)
        if condition(iterator.stats()):
            return batches
        assert time.monotonic() < deadline, iterator.explain()


def workers(stats, index=1):
    return stats.ops[index].num_parallel_workers


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("where", ["map", "source"])
def test_a_starved_trainer_gains_workers_and_gets_the_same_rows(where, caplog):
    index = int(where == "map")
    dataset = starving() if index else ds.GeneratorDataset(Remote(), ["x"], shuffle=False).batch(4)
    with opened(dataset) as iterator:
        batches = train_until(iterator, lambda stats: len(stats.ops[index].pids) >= 5, QUICK_STEP_S)
        name = iterator.stats().ops[index].name
    assert np.ravel(batches).tolist() == list(range(4 * len(batches)))
    assert any(text.startswith(f"{name} num_parallel_workers: old value 2") for text in warnings(caplog))


@pytest.mark.parametrize(("policy", "cadence"), [("classic", "auto"), ("model", "epoch")])
def test_epoch_cadence_changes_nothing_until_the_epoch_ends(policy, cadence, caplog):
    ds.config.set_autotune_policy(policy)
    ds.config.set_autotune_cadence(cadence)
    with opened(starving(40, num_parallel_workers=1)) as iterator:
        assert {workers(iterator.stats()) for _ in iterator} == {1}
        stats = iterator.stats()
    assert (workers(stats) > 1, stats.bottleneck) == (psutil.cpu_count() > 1 or policy == "model", "data")
    for field in ("Epoch #1", "Average Pipeline time", "Empty Freq", "75% threshold", "AutoTune finished"):
        assert field in caplog.text
    assert f"MapOp(ID:3) num_parallel_workers: {workers(stats)} prefetch_size:" in caplog.text


def images(rows=10**5, **pool):
    return numbers(rows).map(lambda x: np.full(MIB // 4, x % 256, np.uint8), **pool).batch(4)


@pytest.mark.slow
def test_a_slow_trainer_gets_workers_and_memory_back(caplog):
    ds.config._set(chunk_units=4)  # or the full rings can hold half a minute of steps
    ds.config.set_num_parallel_workers(8)
    ds.config.set_prefetch_size(16)
    with opened(images()) as iterator:
        next(iterator)
        sizes = []
        pids = wait_until(
            lambda: len(pids := [p for op in iterator.stats().ops for p in op.pids]) == 24 and pids
        )

        def given_back(now):  # perhaps in several moves, and the tuner moves only while the trainer reads
            sizes.append(now.shared_bytes)
            return sizes[-1] < 0.3 * max(sizes) and sum(map(alive, pids)) <= 4 and now.bottleneck == "network"

        train_until(iterator, given_back, 0.04)
    assert "MapOp(ID:3) prefetch_size: old value 16" in caplog.text


def test_the_classic_policy_halves_queues_for_a_slow_trainer():
    ds.config.set_autotune_policy("classic")
    ds.config.set_prefetch_size(8)
    with opened(numbers(40).batch(4)) as iterator:
        train_until(iterator, lambda stats: stats.ops[0].prefetch_size == 4)
        assert iterator.stats().bottleneck == "network"


@pytest.mark.parametrize("sink", [False, True])
def test_it_acts_in_sink_mode_only(sink, caplog):
    result = ds.train(2, starving(24, num_parallel_workers=1), lambda x: 0.0, dataset_sink_mode=sink)
    assert len(result.epochs) == 2
    assert ("Epoch #2" in caplog.text) == sink


@pytest.mark.parametrize("switch", ["0", "1"])
@pytest.mark.slow
def test_the_environment_switch_and_stderr_without_logging(tmp_path, monkeypatch, switch):
    monkeypatch.setenv("MDPIPE_AUTOTUNE", switch)
    status, _, err = run_script(
        tmp_path,
        """
        import time, mdpipe as ds
        data = ds.NumpySlicesDataset(list(range(40))).map(lambda x: time.sleep(0.03) or x).batch(4)
        for _ in data.create_tuple_iterator(num_epochs=1, output_numpy=True):
            pass
        """,
    )
    assert status == 0
    if switch == "0":
        assert not err
    else:
        assert "Data is the bottleneck" in err
        assert "MapOp(ID:3) num_parallel_workers: " in err
        assert "set_prefetch_size" in err
        assert "Epoch #" not in err


@pytest.mark.parametrize(("pool", "most"), [({"max_workers": 3}, 3), ({"pinned": True}, 2)])
def test_caps_and_pins_hold(pool, most):
    with opened(starving(num_parallel_workers=2, **pool)) as iterator:

        def held(stats):  # just after any move, explain() says only that it is not yet measured
            assert workers(stats) <= most
            capped = stats.steps > 30 and workers(stats) == most
            return capped and "MapOp(ID:3) has the most workers that you allow it" in iterator.explain()

        train_until(iterator, held)


def test_explain_advises_on_a_plain_generator_with_tuning_off():
    ds.config.set_enable_autotune(False)
    source = ds.GeneratorDataset(lambda: ((waits(0.01)(x),) for x in range(80)), ["x"])
    with opened(source.batch(4)) as iterator:
        list(iterator)
    assert "cannot grow" in iterator.explain()
    assert "__getitem__" in iterator.explain()


def test_tensorflow_72369_the_choice_is_readable_saved_and_reused(tmp_path, caplog):
    ds.config.set_enable_autotune(True, tmp_path / "tuned")
    with opened(starving()) as training:
        train_until(training, lambda stats: workers(stats) >= 5, QUICK_STEP_S)
        with opened(numbers(8).batch(4)) as validation:
            list(validation)
        assert "MapOp(ID:3)" in training.explain()
    chosen = [(op.num_parallel_workers, op.prefetch_size) for op in training.stats().ops]
    document = json.loads((tmp_path / "tuned_0.json").read_text())
    assert document["tree"]["children"][0]["num_parallel_workers"] == chosen[1][0]
    assert len(document["other_pipelines"]) == 1

    ds.config.set_enable_autotune(False)
    ds.config.load_autotune(tmp_path / "tuned_0.json")
    with opened(starving()) as again:
        assert [(op.num_parallel_workers, op.prefetch_size) for op in again.stats().ops] == chosen
    with opened(numbers(8).map(abs).map(abs)) as other:
        assert workers(other.stats()) == 2
    assert "was saved for another pipeline" in warnings(caplog)[-1]


@pytest.mark.slow
def test_ray_45331_a_validation_run_leaves_the_training_pools_alone():
    training = opened(numbers(4 * 40).map(waits(0.015), num_parallel_workers=8).batch(4))
    validation = opened(starving(48, num_parallel_workers=4))
    with training, validation:
        train_until(training, lambda stats: workers(stats) <= 3, 0.05)  # spare workers were given back
        sizes = set()
        for iterator in (training, validation, training):
            for _ in iterator:
                time.sleep(0.05 if iterator is training else 0.1)
                sizes.add(workers(training.stats()))
        assert sizes <= {2, 3}
        assert training.stats().supervisor_pid == validation.stats().supervisor_pid


@pytest.mark.slow
def test_an_idle_validation_pipeline_gives_way(snapshot_bytes):
    ds.config._set(chunk_units=4)  # so that the validation pipeline surely fits while it is alone
    ds.config.set_memory_budget(140 * MIB + 4 * snapshot_bytes)  # two pipelines, and their templates
    with opened(images(num_parallel_workers=6)) as validation:
        train_until(validation, lambda stats: stats.steps >= 10)
        assert workers(validation.stats()) == 6
        # Four workers fit with room to spare once the validation pipeline has shrunk, and not before.
        hungry = numbers(10**5).map(lambda x: waits(0.03)(np.zeros(MIB // 2, np.uint8))).batch(4)
        with opened(hungry) as training:
            train_until(training, lambda stats: workers(stats) >= 4 and workers(validation.stats()) < 6)
        assert next(validation)[0][0, 0] == 40


@pytest.mark.slow
def test_ray_40753_a_paused_trainer_costs_nothing_and_changes_nothing(caplog):
    ds.config._set(chunk_units=4)  # or the size of the source's slots follows how fast its ring first filled
    ds.config.set_multiprocessing_timeout_interval(1)
    with opened(numbers(10**5).map(waits(0.015)).batch(4)) as iterator:
        train_until(iterator, lambda stats: stats.steps >= 10, 0.05)
        caplog.clear()  # a start that took over a second was rightly reported as a stall
        stats = iterator.stats()
        family = [psutil.Process(pid) for pid in (stats.supervisor_pid, *stats.ops[1].pids)]

        def slept_through():
            switches = [each.num_ctx_switches() for each in family]
            time.sleep(1.2)  # longer than the stall warning's interval
            return switches == [each.num_ctx_switches() for each in family]

        time.sleep(0.3)
        wait_until(slept_through)
        assert iterator.stats().shared_bytes < MIB
        train_until(iterator, lambda now: now.steps >= stats.steps + 20, 0.05)
        assert workers(iterator.stats()) >= 2
    assert not any("stuck" in text or "pid" in text for text in warnings(caplog))


@pytest.mark.slow
def test_tensorflow_33516_rows_that_jump_in_size_stay_inside_the_budget(caplog):
    ds.config.set_memory_budget(512 * MIB)
    ds.config.set_prefetch_size(16)
    growing = numbers(160).map(
        lambda x: np.zeros(10_000 if x < 100 else 20 * MIB, np.uint8), num_parallel_workers=16
    )
    with opened(growing) as iterator:
        peak = 0
        for (row,) in iterator:
            time.sleep(0.01 * (row.size > MIB))
            peak = max(peak, iterator.stats().shared_bytes)
    assert 20 * MIB < peak <= 512 * MIB
    assert any("memory budget" in text for text in warnings(caplog))


def test_the_profiler_warns_and_records_the_changes(tmp_path, caplog):
    with ds.Profiler(tmp_path / "profile.json"), opened(starving()) as iterator:
        train_until(iterator, lambda stats: workers(stats) > 2)
    assert any("AutoTune and the Profiler are both on" in text for text in warnings(caplog))
    decisions = json.loads((tmp_path / "profile.json").read_text())["pipelines"][0]["decisions"]
    assert any(decision["op"] == "MapOp(ID:3)" for decision in decisions)
