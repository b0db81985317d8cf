import gc
import os
import pickle
import signal

import pytest
import running
from support import leftovers, wait_until

import mdpipe as ds
from mdpipe._runtime import log
from mdpipe._runtime.launchers import LAUNCHERS
from mdpipe._runtime.trainer import snapshot


def pytest_configure(config):
    config.pluginmanager.register(running)
    # A shell's background job ignores Ctrl-C, and so would every trainer that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def fresh_config(monkeypatch):
    of_launchers = [name for launcher in LAUNCHERS for name in launcher[:2]]
    for name in ("MDPIPE_AUTOTUNE", "MDPIPE_LOG", "LOCAL_RANK", "LOCAL_WORLD_SIZE", *of_launchers):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(ds.config, "_settings", ds.config.Settings())
    monkeypatch.setattr(ds.config, "_autotune", None)
    monkeypatch.setattr(ds.config, "_loaded", None)
    monkeypatch.setattr(ds.config, "_warned_of_host", False)
    monkeypatch.setattr(log, "_said_once", set())


@pytest.fixture(autouse=True, scope="session")
def own_user_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user-cache")))
        yield


@pytest.fixture(autouse=True)
def nothing_left(request):
    """Every test is also a test that pipelines leave no process and no shared memory."""
    yield
    if leftovers() and not any(report.failed for report in getattr(request.node, "reports", ())):
        gc.collect()
        wait_until(lambda: not leftovers(), lambda: f"left behind: {leftovers()}", timeout_s=10)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.reports = [*getattr(item, "reports", ()), report]
    return report


@pytest.fixture(params=["inline", "local"])
def backend(request):
    """Runs a test on each back end."""
    ds.config.set_debug_mode(request.param == "inline")
    return request.param


@pytest.fixture
def snapshot_bytes():
    """Each iterator's share of a budget that depends on what other tests have imported."""
    return len(pickle.dumps(snapshot.take()))


@pytest.fixture
def real_data():
    folder = os.environ.get("MDPIPE_TEST_DATA")
    if not folder:
        pytest.skip("MDPIPE_TEST_DATA is not set")
    return folder
