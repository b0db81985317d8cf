"""pytest hooks: the order of the files, those that need the machine alone, and skips that count as failures.

MDPIPE_TEST_NO_SKIP is a regular expression. A skip fails if it matches the test's id or the reason.
"""

import fcntl
import os
import re
from pathlib import Path

import pytest

# The tuner decides by the cores that are free, and Ray's nodes time out on a busy machine.
ALONE = ("test_autotune_live.py", "test_overlap_live.py", "test_one_account.py", "test_on_ray.py")
# Files that start many processes. They count as slow, so that the default suite stays short.
LONG = (
    "test_autotune_live.py", "test_chaos.py", "test_demo.py", "test_demo_download.py", "test_level_memory.py",
    "test_memory_budget.py", "test_profiler_recording.py", "test_state_at_any_moment.py",
    "test_host_limits.py", "test_cache_folder.py",
)  # fmt: skip
# These hold the longest files. One that started late would keep a worker busy after the others had ended.
FIRST = ("demo", "frameworks", "faults", "ranks")


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name in LONG:
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: (item.path.name in ALONE, item.path.parent.name not in FIRST))


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, so that the wait is not part of a test's timeout
def pytest_runtest_protocol(item):
    if not hasattr(item.config, "workerinput"):  # not under pytest-xdist
        return (yield)
    with open(Path(item.config.option.basetemp).parent / "machine.lock", "a+") as file:
        # lockf, because a process that a test forks would inherit a lock made by flock.
        fcntl.lockf(file, fcntl.LOCK_EX if item.path.name in ALONE else fcntl.LOCK_SH)
        return (yield)


def _refuse_skip(report):
    pattern = os.environ.get("MDPIPE_TEST_NO_SKIP")
    if pattern and report.skipped and not hasattr(report, "wasxfail"):
        skip = f"{report.nodeid}: {report.longrepr[2]}"
        if re.search(pattern, skip):
            report.outcome, report.longrepr = "failed", f"MDPIPE_TEST_NO_SKIP forbids this skip: {skip}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))
