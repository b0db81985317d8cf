"""However a job ends, no process and no shared memory is left."""

import contextlib
import json
import os
import signal

import psutil
import pytest
from fault_support import assert_gone, descendants, open_files, trainer
from support import start_script, wait_until

slow = pytest.mark.slow


@contextlib.contextmanager
def running(folder, source, *arguments, **environment):
    """A trainer that leads its own process group, as a shell would start it."""
    options = {"start_new_session": True, "stdin": -1, "env": os.environ | environment}
    with start_script(folder, trainer(source), *arguments, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def heard(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return json.loads(line)


ENDING = """
import ctypes, subprocess
ending = sys.argv[1]

def work(x):
    if x == 1:
        work.child = subprocess.Popen(["sleep", "1000"])
    if x == 40:
        open("reached", "w").close()
    if x == 40 and ending == "error":
        raise ValueError("no good")
    if x == 40 and ending != "completion":
        ctypes.PyDLL(None).sleep(1000)  # native, and with the GIL held
    return np.full(1 << 14 if x == 0 else 1, x)

iterator = start(numbers(41).map(work), num_epochs=1)
held = next(iterator)
while not os.path.exists("reached"):
    iterator.resize("MapOp(ID:2)", prefetch_size=128)
    time.sleep(0.01)
report(iterator.stats().supervisor_pid)
sys.stdin.readline()
if ending == "os._exit":
    os._exit(0)
if ending == "dropped":
    del iterator
    report()
    sys.stdin.readline()
elif ending != "open at exit":
    list(iterator)
"""


@pytest.mark.parametrize(
    "ending",
    [
        *("completion", "error", "open at exit", "SIGKILL", "SIGINT"),
        *(pytest.param(each, marks=slow) for each in ("dropped", "os._exit", "SIGTERM", "all SIGKILL")),
    ],
)
def test_nothing_is_left(tmp_path, ending):
    """grain#398 and pytorch#5736. Unnamed memory ends with its last process, and none may have a name."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    portable = str(int(ending in ("error", "SIGTERM")))
    with running(tmp_path, ENDING, ending, TMPDIR=str(scratch), MDPIPE_PORTABLE=portable) as process:
        (supervisor,) = heard(process)
        pids = descendants(process.pid)
        assert len(pids) >= 5  # the supervisor, the template, workers, and a worker's own child
        assert {status.st_nlink for status in open_files(supervisor).values()} == {0}
        assert not os.listdir(scratch)
        if ending == "all SIGKILL":
            os.kill(supervisor, signal.SIGKILL)
        if "SIG" in ending:
            os.killpg(process.pid, signal.Signals[ending.split()[-1]])
        else:
            print(file=process.stdin, flush=True)
        if ending == "dropped":
            heard(process)
            assert_gone(pids)
        _, err = process.communicate(timeout=60)  # every process holds these pipes
    assert_gone(pids)
    if ending == "error":
        assert err.count("PipelineError: MapOp(ID:2) failed on row 40") == 1
    elif ending == "SIGINT":
        assert err.count("Traceback") == 1 and err.endswith("KeyboardInterrupt\n")
    else:
        assert err == ""


INTERRUPTED = """
moment = sys.argv[1]

class Slow:
    def __init__(self):
        self.moment = moment

    def __setstate__(self, state):
        vars(self).update(state)
        self.wait("start-up")

    def __call__(self, x):
        self.wait("steady state" if x == 30 else "")
        return x

    def init(self, worker):
        self.wait("resize" if worker == 3 else "")

    def wait(self, now):
        if now == self.moment and not os.path.exists("waiting"):
            open("waiting", "w").close()
            time.sleep(1000)

slow = Slow()
ds.config._set(chunk_units=1)
dataset = numbers(60).map(slow, worker_init=slow.init)
got = []
try:
    iterator = start(dataset)
    while True:
        # No row may be on its way from `next` to `append` when the Ctrl-C comes.
        if len(got) == {"start-up": 0, "resize": 10, "steady state": 30}[moment]:
            os.mkdir("started")
            while moment == "resize":
                iterator.resize("MapOp(ID:2)", 4)
        got.append(int(next(iterator)[0]))
except KeyboardInterrupt:
    report(got + values(iterator), values(start(dataset, num_epochs=1)))
"""


@pytest.mark.parametrize("moment", ["start-up", "steady state", "resize"])
def test_ctrl_c_gives_one_keyboard_interrupt_and_the_dataset_iterates_again(tmp_path, moment):
    """pytorch#22924. The interrupted iterator goes on from its place, too."""
    with running(tmp_path, INTERRUPTED, moment) as process:
        wait_until(lambda: (tmp_path / "waiting").exists() and (tmp_path / "started").exists())
        wait_until(
            lambda: moment == "resize" or psutil.Process(process.pid).status() == "sleeping"
        )  # in next
        pids = descendants(process.pid)
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (0, "")
    went_on, again = json.loads(out)
    assert went_on == again == list(range(60))
    assert_gone(pids)


# Python runs a signal's handler as a function begins and after a C call: a profile hook sees both.
ANY_MOMENT = """
import gc, psutil, random
gc.disable()  # nothing may wait for a collection
dataset = numbers(300).map(lambda x: np.full(1 << 14, x)).repeat()
tried = set()

def interrupted(call, share=1):
    chance = random.Random(len(tried))

    def hook(frame, event, _):
        ours = frame
        while ours and not ours.f_globals.get("__name__", "").startswith("mdpipe"):
            ours = ours.f_back
        if not ours or event not in ("call", "c_return") or frame.f_globals.get("__name__") == "weakref":
            return  # Python itself drops what the callback of a weak reference raises
        moment = ours.f_code, ours.f_lineno, frame.f_code, frame.f_lasti, event
        if moment not in tried and ours.f_globals["__name__"].split(".")[1] in sys.argv[2:]:
            tried.add(moment)
            if chance.random() < share:
                hook.raised = True
                raise KeyboardInterrupt

    sys.setprofile(hook)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert not hasattr(hook, "raised"), "an interrupt was swallowed"
    return False

def running():
    try:
        return any(child.status() != "zombie" for child in psutil.Process().children(recursive=True))
    except psutil.NoSuchProcess:
        return True

start(dataset).close()
count, kept = 0, []
if sys.argv[1] == "starting":
    while interrupted(lambda: kept.append(start(dataset))):
        count, deadline = count + 1, time.monotonic() + 30
        while running():
            assert time.monotonic() < deadline, f"interrupt {count} left a process"
            time.sleep(0.002)
else:
    kept.append(start(dataset))
    next(kept[0])
    while interrupted(lambda: [next(kept[0]) for _ in range(200)], share=0.1):
        count += 1
        first, second = (int(next(kept[0])[0][-1]) for _ in range(2))
        assert second == (first + 1) % 300
kept.clear()
report(count)
sys.stdin.readline()
"""


@slow
@pytest.mark.timeout(600)  # it starts a pipeline for each of hundreds of moments
@pytest.mark.parametrize("phase, least", [("starting", 100), ("reading", 3)])
def test_ctrl_c_at_any_moment_leaves_nothing(tmp_path, phase, least):
    with running(tmp_path, ANY_MOMENT, phase, "_runtime", "_shm", "dataset") as process:
        assert heard(process)[0] >= least
        assert_gone(descendants(process.pid))
        assert process.communicate(timeout=60)[1] == ""
