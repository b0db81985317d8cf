import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from demo_runs import environment, run_demo, small_data

from mdpipe.demo import _options
from mdpipe.demo._pipeline import jitter_and_cutout


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return small_data(tmp_path_factory.mktemp("demo"), train_rows=640)


@pytest.fixture(scope="module")
def tuned(data):
    return run_demo(data.parent, "--data", data, "--epochs", 2, "--policy", "classic")


def test_prints_the_guides_lines_the_log_and_the_table(tuned):
    assert re.findall(r"^epoch: (\d) step: 20, loss is \d", tuned.out, re.M) == ["1", "2"]
    assert len(re.findall(r"^epoch time: [\d.]+ ms, per step time: [\d.]+ ms", tuned.out, re.M)) == 2
    assert "Epoch #1" in tuned.err and "Device Connector Size" in tuned.err
    assert "policy classic" in tuned.out and "stand-in" not in tuned.out
    slow_map = tuned.saved["tree"][2]
    assert re.search(rf"MapOp\(ID:3\) workers, depth +1, 1 +{slow_map['num_parallel_workers']}, ", tuned.out)
    assert f"Test accuracy: {tuned.saved['accuracy']:.1%}" in tuned.out


def test_json_has_each_epoch_and_the_tree(tuned):
    assert set(tuned.saved) == {
        "version",
        "epochs",
        "accuracy",
        "tree",
        "generated_data",
        "simulated_latency_ms",
    }
    assert tuned.saved["version"] == 1
    assert [set(epoch) for epoch in tuned.saved["epochs"]] == [{"step_ms", "loss"}] * 2
    names = [op["name"] for op in tuned.saved["tree"]]
    assert names == ["CifarOp(ID:5)", "MapOp(ID:4)", "MapOp(ID:3)", "BatchOp(ID:2)"]


@pytest.mark.parametrize("flag", ["--no-autotune", "--no-sink"])
def test_without_tuning_the_tree_stays_and_the_training_is_the_same(tuned, data, tmp_path, flag):
    plain = run_demo(tmp_path, "--data", data, "--epochs", 2, "--policy", "classic", flag)
    assert plain.settings == {(1, 1)} != tuned.settings
    assert plain.losses == tuned.losses
    assert plain.saved["accuracy"] == tuned.saved["accuracy"]


def test_no_augment_changes_the_images_and_the_report_is_written(tuned, data, tmp_path):
    bare = run_demo(tmp_path, "--data", data, "--epochs", 2, "--no-augment", "--report", "out/report.html")
    assert bare.losses != tuned.losses
    assert "MapOp(ID:3)" in (tmp_path / "out/report.html").read_text()


def test_with_no_data_it_learns_a_stand_in_and_leaves_nothing(tmp_path):
    (tmp_path / "tmp").mkdir()
    run = run_demo(tmp_path, "--epochs", 1, "--no-augment", TMPDIR=str(tmp_path / "tmp"))
    assert "generated stand-in" in run.out and run.saved["generated_data"]
    assert 0.5 < run.saved["accuracy"] < 1
    assert {path.name for path in tmp_path.rglob("*")} == {"tmp", "result.json"}


def test_storage_latency_is_waited_for_and_shown_as_simulated(tmp_path):
    flags = ["--epochs", 1, "--batch-size", 4, "--no-augment", "--no-autotune", "--storage-latency-ms", 5]
    run = run_demo(tmp_path, "--data", small_data(tmp_path), *flags)
    assert "Simulated storage latency: 5 ms" in run.out and "step: 24," in run.out
    assert len(run.saved["tree"]) == 5 and run.saved["simulated_latency_ms"] == 5


def test_a_terminal_shows_a_bar_and_ctrl_c_ends_quietly(data, tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [sys.executable, "-m", "mdpipe.demo", "--data", data, "--epochs", "1000"]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=environment(tmp_path), start_new_session=True
    ) as demo:
        shown = b""
        try:
            while b"step/s" not in shown:
                shown += os.read(ours, 4096)
        finally:
            os.killpg(demo.pid, signal.SIGINT)
        while b"Interrupted." not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert demo.returncode == 130 and b"Traceback" not in shown


@pytest.mark.parametrize("name", ["data_batch_1.bin", "test_batch.bin"])
def test_a_truncated_file_is_named_before_any_training(tmp_path, name):
    data = small_data(tmp_path)
    os.truncate(data / name, 5000)
    run = run_demo(tmp_path, "--data", data, check=False)
    assert run.code == 1 and name in run.err and "Traceback" not in run.err and "epoch" not in run.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--data", "nowhere"], "nowhere"), (["--data", "data", "--batch-size", 97], "only 96 training images")],
)
def test_data_that_cannot_be_trained_on_is_refused(tmp_path, arguments, message):
    small_data(tmp_path)
    run = run_demo(tmp_path, *arguments, check=False)
    assert run.code == 1 and message in run.err and "Traceback" not in run.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--epochs 0", "--epochs must be from 1 to"),
        ("--batch-size -1", "--batch-size must be from 1 to"),
        ("--storage-latency-ms nan", "--storage-latency-ms must be from 0 to"),
        ("--data . --download", "not allowed with"),
        ("--json .", "--json must name a file"),
        ("--report profile.txt", "--report must end in .html"),
    ],
)
def test_bad_options_are_refused_by_name(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        _options.parse(arguments.split())
    assert message in capsys.readouterr().err


def test_resnet_without_torch_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SystemExit):
        _options.parse(["--model", "resnet"])
    assert "pip install torch" in capsys.readouterr().err


def test_numpy_is_not_loaded_before_blas_threads_are_set():
    code = "import sys, mdpipe.demo.__main__; print(sorted({'numpy', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_augmentation_jitters_cuts_a_square_and_leaves_its_input():
    image = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    original = image.copy()
    first, second = jitter_and_cutout(image), jitter_and_cutout(image)
    assert (first.shape, first.dtype) == (image.shape, np.uint8)
    assert np.array_equal(image, original) and not np.array_equal(first, second)
    assert np.count_nonzero(np.ptp(first, axis=2) == 0) >= 56 * 56


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_resnet_learns(tmp_path):
    pytest.importorskip("torch")
    run = run_demo(tmp_path, "--data", small_data(tmp_path, 1600), "--model", "resnet", "--epochs", 3)
    assert run.saved["accuracy"] > 0.2


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not os.environ.get("MDPIPE_TEST_DATA"), reason="MDPIPE_TEST_DATA names no real data")
def test_passes_thirty_percent_on_real_images(tmp_path):
    run = run_demo(tmp_path, "--data", Path(os.environ["MDPIPE_TEST_DATA"], "cifar10").absolute())
    assert len(run.losses) == 3 and run.saved["accuracy"] > 0.3
