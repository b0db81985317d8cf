"""Iterators, getters, generators, config and the training loop."""

import dataclasses
import itertools
import os
import re

import numpy as np
import pytest
from support import first_column, numbers, rows_of, wait_until

import mdpipe as ds


def values(rows):
    return [int(row[0]) for row in rows]


def test_each_for_takes_an_epoch_and_a_break_keeps_its_place(backend):
    iterator = numbers(5).create_tuple_iterator(num_epochs=2)
    assert values(itertools.islice(iterator, 2)) == [0, 1]
    assert [values(iterator), values(iterator)] == [[2, 3, 4], [0, 1, 2, 3, 4]]
    with pytest.raises(RuntimeError, match="has given its 2 epochs"):
        next(iterator)


def test_looping_over_a_dataset_starts_a_new_epoch_each_time(backend):
    """datasets#6673"""
    ds.config.set_seed(0)
    dataset = numbers(30, shuffle=True).map(lambda x: (x, os.getpid()), "x", ["x", "pid"], 1)
    next(iter(dataset))
    epochs = [[(int(x.asnumpy()), int(pid)) for x, pid in dataset] for _ in range(3)]
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert {len(epoch) for epoch in epochs} == {30}
    assert len({pid for epoch in epochs for _, pid in epoch}) == 1
    assert len(list(zip(dataset, dataset))) == 30


def test_set_epoch_goes_to_that_epochs_start(backend):
    with numbers(20, shuffle=True).shuffle(4).create_tuple_iterator() as iterator:
        epochs = [values(iterator) for _ in range(3)]
        next(iterator)
        iterator.set_epoch(1)
        assert [values(iterator), values(iterator)] == epochs[1:]


def test_a_plain_generator_gives_each_row_once_whatever_the_workers():
    """datasets#3423"""
    dataset = ds.GeneratorDataset(lambda: iter(range(1000)), "id", num_parallel_workers=4)
    assert first_column(dataset, epochs=2) == list(range(1000)) * 2


def test_generator_shards_wrap_round_to_equal_length():
    ds.config.set_debug_mode(True)
    shards = [ds.GeneratorDataset(lambda: iter(range(10)), "x", num_shards=4, shard_id=n) for n in range(4)]
    assert [first_column(shard) for shard in shards] == [[0, 4, 8], [1, 5, 9], [2, 6, 0], [3, 7, 1]]


def test_a_spent_iterator_too_large_to_keep_is_an_error_not_an_empty_epoch(monkeypatch):
    ds.config.set_debug_mode(True)
    monkeypatch.setattr("mdpipe._ops.one_shot.MAX_KEPT_BYTES", 100)
    with ds.GeneratorDataset((n for n in range(3)), "x").create_tuple_iterator() as iterator:
        assert values(iterator) == [0, 1, 2]
        with pytest.raises(ds.PipelineError, match="used up"):
            next(iterator)


def test_a_users_sampler_runs_in_the_trainer_when_its_epoch_begins(backend):
    class Shifted:
        shift = 0

        def __iter__(self):
            return iter(range(self.shift, 6000))

    sampler = Shifted()
    with numbers(6000, shuffle=None, sampler=sampler).batch(1000).create_tuple_iterator() as iterator:
        for sampler.shift in (0, 5990):
            assert np.concatenate([x for (x,) in iterator]).tolist() == list(range(sampler.shift, 6000))


def test_a_stateful_map_sees_every_row_in_order_in_one_worker(backend):
    seen = []
    dataset = numbers(50).map(lambda x: seen.append(x) or sum(seen), stateful=True, num_parallel_workers=4)
    assert first_column(dataset.take(20), epochs=2) == np.cumsum([*range(20)] * 2).tolist()


@pytest.mark.parametrize("cut", [lambda d: d.repeat().take(3), lambda d: d.zip(numbers(2).rename("x", "y"))])
def test_a_stateful_map_is_refused_where_prefetching_would_change_its_state(cut):
    ds.config.set_debug_mode(True)
    dataset = cut(numbers(9).map(lambda x: x, stateful=True))
    assert first_column(dataset)[:2] == [0, 1]
    for refused, epochs in ((dataset, 2), (dataset.repeat(2), 1)):
        with pytest.raises(ValueError, match=r"MapOp.* is stateful, and the (Take|Zip)Op"):
            rows_of(refused, epochs)


def test_workers_have_stable_ids_and_a_set_up_hook():
    state = {}
    dataset = (
        numbers(9)
        .repeat()
        .map(
            lambda x: state["id"],
            worker_init=lambda n: state.update(id=n),
            pinned=True,
            num_parallel_workers=3,
        )
    )
    with dataset.create_tuple_iterator() as iterator:
        seen = set()
        wait_until(lambda: seen.add(int(next(iterator)[0])) or len(seen) > 1)
        assert seen <= {0, 1, 2}
        with pytest.raises(ValueError, match="from 3 to 3"):
            iterator.resize("MapOp(ID:2)", num_parallel_workers=4)


def test_debug_mode_runs_in_this_thread_and_only_on_demand():
    ds.config.set_debug_mode(True)
    seen = []
    with numbers(100).map(lambda x: seen.append(int(x)) or x).batch(2).create_tuple_iterator() as iterator:
        next(iterator)
        assert seen == [0, 1]
        assert iterator.stats().supervisor_pid is None


def straggling(tmp_path):
    def work(x):
        if x == 5:
            wait_until((tmp_path / "go").exists)
        (tmp_path / str(x)).touch()
        return x

    ds.config._set(chunk_units=4)  # or the machine's speed decides which rows share the slow one's chunk
    return numbers(300).map(work, num_parallel_workers=2)


def test_in_order_the_other_workers_carry_on_behind_a_slow_row(tmp_path):
    """pytorch#105203"""
    ds.config.set_prefetch_size(16)
    with straggling(tmp_path).create_tuple_iterator() as iterator:
        first = next(iterator)
        wait_until((tmp_path / "299").exists)
        (tmp_path / "go").touch()
        assert values([first, *iterator]) == list(range(300))


def test_out_of_order_a_slow_row_holds_up_no_other_chunk(tmp_path):
    """pytorch#105203"""
    with straggling(tmp_path).create_tuple_iterator(ordered=False) as iterator:
        early = values(itertools.islice(iterator, 200))
        (tmp_path / "go").touch()
        assert 5 not in early
        assert sorted(early + values(iterator)) == list(range(300))
        with pytest.raises(RuntimeError, match="ordered=False"):
            iterator.state_dict()


def test_getters(backend):
    data = {"image": np.zeros((10, 4, 2), np.float32), "label": np.arange(10)}
    dataset = ds.NumpySlicesDataset(data).map(ds.transforms.TypeCast(np.int32), "label").batch(4).repeat(2)
    assert (len(dataset), dataset.get_batch_size(), dataset.get_repeat_count()) == (6, 4, 2)
    assert dataset.get_col_names() == ["image", "label"]
    assert (dataset.output_shapes(), dataset.output_types()) == ([[4, 4, 2], [4]], [np.float32, np.int32])
    assert numbers(10).filter(lambda x: x > 6).get_dataset_size() == 3
    assert (numbers(3).repeat().get_dataset_size(), len(numbers(3).repeat().take(5))) == (-1, 5)


def test_repeating_nothing_for_ever_ends(backend):
    assert rows_of(numbers(3).filter(lambda x: False).repeat(), epochs=2) == []


def test_a_pipeline_keeps_the_config_that_it_started_with_and_its_stats_are_frozen():
    ds.config.set_prefetch_size(5)
    with numbers(3).create_dict_iterator() as iterator:
        ds.config.set_prefetch_size(9)
        assert [list(row) for row in iterator] == [["x"]] * 3
        stats = iterator.stats()
        with pytest.raises(ValueError, match=r"no op 'MapOp'.*GeneratorOp\(ID:2\)"):
            iterator.resize("MapOp", 2)
    assert (stats.ops[0].prefetch_size, stats.steps) == (5, 3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.steps = 0
    with pytest.raises(RuntimeError, match="closed"):
        next(iterator)


@pytest.mark.parametrize(
    ("name", "good", "out_of_range", "wrong_type"),
    [
        ("seed", 7, -1, True),
        ("num_parallel_workers", 64, 0, 2.0),
        ("prefetch_size", 16, 0, "2"),
        ("autotune_interval", 50, -1, True),
        ("autotune_policy", "classic", "fast", 1),
        ("autotune_cadence", "epoch", "step", None),
        ("cpu_budget", 1.5, 0, "2"),
        ("memory_budget", 1 << 30, 5, 1e9),
        ("max_row_bytes", 10, 0, None),
        ("max_bad_row_share", 0.5, 2, True),
        ("row_timeout", 3, 0, "3"),
        ("monitor_sampling_interval", 10, 0, 1.5),
        ("multiprocessing_timeout_interval", 10, 0, False),
        ("multiprocessing_start_method", "fork", "forkserver", 0),
    ],
)
def test_a_setting_is_kept_or_refused_at_once_with_its_range(name, good, out_of_range, wrong_type):
    setter = getattr(ds.config, f"set_{name}")
    setter(good)
    with pytest.raises(ValueError, match=r"from .* to |one of "):
        setter(out_of_range)
    with pytest.raises(TypeError, match="must be"):
        setter(wrong_type)
    assert getattr(ds.config, f"get_{name}")() == good


def test_autotune_is_off_until_the_call_or_the_switch(monkeypatch):
    assert (ds.config.get_enable_autotune(), ds.config.get_autotune_interval()) == (False, 100)
    monkeypatch.setenv("MDPIPE_AUTOTUNE", "1")
    assert ds.config.get_enable_autotune()
    ds.config.set_enable_autotune(False)
    assert not ds.config.get_enable_autotune()


def test_train_prints_the_guides_lines(capsys):
    result = ds.train(2, numbers(10).batch(4), lambda x: int(x.sum()))
    pattern = r"epoch: (\d) step: 3, loss is 17\nepoch time: [\d.]+ ms, per step time: [\d.]+ ms\n"
    assert re.findall(pattern, capsys.readouterr().out) == ["1", "2"]
    assert ([epoch.loss for epoch in result.epochs], result.stats.steps) == ([17, 17], 6)
