"""`concurrency` and `retries` in the DataLoader."""

import asyncio
import itertools
import time

import pytest

import mdpipe as ds

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

from mdpipe.torch import DataLoader  # noqa: E402


class Rows:
    def __init__(self, draw=lambda: int(ds.rng().integers(1000)), flaky=None):
        self.draw, self.flaky = draw, flaky

    def __len__(self):
        return 203

    def row(self, index):
        value = index * 1000 + self.draw()
        if self.flaky and index % 20 == 3 and not (marker := self.flaky / str(index)).exists():
            marker.touch()
            raise ConnectionError
        return torch.tensor([value])

    def __getitem__(self, index):
        time.sleep(index % 3 / 1000)
        return self.row(index)


class AsyncRows(Rows):
    async def __getitem__(self, index):
        await asyncio.sleep(index % 3 / 1000)
        return self.row(index)


def noisy(samples):
    return torch.stack(samples) + torch.randint(9, ())


def loader(dataset, **options):
    return DataLoader(
        dataset, 8, True, collate_fn=noisy, generator=torch.Generator().manual_seed(1), **options
    )


def batches(source):
    return [batch.tolist() for batch in source]


@pytest.mark.parametrize("draw", [None, lambda: int(torch.randint(1000, ()))], ids=["rng", "torch"])
@pytest.mark.parametrize(("kind", "concurrency"), [(Rows, None), (Rows, 20), (AsyncRows, None)])
def test_every_form_gives_the_plain_batches_through_errors_and_resume(kind, concurrency, draw, tmp_path):
    options = {"draw": draw} if draw else {}
    expected = batches(loader(Rows(**options), num_workers=2))
    first, second = (
        loader(kind(flaky=tmp_path, **options), concurrency=concurrency, retries=1) for _ in "ab"
    )
    assert first.num_workers == "auto"
    head = batches(itertools.islice(first, 7))
    assert sum(op.retries for op in first.stats().ops) > 0 or draw
    second.load_state_dict(first.state_dict())
    first.close()
    assert head + batches(second) == expected


def test_a_failed_batch_costs_no_other():
    class Fails(Rows):
        def __getitem__(self, index):
            return 1 // (index != 10) * index

    epoch = iter(DataLoader(Fails(), 8, concurrency=32))
    assert next(epoch).tolist() == list(range(8))
    with pytest.raises(ZeroDivisionError, match="row 10"):
        next(epoch)
    assert torch.cat(list(epoch)).tolist() == list(range(16, 203))


def test_what_cannot_overlap_is_refused():
    with pytest.raises(ValueError, match="need workers"):
        DataLoader(AsyncRows(), num_workers=0)
    with pytest.raises(ValueError, match="map-style"):
        DataLoader(torch.utils.data.ChainDataset([]), concurrency=2)
