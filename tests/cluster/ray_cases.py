"""Tests that need a Ray cluster. test_on_ray.py runs them, with the fixtures of ray_plugin.py."""

import asyncio
import os
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import ray
from benchmark import loopback
from fixture_files import write_cifar10
from ray.experimental import internal_kv
from support import alive, debug_mode, digest, numbers, rows_of, start_script, wait_until

import mdpipe as ds
from mdpipe import vision

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(autouse=True)
def joined(cluster):
    """The application has a Ray of its own, which must outlive every pipeline."""
    if not ray.is_initialized():
        ray.init(cluster.address)
    ds.config.set_seed(5)
    ds.config.set_num_parallel_workers(1)
    yield
    wait_until(lambda: not actors(), lambda: f"actors are left: {actors()}")
    wait_until(lambda: not stored(), lambda: f"objects are left: {stored()}")
    assert internal_kv._internal_kv_list("", namespace="mdpipe") == []
    assert ray.get(ray.put(1)) == 1


def actors():
    return [each["Pid"] for each in ray._private.state.actors().values() if each["State"] != "DEAD"]


def stored():
    """Bytes in the object stores of all nodes."""
    return ray.cluster_resources()["object_store_memory"] - ray.available_resources()["object_store_memory"]


def reference(dataset):
    with debug_mode():
        return rows_of(dataset)


def actor_pids(iterator):
    return [[pid for _, pid in op.actors] for op in iterator.stats().ops if op.remote]


def all_running(iterator):
    return all(len(op.actors) == op.num_parallel_workers for op in iterator.stats().ops if op.remote)


def test_the_bytes_are_the_local_ones_when_an_actor_and_then_a_node_are_killed(cluster, tmp_path, caplog):
    write_cifar10(tmp_path, 800)
    steps = [
        vision.RandomCrop(28),
        vision.Resize(96),
        lambda image: image + np.random.rand(),
        vision.HWC2CHW(),
    ]
    dataset = ds.Cifar10Dataset(tmp_path, "train").map(steps, "image")
    dataset = dataset.filter(lambda label: label != 3, "label").batch(8)
    expected = rows_of(dataset)
    others = ray.util.placement_group([{"CPU": 1}] * 2)  # leaves the actors only the node that will die
    assert others.wait(60)
    doomed = loopback.add_node(cluster, 1)
    with dataset.distribute().create_tuple_iterator(output_numpy=True) as iterator:
        rows = [next(iterator) for _ in range(5)]
        wait_until(lambda: all_running(iterator))
        assert [op.includes for op in iterator.stats().ops] == [("CifarOp(ID:5)", "MapOp(ID:4)"), ()]
        for pid in actor_pids(iterator)[1]:
            os.kill(pid, signal.SIGKILL)
        rows += [next(iterator) for _ in range(10)]
        wait_until(lambda: iterator.stats().ops[1].restarts and all_running(iterator))

        # With the filter's ring full, the node takes chunks with it that no task can make again.
        iterator.resize("FilterOp(ID:3)", prefetch_size=128)
        wait_until(lambda: iterator.stats().ops[0].rows > 8 * len(rows) + 80)
        ray.util.remove_placement_group(others)
        cluster.remove_node(doomed, allow_graceful=False)
        rows += iterator
        assert "was lost with a Ray node" in caplog.text
        assert digest(rows) == digest(expected)


def test_block_sources_sequential_ops_and_resume_in_both_directions(tmp_path):
    (tmp_path / "lines.txt").write_text("".join(f"line {number}\n" for number in range(300)))
    remote = ds.TextFileDataset(tmp_path / "lines.txt", shuffle=False).shuffle(20)

    def finish(dataset):
        return dataset.map(lambda text: f"{text} {np.random.randint(99)}").batch(4)

    with debug_mode(), finish(remote).create_tuple_iterator(output_numpy=True) as iterator:
        expected = [next(iterator) for _ in range(10)]
        saved = iterator.state_dict()
        expected += iterator
    with finish(remote.distribute()).create_tuple_iterator(output_numpy=True) as iterator:
        iterator.load_state_dict(saved)
        rows = [next(iterator) for _ in range(10)]
        saved = iterator.state_dict()
        assert [(op.remote, bool(op.pids)) for op in iterator.stats().ops] == [(True, False)] * 2 + [
            (False, True)
        ] * 2
        os.kill(actor_pids(iterator)[1][0], signal.SIGKILL)
        assert digest([*rows, *iterator]) == digest(expected[10:])
    with debug_mode(), finish(remote).create_tuple_iterator(output_numpy=True) as iterator:
        iterator.load_state_dict(saved)
        assert digest(iterator) == digest(expected[20:])


def test_work_in_flight_is_bounded_and_objects_are_let_go():
    dataset = numbers(300).map(lambda x: np.full(1 << 18, x)).map(lambda x: x + 1, max_workers=1)
    ds.config.set_prefetch_size(1)
    with dataset.distribute().create_tuple_iterator(output_numpy=True) as iterator:
        for number in range(60):
            assert next(iterator)[0][0] == number + 1
        assert iterator.stats().ops[0].rows < 60 + 40
        wait_until(lambda: 0 < stored() < 80 << 20, stored)


def test_rows_overlap_and_are_retried_in_an_actor(tmp_path):
    async def meets(x):
        if x == 9 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise ConnectionError
        await asyncio.sleep(0.01)
        return x * 1000 + ds.rng().integers(1000), len(asyncio.all_tasks())

    ds.config.set_seed(1)
    dataset = numbers(96).map(meets, "x", ["x", "tasks"], 1, concurrency=12, retries=1).batch(8)
    with dataset.distribute().create_tuple_iterator(num_epochs=1, output_numpy=True) as iterator:
        values, tasks = np.concatenate(list(iterator), axis=1)
    assert [(op.concurrency, op.retries) for op in iterator.stats().ops if "Map" in op.name] == [(12, 1)]
    assert tasks.max() == 12 + 1  # with the task that watches them
    with debug_mode():
        assert values.tolist() == [x for batch, _ in dataset for x in batch.tolist()]


def test_the_tuner_grows_the_remote_side_and_lets_it_go():
    ds.config.set_enable_autotune(True)
    ds.config.set_cpu_budget(1)
    dataset = numbers(100).repeat().map(lambda x: time.sleep(0.01) or x).batch(8).distribute()
    with dataset.create_tuple_iterator() as iterator:

        def after_a_step(step_s):
            next(iterator)
            time.sleep(step_s)
            return iterator.stats()

        wait_until(lambda: len(after_a_step(0.03).ops[0].actors) >= 3, iterator.explain, 100)
        wait_until(lambda: after_a_step(0.03).bottleneck == "network", iterator.explain, 100)
        assert "BatchOp(ID:2) runs on Ray, and includes GeneratorOp(ID:4), MapOp(ID:3)" in iterator.explain()
        wait_until(lambda: after_a_step(0.2) and len(actors()) == 1, iterator.explain, 100)
        with pytest.raises(ValueError, match=r"inside the Ray actors of BatchOp\(ID:2\)"):
            iterator.resize("MapOp(ID:3)", 2)


@pytest.mark.parametrize("fault", ["exit", "hang"])
def test_a_row_that_kills_or_stalls_its_actor_is_named(fault):
    def touchy(x):
        if x == 5:
            os._exit(1) if fault == "exit" else threading.Event().wait()
        return x

    if fault == "hang":
        ds.config.set_row_timeout(1)
    with pytest.raises(
        ds.PipelineError, match="kills every worker" if fault == "exit" else "Timeout"
    ) as raised:
        rows_of(numbers(8).map(touchy).batch(2).distribute())
    assert (raised.value.op, raised.value.row) == ("MapOp(ID:3)", 5)


def test_an_unreachable_cluster_is_named():
    with pytest.raises(ds.PipelineError, match=r"cluster at 127\.0\.0\.1:1 cannot be reached"):
        rows_of(numbers(4).distribute("127.0.0.1:1"))


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    with pytest.raises(ds.PipelineError, match=r"cannot be pickled to go to the Ray cluster \(lock"):
        rows_of(numbers(4).map(lambda x: lock and x).distribute("127.0.0.1:1"))


@pytest.fixture
def ours_alone(tmp_path, monkeypatch):
    """A path that means this folder to the trainer and its children, and another to the nodes."""
    monkeypatch.chdir(tmp_path)
    return "/proc/self/cwd"


def test_a_path_that_a_node_cannot_see_is_named_even_where_bad_rows_are_skipped(tmp_path, ours_alone):
    write_cifar10(tmp_path, 10)
    ds.config.set_error_samples_mode(ds.config.ErrorSamplesMode.SKIP)
    with pytest.raises(ds.PipelineError, match=r"Ray node .* cannot see /proc/self/cwd/data_batch"):
        rows_of(ds.Cifar10Dataset(ours_alone, "train").distribute())


def test_a_package_that_a_node_lacks_is_named(tmp_path, ours_alone, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "only_here.py").write_text("def same(x):\n    return x\n")
    monkeypatch.syspath_prepend(f"{ours_alone}/lib")
    monkeypatch.setitem(sys.modules, "only_here", __import__("only_here"))
    with pytest.raises(ds.PipelineError, match=r"No module named 'only_here', on the Ray node .* install it"):
        rows_of(numbers(4).map(sys.modules["only_here"].same).distribute())


def test_a_killed_trainer_leaves_nothing_and_never_imported_ray(tmp_path):
    source = """
        import sys, time, numpy as np, mdpipe as ds
        dataset = ds.NumpySlicesDataset(np.ones((64, 1 << 15)), "x", num_parallel_workers=1).distribute()
        iterator = dataset.create_tuple_iterator()
        next(iterator)
        print("ray" in sys.modules)
        time.sleep(300)
    """
    with start_script(tmp_path, source) as trainer:
        try:
            assert trainer.stdout.readline() == "False\n"
            family = [each.pid for each in psutil.Process(trainer.pid).children(recursive=True)] + actors()
            assert actors()
            wait_until(stored)
        finally:
            trainer.kill()
    wait_until(lambda: not any(map(alive, family)))
