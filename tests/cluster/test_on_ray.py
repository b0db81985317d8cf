"""Runs ray_cases.py and the back ends' shared tests on two Ray nodes, in a namespace with only loopback.

MDPIPE_RAY_SUITE=all runs every shared test, which takes minutes: each pipeline starts its own actors.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parent.parent


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_ray_back_end(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from benchmark import loopback

    arguments = [
        "-m",
        "pytest",
        "-q",
        "-p",
        "ray_plugin",
        "-o",
        "python_files=test_*.py ray_cases.py",
        "tests",
    ]
    command = loopback.isolated(sys.executable, arguments)
    if command is None:
        pytest.skip("no network namespace can be made here")
    paths = [
        str(HERE),
        str(ROOT / "scripts"),
        str(ROOT / "tests"),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    assert subprocess.run(command, cwd=ROOT, env=variables, check=False).returncode == 0
