"""The package as users get it: in a fresh environment, with its dependencies, outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from demo_runs import REPOSITORY, environment, run_demo, small_data

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def call(folder, *command, **variables):
    env = {**environment(folder), **variables}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def checkout(tmp_path):
    """What a commit of the working tree would hold."""
    names = call(REPOSITORY, "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    copy = tmp_path / "a checkout"
    for name in filter(None, names.split("\0")):
        if (REPOSITORY / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, copy / name)
    return copy


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    call(folder, sys.executable, "-m", "venv", ".")
    return folder / "bin" / "python"


def install_and_run(python, requirement, checkout):
    folder = checkout.parent
    call(folder, python, "-m", "pip", "uninstall", "--yes", "mdpipe")
    call(folder, python, "-m", "pip", "install", requirement)
    shutil.rmtree(checkout)
    assert str(python.parents[1]) in call(folder, python, "-c", "import mdpipe; print(mdpipe.__file__)")
    run = run_demo(
        folder, "--data", small_data(folder), "--report", "r.html", start=(python, "-m", "mdpipe.demo")
    )
    assert len(run.losses) == 3 and (folder / "r.html").stat().st_size


def test_a_wheel_is_complete_and_runs_the_demo(python, checkout, tmp_path):
    sources = {path for path in (checkout / "mdpipe").rglob("*") if path.is_file()}
    call(tmp_path, python, "-m", "pip", "wheel", "--no-deps", checkout)
    (wheel,) = tmp_path.glob("mdpipe-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {checkout / name for name in archive.namelist() if ".dist-info/" not in name}
    assert {path for path in packed if path.suffix != ".so"} == {p for p in sources if p.suffix != ".c"}
    install_and_run(python, str(wheel), checkout)


def test_a_git_url_runs_the_demo(python, checkout):
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        call(checkout, *git, *arguments)
    install_and_run(python, f"git+{checkout.as_uri()}", checkout)


def test_the_scripts_make_an_environment_once_and_pass_arguments_on(checkout, tmp_path):
    demo = (checkout / "scripts/demo.sh",)
    small_data(tmp_path)
    first, second = (run_demo(tmp_path, "--data", "data", "--epochs", 1, start=demo) for _ in range(2))
    assert "Installing" in first.err and "Installing" not in second.err and len(second.losses) == 1

    arguments = ["-q", "-m", "slow", "tests/demo/test_demo.py", "-k", "augmentation_jitters"]
    shown = call(tmp_path, checkout / "scripts/test.sh", *arguments, MDPIPE_VENV="a checkout/.venv-demo")
    assert "1 passed" in shown and not (checkout / ".venv-test").exists()
