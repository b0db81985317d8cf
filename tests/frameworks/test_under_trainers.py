"""Lightning and Accelerate, with only the loader changed. Run by scripts/check_frameworks.py."""

import ctypes
import os
from unittest import mock

import pytest

pytest.importorskip("lightning")
pytest.importorskip("accelerate")

import accelerate
import lightning
import torch
from loader_cases import Rows

import mdpipe.torch
from mdpipe.torch import DataLoader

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
