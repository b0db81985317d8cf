"""The C kernels against NumPy and OpenCV, and 16-bit floats on both paths."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import rows_of

import mdpipe as ds
from mdpipe import transforms, vision
from mdpipe._kernels import compile_chain, native
from mdpipe._seeding.draws import Draws

needs_c = pytest.mark.skipif(native.library() is None, reason=f"no C kernels: {native.status()}")
HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]


def run(steps, images):
    """Into part of a large buffer, as a slot is, with guards on both sides."""
    room = np.full(6 << 20, 0xA5, np.uint8)
    start, used = 64 - room.ctypes.data % 64 + 64, []

    def allocate(shape, dtype):
        used.append(int(np.prod(shape)) * dtype.itemsize)
        return room[start : start + used[0]].view(dtype).reshape(shape)

    (result,) = compile_chain(steps).run([images], Draws(np.arange(len(images), dtype=np.uint64)), allocate)
    assert set(room[:start]) | set(room[start + sum(used) :][:256]) == {0xA5}
    return np.asarray(result)


def random_steps(rng, height, width, channels):
    size = [int(rng.choice([8, 32, 64, rng.integers(1, 90)])) for _ in range(2)]
    window = int(rng.integers(1, height + 6)), int(rng.integers(1, width + 4))
    geometry = [
        vision.RandomCrop(window, (1, 2, 3, 4), fill_value=(1, 20, 200)),
        vision.RandomHorizontalFlip(),
        vision.Resize(size) if rng.random() < 0.7 else vision.RandomResizedCrop(size),
    ]
    tone = [
        vision.Rescale(1 / 255, 0.1),
        vision.Normalize(rng.random(channels).tolist(), (0.2 + rng.random(channels)).tolist()),
        vision.HWC2CHW(),
    ]
    cast = [transforms.TypeCast(HALVES[rng.integers(2)])] * (rng.random() < 0.3)
    return [step for step in geometry + tone if rng.random() < 0.65] + cast


@needs_c
@pytest.mark.parametrize("seed", range(4))
def test_both_paths_agree(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    for _ in range(80):
        height, width = (int(rng.choice([16, 32, rng.integers(1, 70)])) for _ in range(2))
        channels = int(rng.choice([1, 2, 3, 3, 3, 4, 5]))
        images = rng.integers(0, 256, (3, height, width + 1, channels), np.uint8)[:, :, 1:]
        images = images.copy() if rng.random() < 0.7 else images
        steps = random_steps(rng, height, width, channels)
        monkeypatch.setenv("MDPIPE_NATIVE", "1")
        fast = run(steps, images)
        alone = run(steps, images[:1])
        monkeypatch.setenv("MDPIPE_NATIVE", "0")
        plain = run(steps, images)
        case = f"{steps} on {images.shape}"
        assert (fast.shape, fast.dtype) == (plain.shape, plain.dtype), case
        assert fast[:1].tobytes() == alone.tobytes(), case
        if fast.dtype == np.float32:
            # OpenCV's versions round a sample's position differently, in its last bit.
            np.testing.assert_allclose(fast, plain, 0, 1e-5 * max(1, abs(plain).max()), err_msg=case)
        else:
            assert fast.tobytes() == plain.tobytes(), case


@needs_c
def test_the_usual_chains_do_use_the_c_kernels(monkeypatch):
    served, library = set(), native.library()

    class Watched:
        def __getattr__(self, name):
            return lambda *arguments: getattr(library, name)(*arguments) and not served.add(name)

    monkeypatch.setattr(native, "library", Watched)
    images, floats = np.zeros((2, 32, 32, 3), np.uint8), [vision.Normalize([1], [2]), vision.HWC2CHW()]
    run([vision.RandomCrop(32, 4), vision.Resize((64, 64)), *floats], images)
    assert served == {"crop", "tone", "enlarge"}
    served.clear()
    run([vision.RandomResizedCrop(24), *floats, transforms.TypeCast("bfloat16")], images)
    assert served == {"resize", "tone"}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("use_c", "01")
def test_a_16_bit_result_is_the_float32_one_rounded(dtype, use_c, monkeypatch):
    monkeypatch.setenv("MDPIPE_NATIVE", use_c)
    images = np.arange(768).astype(np.uint8).reshape(1, 16, 16, 3)
    mean, std = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])
    steps = [vision.Normalize(mean, std), vision.HWC2CHW(), transforms.TypeCast(dtype.name)]
    expected = ((images - mean) / std).transpose(0, 3, 1, 2).astype(dtype)
    assert run(steps, images).tobytes() == expected.tobytes()


def test_bfloat16_travels_through_the_rings_and_a_saved_pipeline(backend, tmp_path):
    images = np.arange(4 * 200 * 200).astype(np.uint8).reshape(4, 200, 200, 1)
    dataset = ds.NumpySlicesDataset(images, "x", shuffle=False).map(vision.ToTensor("bfloat16"))
    batches = [batch for (batch,) in rows_of(dataset.map(lambda x: x).shuffle(2).batch(3))]
    assert [(batch.dtype.name, len(batch)) for batch in batches] == [("bfloat16", 3), ("bfloat16", 1)]
    expected = (images / np.float32(255)).astype(ml_dtypes.bfloat16)
    assert {row.tobytes() for batch in batches for row in batch} == {row.tobytes() for row in expected}
    (tmp_path / "a.txt").write_text("1\n")
    saved = ds.serialize(ds.TextFileDataset(tmp_path / "a.txt").map(transforms.TypeCast(ml_dtypes.bfloat16)))
    assert "TypeCast(data_type='bfloat16')" in repr(ds.deserialize(saved))


def test_doctor_says_which_kernels_are_in_use(monkeypatch, capsys):
    from mdpipe.__main__ import _main

    for use_c in "01":
        monkeypatch.setenv("MDPIPE_NATIVE", use_c)
        _main(["doctor"])
        (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Image kernels")]
        assert ("C, with AVX2" if native.library() else "NumPy and OpenCV") in line


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["cc", "/nonexistent"])
def test_a_wheel_builds_with_and_without_a_compiler(compiler, tmp_path):
    root, copy = Path(__file__).parents[2], tmp_path / "copy"
    shutil.copytree(root / "mdpipe", copy / "mdpipe", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "setup.cfg", "README.md", "LICENSE"):
        shutil.copy(root / name, copy)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", "site"]
    subprocess.run([*install, copy], cwd=tmp_path, env={**os.environ, "CC": compiler}, check=True)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "MDPIPE_NATIVE": "1"}
    doctor = [sys.executable, "-m", "mdpipe", "doctor"]
    said = subprocess.run(doctor, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert str(tmp_path / "site") in said
    built = bool(shutil.which(compiler)) and platform.machine() == "x86_64"
    assert ("was not built" in said) != built, said
