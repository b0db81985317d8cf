"""What a DataLoader prints when nobody has asked for AutoTune's log."""

import logging
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")

import mdpipe as ds  # noqa: E402
from mdpipe._runtime import log  # noqa: E402
from mdpipe.torch import DataLoader  # noqa: E402

JOB = """
import logging, os, sys

os.environ["HF_HUB_OFFLINE"] = "1"
import torch, transformers
import mdpipe.torch

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}

def train(epochs, resume):
    rows = [{"x": torch.full((1,), row / 16), "labels": torch.zeros(1)} for row in range(16)]
    arguments = transformers.TrainingArguments(
        sys.argv[1], per_device_train_batch_size=4, num_train_epochs=epochs, save_steps=3,
        eval_strategy="epoch", use_cpu=True, report_to=[], disable_tqdm=True,
    )
    trainer = transformers.Trainer(Model(1, 1), arguments, train_dataset=rows, eval_dataset=rows)
    mdpipe.torch.prepare_trainer(trainer).train(resume_from_checkpoint=resume)
    assert trainer.state.global_step == 4 * epochs

train(2, None)
logging.basicConfig(level="DEBUG", format="%(levelname)s %(name)s: %(message)s")
train(3, os.path.join(sys.argv[1], "checkpoint-6"))
"""


def test_a_small_trainer_job_and_its_resume_print_nothing(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    from benchmark.loopback import isolated

    pytest.importorskip("transformers")
    arguments = ["-c", JOB, str(tmp_path)]
    command = isolated(sys.executable, arguments) or [sys.executable, *arguments]
    job = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert job.returncode == 0, job.stderr
    ours = [line for line in (job.stdout + job.stderr).splitlines() if "mdpipe: " in line]
    assert any("AutoTune started" in line for line in ours)
    assert [line for line in ours if not line.startswith("DEBUG")] == []


def test_the_doubt_about_an_iterable_dataset_is_said_once(caplog, monkeypatch):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

    monkeypatch.setattr(log, "_said_once", set())
    caplog.set_level(logging.INFO, "mdpipe")
    for _ in range(2):
        assert list(DataLoader(Stream(), None, num_workers="auto")) == [0, 1, 2, 3]
    (said,) = caplog.messages
    assert "shards_by_worker" in said


def test_explain_and_the_report_name_a_loaders_arguments(tmp_path):
    class Waits(torch.utils.data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            time.sleep(0.01)
            return index

    loader = DataLoader(Waits(), 2, num_workers=2, prefetch_factor=3)
    with ds.Profiler(tmp_path):
        assert len(list(loader)) == 32
    page = (tmp_path / "profile.html").read_text(encoding="utf-8")
    assert "<pre>num_workers=" in page and "num_parallel_workers" not in page
    text = loader.explain()
    loader.close()
    assert [line.split()[1:3] for line in text.splitlines()[:2]] == [
        ["num_workers", "prefetch_factor"],
        ["2", "3"],
    ]
    assert 'give concurrency="auto"' in text
    assert "num_parallel_workers" not in text and "prefetch_size" not in text
