"""What the DataLoader promises beyond torch's batches: randomness, held tensors, faults, pools."""

import copy
import gc
import logging
import multiprocessing
import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from loader_cases import Rows, Shares, Whole, draws, exact, image, pid, values
from support import alive, debug_mode, leftovers, run_script, wait_until
from torch.utils import data

import mdpipe as ds
from mdpipe.torch import DataLoader

pytestmark = pytest.mark.slow


class Holder(Rows):
    def __init__(self):
        super().__init__(size=12)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return torch.tensor([*draws(index)[1:], self.rng.random()], dtype=torch.float64)


def two_epochs(dataset, **arguments):
    torch.manual_seed(3)
    loader = DataLoader(dataset, 4, **arguments)
    return torch.cat([*loader, *loader])


def test_every_row_draws_afresh_and_alike_at_any_pool_size():
    drawn = two_epochs(Holder(), num_workers=1)
    assert len(drawn.unique()) == drawn.numel() == 2 * 12 * 4
    assert torch.equal(drawn, two_epochs(Holder(), num_workers=3))
    with debug_mode():
        assert torch.equal(drawn, two_epochs(Holder(), num_workers=3))
    assert data.get_worker_info() is None
    kept = two_epochs(Holder(), num_workers=2, persistent_workers=True)
    assert len(kept.unique()) == kept.numel()


def test_torchvision_transforms_draw_afresh_for_each_row():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    transform = v2.Compose([v2.ToPILImage(), v2.RandomRotation(90), v2.ColorJitter(0.9, 0.9), v2.ToImage()])
    picture = torch.randint(256, (3, 96, 96), dtype=torch.uint8)
    drawn = two_epochs(Rows(lambda _: transform(picture), 12), num_workers=2)
    assert len(drawn.unique(dim=0)) == 24
    assert torch.equal(drawn, two_epochs(Rows(lambda _: transform(picture), 12), num_workers=3))


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("kind", [Rows, Shares])
def test_albumentations_transforms_draw_afresh_for_each_row(kind, seed, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    albumentations = pytest.importorskip("albumentations")
    steps = [albumentations.Rotate(90, p=1), albumentations.RandomBrightnessContrast(p=1)]
    transform = albumentations.Compose(steps, seed=seed)
    picture = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    dataset = kind(lambda _: transform(image=picture)["image"], 6)
    drawn = two_epochs(dataset, num_workers=2)
    assert len(drawn.unique(dim=0)) == len(drawn) >= 12
    assert torch.equal(drawn, two_epochs(dataset, num_workers=2))


def in_shared_memory(tensor):
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if "mdpipe-" in line]
    return any(int(low, 16) <= tensor.data_ptr() < int(high, 16) for low, high in ranges)


@pytest.mark.parametrize("collate_fn", [None, torch.stack])
def test_large_tensors_come_in_place_and_held_ones_stay_intact(collate_fn):
    loader = DataLoader(Rows(image, 400), 4, num_workers=2, collate_fn=collate_fn)
    assert all(in_shared_memory(batch) for batch in loader)
    held = [batch.add_(1)[2] for batch in loader]
    assert in_shared_memory(held[0])
    assert not in_shared_memory(held[-1])
    assert sum(1 for _ in loader) == 100
    loader.close()
    assert all(torch.equal(row, image(4 * step + 2) + 1) for step, row in enumerate(held))


def test_a_dataset_that_keeps_its_samples_never_sees_the_slot():
    cache = {i: {"x": [image(i)]} for i in range(40)}
    loader = DataLoader(Rows(cache.get, 40), 4, num_workers=1, persistent_workers=True)
    for _ in range(3):
        for step, batch in enumerate(loader):
            assert torch.equal(batch["x"][0][1], image(4 * step + 1))
            batch["x"][0].zero_()


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_see_the_dataset_anew_unless_they_persist(persistent):
    dataset = Rows(lambda i: (dataset.epoch, os.getpid()), 4)
    loader = DataLoader(dataset, 4, num_workers=1, persistent_workers=persistent)
    seen = []
    for dataset.epoch in range(3):
        seen += [(epochs[0].item(), pids[0].item(), loader.stats().supervisor_pid) for epochs, pids in loader]
    epochs, pids, supervisors = zip(*seen)
    assert epochs == ((0, 0, 0) if persistent else (0, 1, 2))
    wait_until(lambda: [alive(each) for each in pids] == [persistent, persistent, True])
    assert len(set(supervisors)) == 1
    assert loader.stats().steps == 3
    assert "DataLoaderOp" in loader.stats().ops[0].name


class Missing(KeyError):
    pass


@pytest.mark.parametrize("error", [Missing("five"), FileNotFoundError(2, "gone", "5.png"), AssertionError()])
def test_an_error_keeps_its_type_names_the_row_and_ends_only_its_batch(error):
    def make(i):
        if i == 5:
            raise error
        return i

    batches = iter(DataLoader(Rows(make, 8), 2, num_workers=2))
    assert values([next(batches), next(batches)]) == [[0, 1], [2, 3]]
    with pytest.raises(type(error), match=r"DataLoaderOp.* on row 5(.|\n)*raise error") as caught:
        next(batches)
    assert isinstance(caught.value, ds.PipelineError)
    assert getattr(caught.value, "errno", None) == getattr(error, "errno", None)
    assert pickle.loads(pickle.dumps(caught.value)).row == 5
    assert values(batches) == [[6, 7]]


def test_errors_in_collation_streams_and_worker_init_fn():
    with pytest.raises(RuntimeError, match=r"equal size.*batch of \[0, 1\]"):
        list(DataLoader(Rows(lambda i: image(i)[: 3 - i]), 2, num_workers=1))
    batches = iter(DataLoader(Shares(lambda i: 1 // (3 - i)), 2, num_workers=1))
    next(batches)
    with pytest.raises(ZeroDivisionError, match="on row 3"):
        next(batches)
    with pytest.raises(IndexError, match="DataLoaderOp"):
        list(DataLoader(Rows(), num_workers=1, worker_init_fn=[].__getitem__))


@pytest.mark.parametrize("kind", [Rows, Shares])
def test_a_killed_worker_or_template_changes_nothing(kind):
    def read(victims):
        torch.manual_seed(0)
        loader = DataLoader(kind(lambda i: (draws(i), image(i)), 600), 8, num_workers=2)
        seen = []
        for step, batch in enumerate(loader):
            seen.append(exact(batch[0]))
            if step in victims:
                os.kill(victims[step](loader.stats().ops[-1].pids[0]), signal.SIGKILL)
        return seen

    def template(worker):
        return pytest.importorskip("psutil").Process(worker).ppid()

    assert read({5: int, 41: template}) == read({})


def gated(gate, slow=2):
    def make(i):
        wait_until(lambda: i != slow or gate.exists(), timeout_s=60)
        return i

    return make


def test_a_timeout_loses_nothing(tmp_path):
    loader = DataLoader(Rows(gated(tmp_path / "open"), 4), num_workers=1, batch_size=4, timeout=0.3)
    batches = iter(loader)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.3 seconds"):
        next(batches)
    (tmp_path / "open").touch()
    batches._timeout = 60
    assert values(batches) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("dataset", [lambda make: Rows(make, 28), Shares])
def test_out_of_order_a_slow_batch_holds_up_no_other_and_resume_misses_none(dataset, tmp_path):
    def make_loader():
        return DataLoader(dataset(gated(tmp_path / "open", 0)), None, num_workers=2, in_order=False)

    loader = make_loader()
    batches = iter(loader)
    first = [next(batches) for _ in range(5)]
    assert 0 not in first
    state = loader.state_dict()
    (tmp_path / "open").touch()
    resumed = make_loader()
    resumed.load_state_dict(state)
    rest = sorted(batches)
    assert sorted(resumed) == rest
    assert len({*first, *rest}) == len(rest) + 5 == 28


@pytest.mark.parametrize("dataset", [Rows(size=9), Whole()])
def test_iterators_of_one_loader_do_not_disturb_each_other(dataset):
    loader = DataLoader(dataset, 3, num_workers=1)
    older = iter(loader)
    first = next(older)
    whole = values(loader)
    assert values([first, *older]) == whole
    assert whole[:2] == [[0, 1, 2], [3, 4, 5]]


def test_auto_grows_the_pool_of_a_dataset_that_waits_and_a_number_stays():
    waits = Rows(lambda i: time.sleep(0.02) or i, 10**6)
    fixed, tuned = DataLoader(waits, 2, num_workers=2), DataLoader(waits, 2, num_workers="auto")
    assert tuned.num_workers == "auto" and tuned.num_workers > 0
    for step, _ in enumerate(fixed):
        if step == 40:
            break
    assert fixed.stats().ops[0].num_parallel_workers == 2
    fixed.close()
    for step, batch in enumerate(tuned):
        assert batch.tolist() == [2 * step, 2 * step + 1]
        # Asking at every step would make this loop the bottleneck.
        if step % 20 == 0 and tuned.stats().ops[0].num_parallel_workers > 4:
            break
    assert "DataLoaderOp" in tuned.explain()


class Declared(Shares):
    shards_by_worker = True


class SeedsByWorker(Whole):
    def __iter__(self):
        info = data.get_worker_info()
        np.random.seed(info.num_workers + info.id)
        return super().__iter__()


def auto_pool(dataset, **arguments):
    """The rows, and the number of workers that gave them."""
    ds.config.set_cpu_budget(min(2, len(os.sched_getaffinity(0))))
    loader = DataLoader(dataset, None, num_workers="auto", **arguments)
    return list(loader), len(loader.stats().ops)


def test_auto_keeps_a_stream_whole_and_says_why(caplog):
    caplog.set_level(logging.INFO, "mdpipe")
    seeds = {"worker_init_fn": lambda worker: np.random.seed(data.get_worker_info().num_workers + worker)}
    assert auto_pool(Whole(), **seeds) == auto_pool(SeedsByWorker()) == (list(range(10)), 1)
    assert "Whole keeps a fixed pool of 1" in caplog.text and "shards_by_worker" in caplog.text
    shared, workers = auto_pool(Declared())
    assert workers == ds.config.get_cpu_budget()
    assert shared == list(data.DataLoader(Shares(), None, num_workers=workers))
    assert f"Declared keeps a fixed pool of {workers}" in caplog.text


def test_auto_knows_when_a_webdataset_shares_out_its_shards(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=3, verbose=0) as writer:
        for row in range(9):
            writer.write({"__key__": str(row), "cls": row})

    def read(shards=3, change=lambda dataset: dataset, **options):
        urls = [str(tmp_path / f"{shard}.tar") for shard in range(shards)]
        rows, workers = auto_pool(change(webdataset.WebDataset(urls, shardshuffle=3, **options)))
        return sorted(int(row["cls"]) for row in rows), workers

    assert read() == (list(range(9)), ds.config.get_cpu_budget())
    assert read(workersplitter=None) == (list(range(9)), 1)
    assert read(shards=1) == ([0, 1, 2], 1)
    assert read(change=lambda dataset: dataset.with_epoch(9)) == (list(range(9)), 1)


def test_auto_knows_that_a_hugging_face_stream_shares_out_its_shards():
    stream = pytest.importorskip("datasets").Dataset.from_dict({"x": range(12)}).to_iterable_dataset(3)
    rows, workers = auto_pool(stream)
    assert (sorted(row["x"] for row in rows), workers) == (list(range(12)), ds.config.get_cpu_budget())


class Curriculum:
    level = 0

    def __iter__(self):
        return (self.level for _ in range(400))


def stale_batches(dataset, sampler):
    batches = iter(DataLoader(dataset, 2, sampler=sampler, num_workers=2))
    for _ in range(60):
        next(batches)
    sampler.level = 1
    return sum(0 in batch for batch in batches)


def test_a_sampler_that_changes_its_rule_is_read_about_as_far_ahead_as_in_torch():
    assert stale_batches(Rows(), Curriculum()) <= 16


def test_a_slow_batch_does_not_let_the_sampler_run_ahead(tmp_path):
    sampler = Curriculum()
    drawn = (number for number, _ in enumerate(sampler))
    batches = iter(DataLoader(Rows(gated(tmp_path / "open", 0)), sampler=drawn, num_workers=2, timeout=2))
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    (tmp_path / "open").touch()
    assert next(drawn, 400) <= 16


def test_a_subclass_that_asks_for_an_iterator_gets_mdpipes():
    class Restarts(DataLoader):
        made = 0

        def _get_iterator(self):
            self.made += 1
            return super()._get_iterator()

    loader = Restarts(Rows(pid, 4), 4, num_workers=1)
    for start in (loader._get_iterator, loader.__iter__):
        batches = start()
        assert next(batches)[0].item() in loader.stats().ops[0].pids
    assert loader.made == 2
    batches._shutdown_workers()
    assert not leftovers()


def test_the_seed_of_a_row_fits_a_tensor():
    seeds = torch.cat(list(DataLoader(Rows(lambda _: torch.initial_seed(), 80), 2, num_workers=1)))
    assert seeds.dtype == torch.int64 and len(seeds.unique()) == 40


def test_a_dropped_loader_leaves_nothing_without_a_collection():
    gc.disable()
    try:
        loader = DataLoader(Rows(pid), num_workers=2, persistent_workers=True)
        worker = next(iter(loader)).item()
        assert len(copy.deepcopy(loader)) == len(pickle.loads(pickle.dumps(loader))) == 23
        del loader
        assert not leftovers() and not alive(worker)
    finally:
        gc.enable()


def test_memory_shared_with_the_trainer_reaches_persistent_workers():
    level = multiprocessing.RawValue("i", 1)
    loader = DataLoader(Rows(lambda _: level.value, 2), 2, num_workers=1, persistent_workers=True)
    before = values(loader)
    level.value = 2
    assert (before, values(loader)) == ([[1, 1]], [[2, 2]])


class Pinnable:
    def __init__(self, samples):
        self.samples, self.thread = samples, None

    def pin_memory(self):
        self.thread, self.threads = threading.current_thread().name, torch.get_num_threads()
        return self


def test_pinning_runs_on_a_thread_and_leaves_the_position_alone():
    """With a stand-in for pinned memory, which needs a GPU."""
    loader = DataLoader(Rows(size=40), 2, num_workers=2, collate_fn=Pinnable, pin_memory=True)
    with (
        pytest.warns(UserWarning, match="no accelerator")
        if not torch.cuda.is_available()
        else debug_mode(False)
    ):
        batches = iter(loader)
    batches._pin_memory, threads = True, torch.get_num_threads()
    for step, batch in enumerate(batches):
        assert batch.samples == [2 * step, 2 * step + 1]
        assert batch.thread.startswith("mdpipe-pin") and batch.threads == 1
        assert loader.state_dict()["position"]["batches"] == step + 1
    assert (step, torch.get_num_threads()) == (19, threads)


def test_a_script_trains_with_one_import_changed(tmp_path):
    status, out, err = run_script(
        tmp_path,
        """
        import collections, torch
        from mdpipe.torch import DataLoader

        Pair = collections.namedtuple("Pair", "x y")
        torch.manual_seed(0)
        torch.randn(512, 512) @ torch.randn(512, 512)  # OpenMP's threads exist before the fork

        class Noisy(torch.utils.data.Dataset):
            def __len__(self):
                return 512

            def __getitem__(self, i):
                return Pair((torch.randn(64, 64) @ torch.eye(64))[0, :8] + i % 2, i % 2)

        model = torch.nn.Linear(8, 2)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        loader = DataLoader(Noisy(), 32, shuffle=True, num_workers=2)
        for epoch in range(2):
            for batch in loader:
                assert type(batch) is Pair
                optimiser.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(batch.x), batch.y)
                loss.backward()
                optimiser.step()
                print(loss.item())
        """,
    )
    losses = [float(line) for line in out.split()]
    assert (status, err, len(losses)) == (0, "", 32)
    assert sum(losses[-4:]) < 0.7 * sum(losses[:4])
