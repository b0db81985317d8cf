"""Short runs of the chaos and soak scripts."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.parametrize(
    ("seed", "kills", "portable"),
    [
        (0, 15, "0"),
        (10, 15, "1"),
        (2, 15, "0"),
        (5, 15, "1"),
        pytest.param(100, 40, "0", marks=pytest.mark.slow),
    ],
)
def test_chaos_changes_no_item_and_leaves_nothing(seed, kills, portable):
    command = [sys.executable, SCRIPTS / "chaos.py", f"--seed={seed}", f"--kills={kills}"]
    environment = os.environ | {"MDPIPE_PORTABLE": portable}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=110)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    tally = json.loads(done.stdout)
    assert tally["workers killed"] + tally.get("templates killed", 0) >= kills
    assert tally["items"] and tally["resizes"]
    assert seed % 3 != 2 or tally["caches"]


def test_the_soak_script_notices_each_kind_of_growth():
    soak = runpy.run_path(str(SCRIPTS / "soak.py"))

    def samples(private_mib=20, descriptors=9, threads=1, rings_mib=8):
        return [
            soak["Sample"](
                {"trainer": soak["Usage"](private_mib << 20, descriptors, threads)}, 4, rings_mib << 20
            )
        ]

    assert soak["growth"](samples(), samples(21)) == []
    grown = soak["growth"](samples(), samples(30, 10, 2, 20))
    assert grown == ["trainer private_bytes", "trainer descriptors", "trainer threads", "rings"]
