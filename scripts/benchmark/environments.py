"""A virtual environment for each loader, so that none is slowed or broken by another's libraries."""

from __future__ import annotations

import configparser
import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
_ROW_CODE = ("numpy", "opencv-python-headless", "simplejpeg")
_TEXT = ("pyarrow", "tokenizers>=1")
_PACKAGES = {
    "mdpipe": ("matplotlib", "setuptools", *_TEXT),
    "mindspore": ("mindspore==2.10.0", "numpy<2", "opencv-python-headless<4.12", "simplejpeg"),
    "torch": ("torch==2.14.1", "torchvision==0.29.1", *_ROW_CODE, *_TEXT),
    "spdl": ("spdl", *_ROW_CODE, *_TEXT),
    "grain": ("grain", *_ROW_CODE, *_TEXT),
    "dali": ("nvidia-dali-cuda120", "numpy"),
    "tfdata": ("tensorflow-cpu", *_ROW_CODE),
    "shards": ("torch==2.14.1", "torchvision==0.29.1", "webdataset", "litdata", *_ROW_CODE),
    "ray": ("ray[data]",),
}
_RUNS_MDPIPE = ("mdpipe", "torch", "spdl", "ray")


def mdpipe_requirements() -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(REPOSITORY / "setup.cfg")
    return setup["options"]["install_requires"].strip().splitlines()


def requirements(name: str) -> tuple[str, ...]:
    return (*_PACKAGES[name], *(mdpipe_requirements() if name in _RUNS_MDPIPE else ()))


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


def variables(tree: Path = REPOSITORY) -> dict[str, str]:
    """For every process: mdpipe comes from `tree`, with no switch set."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MDPIPE_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # or compiling would be timed with each first batch
    kept = {name: os.environ[name] for name in ("MDPIPE_BENCH_ENVS", "MDPIPE_LOG") if name in os.environ}
    path = os.pathsep.join([str(REPOSITORY / "scripts"), str(tree)])
    return {**inherited, **kept, "PYTHONPATH": path}
