"""Trains on two gloo ranks: unbroken, then stopped inside the second epoch, then resumed with new objects.

Usage: two_ranks.py lightning|accelerate|transformers FOLDER
"""

import importlib
import multiprocessing
import os
import sys
from datetime import timedelta
from pathlib import Path

os.environ.update(
    HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
)

import torch
from torch.utils import data

import mdpipe.torch
from mdpipe.torch import DataLoader

ROWS, BATCH, EPOCHS = 32, 2, 3
STEPS = ROWS // BATCH // 2  # of one rank in an epoch
STOP = STEPS + 3


def sample(row):
    on_mdpipe = Path("/proc/self/comm").read_text().startswith("DataLoaderOp")
    return {"input_ids": torch.full((4,), row), "labels": torch.tensor([row, on_mdpipe, 0, 0])}


class Rows(data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return sample(row)


class Stream(data.IterableDataset):
    """It has no length and no state. Each of `ranks` reads its own rows, in the order of its epoch."""

    def __init__(self, ranks=1):
        self.rows = range(torch.distributed.get_rank() % ranks, ROWS, ranks)
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(self.epoch))
        return (sample(self.rows[place]) for place in order.tolist())


def rows_of(batch):
    assert batch["labels"][:, 1].all(), "a row was not read by a worker of mdpipe's"
    return batch["labels"][:, 0].tolist()


def compare(title, train, shuffles=True):
    """`train(stop, resume)` returns this rank's batches."""
    whole = train(None, False)
    before = train(STOP, False)
    after = train(None, True)
    assert (len(whole), len(before)) == (EPOCHS * STEPS, STOP), (title, whole, before)
    assert before + after == whole, (title, whole, before, after)
    assert (whole[:STEPS] != whole[STEPS : 2 * STEPS]) == shuffles, title
    ranks = [None, None]
    torch.distributed.all_gather_object(ranks, whole[STEPS : 2 * STEPS])
    assert sorted(row for batches in ranks for batch in batches for row in batch) == list(range(ROWS)), title
    print(f"{title}: resumed exactly", flush=True)


def with_lightning(folder):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(4, 1), []

        def training_step(self, batch):
            self.seen.append(rows_of(batch))
            return self.layer(batch["input_ids"].float()).abs().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def case(name, make_loader, every=STOP):
        def train(stop, resume):
            saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, name, every_n_train_steps=every)
            trainer = lightning.Trainer(
                accelerator="cpu", devices=2, strategy="ddp", max_epochs=EPOCHS, max_steps=stop or -1,
                callbacks=[saver] if stop else [], enable_checkpointing=bool(stop), logger=False,
                enable_progress_bar=False, enable_model_summary=False,
            )  # fmt: skip
            model = Model()
            trainer.fit(model, make_loader(), ckpt_path=folder / f"{name}.ckpt" if resume else None)
            torch.distributed.barrier()
            return model.seen

        return train

    def shuffled():
        return DataLoader(Rows(), BATCH, shuffle=True, num_workers="auto")

    compare("DistributedSampler", case("rows", shuffled))
    compare("no length", case("stream", lambda: DataLoader(Stream(2), BATCH, num_workers=1)), shuffles=False)
    whole, at_the_end = case("whole", shuffled)(None, False), case("end", shuffled, STEPS)
    assert at_the_end(STEPS, False) + at_the_end(None, True) == whole, "stopped at the end of an epoch"


def with_accelerate(folder):
    import accelerate

    def case(name, dataset, saves_itself, **options):
        def train(stop, resume):
            torch.manual_seed(0)
            config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=saves_itself, **options)
            accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
            layer = torch.nn.Linear(4, 1)
            loader = DataLoader(dataset(), BATCH, shuffle=dataset is Rows, num_workers="auto")
            optimiser = torch.optim.SGD(layer.parameters(), 0.01)
            layer, optimiser, loader = mdpipe.torch.prepare(accelerator, layer, optimiser, loader)
            if not saves_itself:
                accelerator.register_for_checkpointing(loader)
            if resume:
                accelerator.load_state(folder / name)
            seen = []
            for _ in range(int(resume), EPOCHS):
                for batch in loader:
                    seen.append(rows_of(batch))
                    accelerator.backward(layer(batch["input_ids"].float()).abs().mean())
                    optimiser.step()
                    optimiser.zero_grad()
                    if len(seen) == stop:
                        accelerator.save_state(folder / name)
                        accelerator.wait_for_everyone()
                        return seen
            return seen

        compare(name, train)

    case("sharded", Rows, True)
    case("dispatched", Rows, True, dispatch_batches=True)
    case("seedable", Rows, False, use_seedable_sampler=True)
    case("dispatched stream", Stream, False)


def with_transformers(folder):
    import transformers

    def train(stop, resume):
        seen = []

        class Trainer(transformers.Trainer):
            def training_step(self, model, inputs, *more):
                seen.append(rows_of(inputs))
                return super().training_step(model, inputs, *more)

        class Stops(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_save = control.should_training_stop = state.global_step == stop
                control.should_training_stop |= state.global_step >= state.max_steps

        config = transformers.GPT2Config(vocab_size=ROWS, n_positions=4, n_embd=8, n_layer=1, n_head=1)
        arguments = transformers.TrainingArguments(
            str(folder), per_device_train_batch_size=BATCH, num_train_epochs=EPOCHS, save_strategy="no",
            use_cpu=True, report_to=[], disable_tqdm=True, ddp_find_unused_parameters=False,
        )  # fmt: skip
        trainer = Trainer(
            transformers.GPT2LMHeadModel(config), arguments, train_dataset=Rows(), callbacks=[Stops()]
        )
        mdpipe.torch.prepare_trainer(trainer)
        trainer.train(resume_from_checkpoint=resume)
        torch.distributed.barrier()
        if resume:
            assert trainer.predict(Rows()).label_ids[:, :2].tolist() == [[row, 1] for row in range(ROWS)]
        return seen

    compare("Trainer", train)


def run_rank(rank, framework, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")  # asked for, but the store is a file
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=120), world_size=2, rank=rank
    )
    globals()[f"with_{framework}"](folder)


if __name__ == "__main__":
    framework, folder = sys.argv[1], Path(sys.argv[2])
    getattr(importlib.import_module(framework), "Trainer", None)  # once, for both ranks
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, framework, folder)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
