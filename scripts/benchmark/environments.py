"""A virtual environment for each loader, so that none is slowed or broken by another's libraries."""

from __future__ import annotations

import configparser
import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
_OPENCV = ("numpy", "opencv-python-headless")
_PEERS = {
    "mindspore": ("mindspore==2.10.0", "numpy<2"),
    "torch": ("torch==2.14.1", "datasets", "tokenizers>=1", *_OPENCV),
    "spdl": ("spdl", *_OPENCV),
    "grain": ("grain", *_OPENCV),
    "tfdata": ("tensorflow-cpu",),
}


def mdpipe_requirements() -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(REPOSITORY / "setup.cfg")
    return setup["options"]["install_requires"].strip().splitlines()


def requirements(name: str) -> tuple[str, ...]:
    extras = ("ray[data]",) if name == "ray" else ("matplotlib", "tokenizers>=1")
    return _PEERS.get(name) or (*mdpipe_requirements(), *extras)


def ensure(root: Path, name: str, wanted: tuple[str, ...] = ()) -> str:
    """The environment's Python, after installing whatever it lacks."""
    python, stamp = root / name / "bin" / "python", root / name / "installed.txt"
    wanted = wanted or requirements(name)
    if not stamp.exists() or tuple(stamp.read_text().splitlines()) != wanted:
        print(f"Installing into {root / name}: {' '.join(wanted)}", flush=True)
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", root / name], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        stamp.write_text("\n".join(wanted))
    return str(python)


def variables() -> dict[str, str]:
    """For every process: mdpipe is this checkout with no switch set."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MDPIPE_")}
    kept = {name: os.environ[name] for name in ("MDPIPE_BENCH_ENVS", "MDPIPE_LOG") if name in os.environ}
    path = os.pathsep.join([str(REPOSITORY / "scripts"), str(REPOSITORY)])
    return {**inherited, **kept, "PYTHONPATH": path}
