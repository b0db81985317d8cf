"""A worker sees the trainer's settings, code, folder, mapped files and logging. Real processes throughout."""

import functools
import importlib
import json
import logging
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
from fault_support import full_crew, kill, reported, take, template_of, trainer, values, warnings
from support import first_column, numbers, rows_of, run_script, start_script

import mdpipe as ds

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module into a folder named as pip would name it, and imports it."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)

    def make(name, source):
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield make
    for name, each in list(sys.modules.items()):
        if str(vars(each).get("__file__")).startswith(str(folder)):
            del sys.modules[name]


def seen_by(function):
    """What a function of no arguments returns in a worker, as text."""
    return str(rows_of(numbers(1).map(lambda x: repr(function())))[0][0])


AUG = """
    import dataclasses, functools, json, os, threading
    from random import choice
    import random
    import base_settings
    from base_settings import SHARED

    SCALE, NAMES, TABLE, _level, PID = 1, ["a"], {"k": 1, "gone": 2}, 0, os.getpid()
    SLOW, FAST = {"speed": 1}, {"speed": 2}
    MODE, OFF, ON = SLOW, object(), object()
    SWITCH = OFF
    LOCK = threading.Lock()
    GUARDED = {"lock": LOCK, "size": 1}
    RNG = random.Random()
    draw = RNG.random
    Made = type("Unnamed", (), {})
    made = Made()

    @dataclasses.dataclass
    class Config:
        size: int = 1

    CONFIG = Config()

    class Crop:
        size = 1
        class Inner:
            size = 1
        def method(self):
            return 1

    def set_level(level):
        global _level
        _level = level

    def patched():
        return SCALE

    def wrapped():
        return LOCK and SCALE

    def counted(table=TABLE, early=base_settings.EARLY):
        return dict(table), early

    def look():
        import lazy_settings
        return (
            SCALE, NAMES, TABLE, _level, CONFIG, Crop.size, Crop.Inner.size, Crop().method(), patched(),
            wrapped(), counted(), counted.calls, lazy_settings.VALUE, MODE is FAST, SLOW, SWITCH is ON,
            GUARDED["size"], SHARED is base_settings.SHARED, SHARED, ADDED,
            draw.__self__ is RNG, PID == os.getpid(),
            choice.__self__ is random._inst, isinstance(made, Made), json.dumps(0),
        )
"""


def test_settings_made_at_run_time_reach_workers_and_their_replacements(module, monkeypatch, caplog):
    """pytorch#48957"""
    base = module("base_settings", "EARLY, SHARED = 1, [1]")
    base.EARLY = 2
    lazy, aug = module("lazy_settings", "VALUE = 1"), module("aug", AUG)
    aug.SCALE, aug.TABLE["k"], aug.CONFIG.size, aug.Crop.size, aug.Crop.Inner.size = 5, 6, 7, 8, 9
    aug.MODE, aug.SWITCH, aug.GUARDED["size"], aug.ADDED, lazy.VALUE = aug.FAST, aug.ON, 10, 11, 12
    del aug.TABLE["gone"]
    aug.NAMES.append("b")
    base.SHARED.append(2)
    aug.set_level(3)
    original = aug.wrapped
    aug.patched, aug.Crop.method, aug.counted.calls = lambda: 13, lambda self: [14][:1], 15
    aug.wrapped = functools.wraps(original)(lambda: original() + 100)
    monkeypatch.setattr(json, "dumps", lambda value, **_: "patched")
    expected = repr((*aug.look()[:-4], False, True, True, "patched"))  # PID is the template's
    dataset = numbers(2).repeat().map(lambda x: repr(aug.look()), num_parallel_workers=1)
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        aug.SCALE, lazy.VALUE = -1, -1
        aug.NAMES.clear()
        assert take(iterator, 1) == [expected]
        kill(full_crew(iterator)[1].pids[0])
        iterator.set_epoch(1)
        assert take(iterator, 1) == [expected]
        kill(template_of(iterator))
        iterator.set_epoch(2)
        assert take(iterator, 1) == [expected]
    assert [each for each in warnings(caplog) if "is replaced" not in each] == []


def test_a_setting_that_cannot_be_copied_is_named_once(module, caplog):
    source = """
        import threading
        HANDLE, SIZE, _client, _ready, _thread, LOCK = None, 1, None, False, None, threading.Lock()
        OPTIONS = {"size": 1}
        def look(x):
            return repr((HANDLE, SIZE, _client, _ready))
    """
    aug = module("aug", source)
    module("unused", "HANDLE = None").HANDLE = threading.Lock()
    aug.HANDLE = aug._client = aug.OPTIONS["lock"] = threading.Lock()
    aug.SIZE, aug._ready, aug._thread = 2, True, threading.Thread()
    assert first_column(numbers(4).map(aug.look, num_parallel_workers=2)) == ["(None, 2, None, False)"] * 4
    (warning,) = warnings(caplog)
    assert all(f"aug.{name} (" in warning for name in ("HANDLE", "_client", "_ready", "OPTIONS"))
    assert "LOCK" not in warning
    assert "_thread (" not in warning


def test_a_descriptor_that_an_import_opens_is_the_workers_own(module, tmp_path):
    (tmp_path / "data").write_text("right")
    aug = module("aug", f"import os\nFD = os.open({str(tmp_path / 'data')!r}, os.O_RDONLY)")
    try:
        assert seen_by(lambda: os.pread(aug.FD, 5, 0)) == "b'right'"
    finally:
        os.close(aug.FD)


SWITCHES = """
    import csv, decimal, socket, warnings
    import functools, string
    from PIL import Image, ImageFile

    class Mine(UserWarning):
        pass

    def raises(call):
        try:
            call()
        except (Warning, FloatingPointError):
            return True
        return False

    def look(x):
        import late
        return json.dumps([
            ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS, csv.field_size_limit(),
            str(decimal.Decimal(1) / 3), raises(lambda: np.float64(1) / 0), os.environ.get("SETTING"),
            raises(lambda: warnings.warn("", Mine)), raises(lambda: warnings.warn("ignored")),
            os.getcwd(), late.VALUE, socket.getdefaulttimeout(), string.capwords("a-b"), string.digits,
        ])

    os.makedirs("first/modules")
    open("first/modules/late.py", "w").write("VALUE = 7")
    os.chdir("first")
    sys.path.append("modules")
    ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS, os.environ["SETTING"] = True, None, "on"
    csv.field_size_limit(99), np.seterr(divide="raise"), socket.setdefaulttimeout(0.01)
    decimal.getcontext().prec = 3
    string.capwords, string.digits = functools.partial(string.capwords, sep="-"), "01"
    warnings.simplefilter("ignore"), warnings.simplefilter("error", Mine)
    with start(numbers(1).repeat().map(look)) as iterator:
        expected = look(0)
        os.chdir(".."), sys.path.pop(), os.environ.pop("SETTING"), csv.field_size_limit(5)
        before = values([next(iterator)])
        import psutil
        psutil.Process(iterator.stats().ops[0].pids[0]).parent().kill()
        iterator.set_epoch(1)
        report(expected, *before, *values([next(iterator)]))
"""


def test_library_switches_and_the_process_settings_are_those_of_when_the_iterator_was_made(tmp_path):
    expected, before, after, _ = reported(tmp_path, SWITCHES)
    assert expected.startswith('[true, null, 99, "0.333", true, "on", true, false,')
    assert before == after == expected


EDITS = {
    "edited": lambda path: path.write_text("def scale(x):\n    return x * 100\n"),
    "appended": lambda path: path.write_text(path.read_text() + "def scale(x):\n    return 0\n"),
    "broken": lambda path: path.write_text("def scale(:"),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize(
    "edit", ["edited", *(pytest.param(each, marks=slow) for each in ("appended", "broken", "deleted"))]
)
def test_a_file_edited_after_its_import_does_not_run(module, tmp_path, caplog, edit):
    aug = module("aug", "def scale(x):\n    return x * 2\n")
    EDITS[edit](tmp_path / "site-packages" / "aug.py")
    assert first_column(numbers(3).map(aug.scale)) == [0, 2, 4]
    assert len(warnings(caplog, aug.__file__)) == 1


@slow
@pytest.mark.parametrize("setting_changes", [False, True])
def test_recovery_after_an_edit_gives_the_same_rows_or_names_the_file(module, tmp_path, setting_changes):
    aug = module("aug", "K = 2\ndef scale(x):\n    return x * K\n")
    with numbers(3).map(aug.scale).create_tuple_iterator(output_numpy=True) as iterator:
        assert values(iterator) == [0, 2, 4]
        EDITS["edited"](tmp_path / "site-packages" / "aug.py")
        aug.K += setting_changes
        kill(template_of(iterator))
        iterator.set_epoch(5)
        if setting_changes:
            with pytest.raises(ds.PipelineError, match=r"aug\.py was changed"):
                values(iterator)
        else:
            assert values(iterator) == [0, 2, 4]


def test_an_edited_file_that_a_function_imports_is_an_error_in_any_mode(module, tmp_path):
    module("aug", "def scale(x):\n    return x * 2\n")
    EDITS["edited"](tmp_path / "site-packages" / "aug.py")
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
    with pytest.raises(ds.PipelineError, match=r"aug\.py was changed"):
        rows_of(numbers(3).map(lambda x: __import__("aug").scale(x)))


class Staged:
    def __init__(self, held):
        self.stage, self.held = 0, held

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.stage, os.getpid()


@pytest.mark.parametrize("held", [None, threading.Lock()], ids=["pickled", "forked"])
def test_each_loop_sees_the_objects_as_they_are_and_keeps_workers_if_those_are_unchanged(held):
    """pytorch#97326"""
    rows = Staged(held)
    dataset = ds.GeneratorDataset(rows, ["stage", "pid"], num_parallel_workers=1)
    seen = []
    for rows.stage in (0, 1, 1, 2):
        (pair,) = {(int(stage), int(pid)) for stage, pid in dataset}
        seen.append(pair)
    assert [stage for stage, _ in seen] == [0, 1, 1, 2]
    assert seen[1] == seen[2]


def test_each_loop_sees_a_modules_variables_and_its_reloaded_code(module, tmp_path, backend):
    aug = module("aug", "K = 1\ndef scale(x):\n    return x * K + globals().get('EXTRA', 0)\n")
    dataset = numbers(2).map(lambda x: aug.scale(x))
    assert values(dataset) == [0, 1]
    aug.K, aug.EXTRA = 2, 10
    assert values(dataset) == [10, 12]
    del aug.EXTRA
    assert values(dataset) == [0, 2]
    EDITS["edited"](tmp_path / "site-packages" / "aug.py")
    importlib.reload(aug)
    assert values(dataset) == [0, 100]


def test_string_hashes_have_one_seed_unless_the_user_sets_one(monkeypatch):
    for seed in (None, "7"):
        monkeypatch.setenv("PYTHONHASHSEED", seed or "0")
        expected = subprocess.check_output([sys.executable, "-c", "print(hash('a'))"], text=True).strip()
        if seed is None:
            monkeypatch.delenv("PYTHONHASHSEED")
        assert seen_by(lambda: hash("a")) == expected


def mapping_of(array):
    """The file that holds the array's first byte."""
    address = array.__array_interface__["data"][0]
    with open("/proc/self/maps") as lines:
        for span, *_, path in map(str.split, lines):
            low, high = (int(each, 16) for each in span.split("-"))
            if low <= address < high:
                return os.path.basename(path)
    return None


def test_a_memmap_and_its_views_travel_as_the_path_unless_the_file_no_longer_holds_them(tmp_path):
    """lhotse#292"""
    arrays = {}
    for name in ("r", "r+", "c", "w+", "written", "deleted", "replaced"):
        np.arange(4000).tofile(tmp_path / name)
        mode = {"written": "c", "deleted": "r", "replaced": "r"}.get(name, name)
        arrays[name] = np.memmap(tmp_path / name, np.int64, mode, offset=8 * 600, shape=(100, 30))
    arrays["w+"][:] = arrays["written"][:] = 5
    (tmp_path / "deleted").unlink()
    np.zeros(4000).tofile(tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "replaced")
    arrays["view"], arrays["plain"] = arrays["r"][90:10:-3, 1::2].T, np.asarray(arrays["r+"])[7]

    def contents():
        return [(type(each), each.shape, int(each.sum()), each.flat[3]) for each in arrays.values()]

    files = ["r", "r+", "c", "w+", None, None, None, "r", "r+"]
    names = set(arrays)
    seen = seen_by(
        lambda: (contents(), [f if (f := mapping_of(a)) in names else None for a in arrays.values()])
    )
    assert seen == repr((contents(), files))


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_every_record_goes_through_the_trainers_handlers_once(module, tmp_path, start_method):
    """ray#52706"""
    source = f"""
        import logging, threading
        logger = logging.getLogger("aug")
        logger.addHandler(logging.FileHandler({str(tmp_path / "log")!r}))
        def work(x):
            line = "%s" + " " * 9000
            threads = [threading.Thread(target=logger.info, args=[line, 10 * x + n]) for n in range(3)]
            [thread.start() for thread in threads]
            logger.debug("hidden")
            [thread.join() for thread in threads]
            if x == 199:
                try:
                    1 / 0
                except ZeroDivisionError:
                    logger.exception("last", extra={{"lock": threading.Lock()}})
                    raise
            return x
    """
    aug = module("aug", source)
    aug.logger.setLevel(logging.INFO)
    ds.config.set_multiprocessing_start_method(start_method)
    try:
        with pytest.raises(ds.PipelineError, match="ZeroDivisionError"):
            rows_of(numbers(200).map(aug.work, num_parallel_workers=2))
    finally:
        aug.logger.handlers.pop().close()
    lines, _, trace = (tmp_path / "log").read_text().partition("last\n")
    found = [int(line) for line in (lines + trace).splitlines() if line.strip().isdigit()]
    assert sorted(found) == [10 * x + n for x in range(200) for n in range(3)]
    assert "1 / 0" in trace
    assert "hidden" not in lines


def test_a_handler_that_worker_init_adds_writes_too(tmp_path, caplog):
    def add(worker):
        logging.getLogger("own").addHandler(logging.FileHandler(tmp_path / "log"))

    rows_of(numbers(1).map(lambda x: logging.getLogger("own").error("line") or x, worker_init=add))
    assert ((tmp_path / "log").read_text(), caplog.messages) == ("line\n", ["line"])


def test_a_traceback_shows_the_scripts_file_and_line(tmp_path):
    source = """
        def work(x):
            return {}["missing"]
        try:
            values(start(numbers(1).map(work)))
        except ds.PipelineError as error:
            report(error.traceback)
    """
    trace, _ = reported(tmp_path, source)
    line = trainer(source).splitlines().index('    return {}["missing"]') + 1
    assert f'File "{tmp_path / "script.py"}", line {line}, in work\n    return {{}}["missing"]' in trace


def test_a_broken_stderr_and_a_deleted_folder_stop_nothing(tmp_path):
    source = """
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone"), sys.path.insert(0, "")
        sys.stderr.reconfigure(write_through=False)
        ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
        report(values(start(numbers(4).map(lambda x: 6 // int(x)), num_epochs=1)))
    """
    reader, writer = os.pipe()
    os.close(reader)
    with start_script(tmp_path, trainer(source), stderr=writer) as process:
        os.close(writer)
        assert (process.communicate(timeout=100)[0], process.returncode) == ("[[6, 3, 2]]\n", 0)


def test_list_says_why_it_runs_a_filtered_pipeline_twice(caplog):
    ds.config.set_debug_mode(True)
    calls = []
    dataset = numbers(4).filter(lambda x: calls.append(x) or x > 1)
    assert (len(list(iter(dataset))), len(calls), len(list(numbers(3))), warnings(caplog)) == (2, 4, 3, [])
    assert len(list(dataset)) == len(dataset) == 2
    assert len(warnings(caplog, "list(iter(dataset))")) == 1


LOADER = """
    import threadpoolctl, torch
    from mdpipe.torch import DataLoader

    class Rows:
        def __init__(self):
            self.epoch = torch.zeros(3, dtype=torch.int64).share_memory_()[1:]
        def __len__(self):
            return 4
        def __getitem__(self, index):
            print("row", index)
            threads = max(each["num_threads"] for each in threadpoolctl.threadpool_info())
            return int(self.epoch[0]), threads, torch.ones(1).element_size()

    torch.set_default_dtype(torch.float64)
    threadpoolctl.threadpool_limits(2)
    rows, found = Rows(), []
    loader = DataLoader(rows, 4, num_workers=1, persistent_workers=True, multiprocessing_context=sys.argv[1])
    for rows.epoch[0] in range(2):
        found += [[int(column[0]) for column in batch] for batch in loader]
    report(found)
"""


@slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_loaders_workers_print_share_tensors_and_use_one_thread(tmp_path, context):
    """pytorch#110156"""
    pytest.importorskip("torch")
    (tmp_path / "script.py").write_text(trainer(LOADER))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with open(tmp_path / "out", "w") as out:
        command = [sys.executable, "script.py", context]
        done = subprocess.run(
            command, cwd=tmp_path, env=variables, stdout=out, stderr=subprocess.PIPE, check=True
        )
    lines = (tmp_path / "out").read_text().splitlines()
    assert lines == [f"row {index}" for index in range(4)] * 2 + ["[[[0, 1, 8], [1, 1, 8]]]"]
    assert done.stderr == b""


@slow
def test_torchs_own_state_stays_behind_and_cuda_started_by_an_import_is_reported(tmp_path):
    """No GPU is needed: the flag that torch sets when it starts CUDA is set by hand."""
    pytest.importorskip("torch")
    (tmp_path / "starts.py").write_text("import torch\ntorch.cuda._initialized = True\nsame = lambda x: x")
    source = """
        import torch
        torch.cuda._initialized = True
        look = lambda x: (torch.cuda.is_initialized(), os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1")
        found = values(start(numbers(1).map(lambda x: np.array(look(x))), num_epochs=1))
        print("second", file=sys.stderr)
        import starts
        report(found, values(start(numbers(1).map(lambda x: starts.same(x)), num_epochs=1)))
    """
    found, rows, err = reported(tmp_path, source)
    assert (found, rows) == ([[False, True]], [0])
    assert err.startswith("second\n[WARNING] mdpipe: Workers cannot use CUDA")


@slow
def test_a_template_imports_no_framework_that_only_the_trainer_uses(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "aug.py").write_text(
        "from __future__ import annotations\nimport sys, typing\nfrom os import environ\n"
        "EMPTY, Size = frozenset(), typing.Optional[int]\nlook = lambda x: 'torch' in sys.modules\n"
    )
    source = "import aug\nreport(values(start(numbers(1).map(lambda x: aug.look(x)), num_epochs=1)))"
    assert run_script(tmp_path, "import torch\n" + trainer(source)) == (0, "[[false]]\n", "")
