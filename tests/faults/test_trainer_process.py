"""Trainers with threads, forks, pools, notebooks and no main guard. None of them is disturbed."""

import importlib.util
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from fault_support import PRELUDE, assert_gone, descendants, reported, take, values
from support import first_column, numbers, run_script, wait_until

slow = pytest.mark.slow


def test_import_and_use_leave_the_process_alone(tmp_path):
    source = """
import copyreg, faulthandler, gc, logging, multiprocessing, os, pickle, random, resource, signal, sys
import threading, warnings
import numpy as np

def snapshot():
    logger = logging.getLogger("mdpipe")
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "native signals": [line for line in open("/proc/self/status") if line[:4] in "SigB SigI SigC"],
        "wakeup": signal.set_wakeup_fd(-1),
        "threads": threading.enumerate(),
        "logging": [(each.level, each.handlers[:], each.propagate) for each in (logging.root, logger)],
        "environment": dict(os.environ),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "pickle": dict(pickle._Pickler.dispatch),
        "generators": (random.getstate(), np.random.get_state()[1].tolist()),
        "limits": resource.getrlimit(resource.RLIMIT_NOFILE),
        "place": (os.getcwd(), os.getpgid(0), os.sched_getaffinity(0), os.nice(0), sys.path[:], sys.argv[:]),
        "hooks": (sys.excepthook, sys.getswitchinterval(), gc.get_freeze_count(), faulthandler.is_enabled()),
        "warnings": warnings.filters[:],
        "modules": [name for name in ("cv2", "dill", "multiprocess", "torch") if name in sys.modules],
    }

before = snapshot()
import mdpipe as ds
ds.config.set_enable_autotune(True)
ds.config.set_seed(1)
dataset = ds.NumpySlicesDataset(np.zeros((40, 8, 8, 3), np.uint8), "image")
dataset = dataset.map([ds.vision.Resize((9, 9)), lambda image: image + random.randrange(9)]).batch(4)
with dataset.create_tuple_iterator(output_numpy=True) as iterator:
    assert len(list(iterator)) == 10
    during = snapshot()
print([name for name, value in before.items() if not value == during[name] == snapshot()[name]])
"""
    status, out, err = run_script(tmp_path, source)
    assert (status, out) == (0, "[]\n"), err


def test_the_body_of_a_script_or_of_a_module_being_imported_runs_once(tmp_path):
    """datasets#7756"""
    body = """
print(__name__, file=sys.stderr)
class Shift:
    def __call__(self, x):
        return double(x) + 1
def double(x):
    return 2 * x
rows = values(start(numbers(4).map(Shift()), num_epochs=1))
"""
    (tmp_path / "loader.py").write_text(PRELUDE + body)
    found = reported(tmp_path, body + "import loader\nreport(rows, loader.rows)")
    assert found == ([1, 3, 5, 7], [1, 3, 5, 7], "__main__\nloader\n")


WARM = """
import cv2
if sys.argv[2] == "torch":
    import torch
    torch.set_num_threads(2)
    compute = lambda x: float((torch.ones(200, 200) @ torch.ones(200, 200)).exp().isinf().sum() * 0 + x)
else:
    compute = lambda x: float((np.ones((200, 200)) @ np.ones((200, 200)))[0, 0] * 0 + x)
cv2.setNumThreads(2)
blur = lambda: cv2.GaussianBlur(cv2.resize(np.ones((300, 300), np.uint8), (600, 600)), (9, 9), 0)
blur(), compute(0)

sys.path.insert(0, os.getcwd())
import guarded
lock = guarded.lock if sys.argv[1] == "forked" else None
taken = threading.Event()
threading.Thread(target=lambda: (guarded.lock.acquire(), taken.set(), time.sleep(1000)), daemon=True).start()
taken.wait()

def work(x):
    with lock or guarded.lock:
        blur()
        return compute(int(x))

with start(numbers(40).map(work, num_parallel_workers=1)) as iterator:
    got = values(next(iterator) for _ in range(5))
    iterator.resize("MapOp(ID:2)", 3)
    while len(iterator.stats().ops[1].pids) < 3:
        time.sleep(0.01)
    report(got + values(iterator))
"""


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=slow)])
@pytest.mark.parametrize("workers", ["fresh", "forked"])
def test_warm_thread_pools_and_a_held_lock_do_not_hang_a_growing_pool(tmp_path, workers, library):
    """pytorch#45198"""
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    (tmp_path / "guarded.py").write_text("import threading\nlock = threading.Lock()\n")
    got, err = reported(tmp_path, WARM, workers, library)
    assert got == list(range(40))
    assert ("forked from the training process" in err) == (workers == "forked")


def test_threads_may_make_share_and_outlive_iterators():
    with ThreadPoolExecutor(1) as maker:  # a parent-death signal would fire when this thread ends
        shared = maker.submit(numbers(3000).create_tuple_iterator, output_numpy=True).result()
    with shared, ThreadPoolExecutor(5) as threads:
        own = [threads.submit(first_column, numbers(count)) for count in (50, 60)]
        parts = [threads.submit(take, shared, 1000) for _ in range(3)]
        assert sorted(x for part in parts for x in part.result()) == list(range(3000))
        assert [each.result() for each in own] == [list(range(50)), list(range(60))]
        assert values(shared) == []


def test_a_trainer_may_fork_and_be_a_pools_worker(tmp_path):
    source = """
        import multiprocessing
        iterator = start(numbers(500))
        got = values([next(iterator)])

        def own(how):
            held = threading.Lock() if how == "forked" else None
            return values(start(numbers(3).map(lambda x: held and x or x), num_epochs=1))

        def inherited(_):
            try:
                list(iterator)
            except RuntimeError as error:
                return str(error)

        if not os.fork():
            sys.exit()  # runs the finalizers of all that it inherited
        os.wait()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            found = pool.map(own, ["fresh", "forked"]), pool.apply(inherited, [0])
            got += values(iterator)
            iterator.close()
        report(got, *found)
    """
    got, own, refusal, _ = reported(tmp_path, source)
    assert (got, own) == (list(range(500)), [[0, 1, 2]] * 2)
    assert "belongs to the parent process" in refusal


def test_a_notebook_maps_with_an_import_a_helper_and_a_class_from_earlier_cells(tmp_path):
    """multiprocess#58, in a real kernel; and then its interrupt button."""
    pytest.importorskip("ipykernel")
    specs = tmp_path / "kernels" / "test"
    specs.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (specs / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "", "language": "python"}))
    manager = pytest.importorskip("jupyter_client").KernelManager(
        kernel_name="test", transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "k.json")
    )
    manager.kernel_spec_manager.kernel_dirs = [str(specs.parent)]
    manager.start_kernel(cwd=str(tmp_path), env=os.environ | {"IPYTHONDIR": str(tmp_path)})
    client = manager.client()

    def run(cell):
        shown = []
        reply = client.execute_interactive(cell, timeout=60, output_hook=lambda m: shown.append(m["content"]))
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(each.get("text", "") for each in shown)

    try:
        client.start_channels()
        client.wait_for_ready(timeout=60)
        run(PRELUDE + "import math")
        run("def helper(x):\n    return math.factorial(int(x))")
        run("class Box:\n    def __init__(self, value):\n        self.value = value")
        run("dataset = numbers(5).map(lambda x: Box(helper(x)))")
        show = "print([box.value for (box,) in start(dataset, num_epochs=1) if type(box) is Box])"
        assert run(show) == "[1, 1, 2, 6, 24]\n"
        stuck = "list(start(numbers(1).map(lambda x: (open('stuck', 'w'), time.sleep(1000))[1])))"
        request = client.execute(stuck, stop_on_error=False)
        wait_until((tmp_path / "stuck").exists)
        pids = descendants(manager.provisioner.pid)
        manager.interrupt_kernel()
        while (reply := client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != request:
            pass
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        assert_gone(pids)
        run("def helper(x):\n    return int(x)")
        assert run(show) == "[0, 1, 2, 3, 4]\n"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
