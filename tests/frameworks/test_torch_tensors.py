"""Any dataset as torch tensors, and everything that needs a GPU."""

import json

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from loader_cases import Rows, image
from support import numbers

import mdpipe as ds
from mdpipe.torch import DataLoader, tensors

pytestmark = pytest.mark.slow
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")


def mixed():
    def rows():
        for i in range(6):
            yield np.full((200, 200), i, np.float32), f"row {i}", {"n": np.arange(i, dtype=">i4")}

    return ds.GeneratorDataset(rows, ["image", "name", "extra"])


def test_arrays_become_tensors_that_can_be_held(backend):
    with tensors(mixed(), as_dict=True) as items:
        held = list(items)
    assert len(held) == 6
    for i, item in enumerate(held):
        assert torch.equal(item["image"], torch.full((200, 200), float(i)))
        assert (item["name"], item["extra"]["n"].tolist()) == (f"row {i}", list(range(i)))


def test_prefetch_goes_to_the_device():
    ds.config.set_debug_mode(True)
    batches = tensors(numbers(10).batch(2), "meta", prefetch=2)
    assert next(iter(batches))[0].is_meta
    assert (batches.stats().steps, len(batches)) == (3, 5)
    state = json.loads(json.dumps(batches.state_dict()))
    assert (state["iterator"]["step"], state["steps_after"]) == (1, 0)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="mdpipe dataset"):
        tensors([1, 2])
    with pytest.raises(ValueError, match="prefetch"):
        tensors(numbers(3), prefetch=-1)


@needs_gpu
def test_tensors_reach_the_gpu_intact_while_it_is_busy():
    dataset = numbers(256).map(lambda x: np.full((512, 512), x, np.float32)).batch(4)
    busy, sums = torch.eye(4096, device="cuda"), []
    with tensors(dataset, "cuda") as batches:
        for (batch,) in batches:
            busy = busy @ busy
            sums.append(batch.amax((1, 2)) + batch.amin((1, 2)))
    assert torch.cat(sums).tolist() == list(range(0, 512, 2))


@needs_gpu
@pytest.mark.parametrize("context", [None, "spawn"])
def test_a_loader_pins_its_batches_after_cuda_has_started(context):
    garbage = [torch.ones(8, device="cuda")]
    garbage.append(garbage)
    del garbage
    loader = DataLoader(Rows(image), 4, num_workers=2, pin_memory=True, multiprocessing_context=context)
    for _ in range(2):
        batches = list(loader)
        assert all(batch.is_pinned() for batch in batches)
        assert torch.equal(torch.cat(batches).cuda(), torch.stack([image(i) for i in range(23)]).cuda())
