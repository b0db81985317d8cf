"""Lightning, Accelerate and the Trainer of transformers, with only the loader changed."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("lightning")
pytest.importorskip("accelerate")

import accelerate
import lightning
import torch
from loader_cases import Rows, exact

import mdpipe.torch
from mdpipe.torch import DataLoader

sys.path.append(str(Path(__file__).parents[2] / "scripts"))
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def nothing_left():
    """Both frameworks keep their loaders in global state."""


def sample(i):
    name = ctypes.create_string_buffer(16)
    ctypes.CDLL(None).prctl(16, name)  # PR_GET_NAME: mdpipe names a worker after its op
    return torch.randn(8) + i % 2, i % 2, name.value.startswith(b"DataLoaderOp"), i


def loader(**arguments):
    return DataLoader(Rows(sample, 256), 32, shuffle=True, **{"num_workers": "auto"} | arguments)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(8, 2)
        self.losses, self.on_mdpipe, self.rows = [], set(), []

    def training_step(self, batch, number=0):
        loss = torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
        self.losses.append(loss.item())
        self.on_mdpipe.update(batch[2].tolist())
        self.rows += batch[3].tolist()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def check(self, title, steps, on_mdpipe=True):
        first, last = sum(self.losses[:3]) / 3, sum(self.losses[-3:]) / 3
        print(f"{title}: loss {first:.3f} to {last:.3f}")
        assert (len(self.losses), self.on_mdpipe) == (steps, {on_mdpipe})
        assert last < 0.7 * first


def trainer(folder, epochs, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(default_root_dir=folder, max_epochs=epochs, accelerator="cpu", **quiet | options)


def test_lightning_trains_and_goes_on_from_an_epochs_checkpoint(tmp_path):
    model, first = Classifier(), trainer(tmp_path, 3)
    first.fit(model, loader())
    model.check("Lightning", 24)
    resumed = Classifier()
    trainer(tmp_path, 5).fit(resumed, loader(), ckpt_path=first.checkpoint_callback.best_model_path)
    assert sorted(resumed.rows) == sorted([*range(256)] * 2)


def test_lightning_goes_on_from_within_an_epoch(tmp_path):
    model = Classifier()
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "three", every_n_train_steps=3)
    trainer(tmp_path, 1, max_steps=3, callbacks=[saver]).fit(model, loader())
    resumed = Classifier()
    trainer(tmp_path, 1).fit(resumed, loader(), ckpt_path=tmp_path / "three.ckpt")
    assert sorted(model.rows + resumed.rows) == list(range(256))


@mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo")  # this also undoes what Lightning sets there
def test_lightning_rebuilds_it_with_a_distributed_sampler(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    model, distributed = Classifier(), trainer(tmp_path, 3, strategy="ddp", devices=1)
    distributed.fit(model, loader(persistent_workers=True))
    torch.distributed.destroy_process_group()
    model.check("Lightning, rebuilt for DDP", 24)
    assert isinstance(distributed.train_dataloader.sampler, torch.utils.data.DistributedSampler)
    assert distributed.train_dataloader.num_workers == "auto"
    assert model.rows[:256] != model.rows[256:512]


def test_lightning_goes_on_after_the_last_batch_of_a_limited_epoch(tmp_path):
    def fit(epochs, **options):
        model = Classifier()
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "three", every_n_train_steps=3)
        batches = DataLoader(Rows(sample, 256), 32, num_workers=1)
        trainer(tmp_path, epochs, limit_train_batches=3, callbacks=[saver]).fit(model, batches, **options)
        return model.rows

    assert fit(1) == fit(2, ckpt_path=tmp_path / "three.ckpt") == list(range(96))


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
def test_two_ranks_resume_inside_the_second_epoch(framework, tmp_path):
    from benchmark.loopback import isolated

    pytest.importorskip(framework)
    arguments = [str(Path(__file__).with_name("two_ranks.py")), framework, str(tmp_path)]
    command = isolated(sys.executable, arguments) or [sys.executable, *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as job:
        try:
            output, _ = job.communicate(timeout=400)
        except BaseException:
            os.killpg(job.pid, signal.SIGKILL)
            raise
    assert job.returncode == 0, output
    assert output.count("resumed exactly") >= 2, output


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(sample, range(12))


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("dataset", [Rows(sample, 12), Numbers()])
def test_skipping_batches_stays_on_mdpipe_and_keeps_their_numbers(dataset, prepared):
    def make():
        batches = DataLoader(dataset, 2, num_workers=1, generator=torch.Generator().manual_seed(0))
        config = accelerate.DataLoaderConfiguration(dispatch_batches=False)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        return mdpipe.torch.prepare(accelerator, batches) if prepared else batches

    whole, skipping = list(make()), accelerate.skip_first_batches(make(), 2)
    rest = iter(skipping)
    first = next(rest)
    resumed = make()
    resumed.load_state_dict(skipping.state_dict())
    assert exact([first, *rest]) == exact(whole[2:])
    assert exact(list(resumed)) == exact(whole[3:])
    assert all(batch[2].all() for batch in whole)


def test_skipping_leaves_torchs_loaders_alone():
    assert loader().num_workers == "auto"
    skipping = accelerate.skip_first_batches(torch.utils.data.DataLoader(range(4), num_workers=1), 2)
    assert type(skipping) is torch.utils.data.DataLoader


@pytest.mark.parametrize("ours", [True, False])
def test_accelerate_trains(ours, caplog):
    accelerator, model = accelerate.Accelerator(cpu=True), Classifier()
    given = model, model.configure_optimizers(), loader()
    _, optimiser, batches = mdpipe.torch.prepare(accelerator, *given) if ours else accelerator.prepare(*given)
    for _ in range(3):
        for batch in batches:
            optimiser.zero_grad()
            accelerator.backward(model.training_step(batch))
            optimiser.step()
    model.check("mdpipe.torch.prepare" if ours else "Accelerate's prepare", 24, on_mdpipe=ours)
    assert ("Accelerate replaces this loader" in caplog.text) != ours
    if ours:
        assert batches.stats().steps == 24
