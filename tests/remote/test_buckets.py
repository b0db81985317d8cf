"""The tests beside this one again, for each kind of bucket, where no other host can be reached."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from benchmark.object_store import isolated

HERE = Path(__file__).parent
# What rclone cannot show: regions, ETags, and which key a request carries.
ONLY_THE_MOCK = "region or environment or within_a_second or never_answered"


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("kind", "chosen"), [("s3", "s3"), ("mock-s3", ONLY_THE_MOCK), ("gs", "gs")])
def test_in_a_namespace_with_only_loopback(kind, chosen):
    if kind == "s3" and not shutil.which("rclone"):
        pytest.skip("rclone is not installed")
    if not shutil.which("unshare") or subprocess.run(isolated(["true"]), check=False).returncode:
        pytest.skip("a network namespace cannot be made")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "-k", chosen, "-p", "no:cacheprovider"]
    command += [str(HERE / "test_objects.py"), str(HERE / "test_sources.py")]
    environment = os.environ | {"MDPIPE_TEST_STORES": kind}
    run = subprocess.run(isolated(command), env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout[-8000:] + run.stderr[-2000:]
