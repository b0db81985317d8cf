"""webdataset and LitData. Each worker makes whole batches, in memory that the trainer maps."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .. import rows, work
from ..catalogue import BATCH_SIZE, Job


def _images(samples: list[dict[str, Any]]) -> tuple[Any, ...]:
    import simplejpeg

    shape = (len(samples), 3, work.SIDE, work.SIDE)
    images = torch.empty(0).set_(torch.UntypedStorage._new_shared(4 * math.prod(shape))).view(shape)
    for sample, out in zip(samples, images.numpy()):
        rows.augment_photo(simplejpeg.decode_jpeg(sample["jpg"]), out)
    return images, np.array([int(sample["cls"]) for sample in samples])


def _records(samples: list[dict[str, Any]]) -> tuple[Any, ...]:
    data = np.frombuffer(b"".join(sample["bin"] for sample in samples), np.uint8)
    return np.array([int(sample["cls"]) for sample in samples]), data.reshape(len(samples), -1)


def _unchanged(batch: Any) -> Any:
    return batch


def _with_torchvision(samples: Any) -> Any:
    """As in webdataset's own examples."""
    from torch.utils.data import default_collate
    from torchvision import transforms

    steps = [
        transforms.RandomResizedCrop(work.SIDE, work.CROP_AREA, work.CROP_RATIO),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(*(np.divide(each, 255).tolist() for each in (work.JPEG_MEAN, work.JPEG_STD))),
    ]
    pairs = samples.decode("pil").to_tuple("jpg", "cls").map_tuple(transforms.Compose(steps), None)
    return pairs.batched(BATCH_SIZE, default_collate, partial=False)


def _webdataset(job: Job) -> Any:
    import webdataset

    samples = webdataset.WebDataset(job.folder, shardshuffle=100).shuffle(1000).repeat()
    if job.built_in:
        data = _with_torchvision(samples)
    else:
        data = samples.batched(BATCH_SIZE, _images if job.pipeline == "jpeg" else _records, partial=False)
    return torch.utils.data.DataLoader(data, None, num_workers=job.workers, collate_fn=_unchanged)


def _litdata(job: Job, cache: str) -> Any:
    import litdata

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # for the store on loopback
    # Its disk cache has the default size, and so holds all the data. With 1 GB, eight workers stall.
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    data = litdata.StreamingDataset(job.folder, cache, shuffle=True, storage_options=options)
    return litdata.StreamingDataLoader(
        data, batch_size=BATCH_SIZE, num_workers=job.workers, collate_fn=_images, drop_last=True
    )


def batches(job: Job) -> Iterator[work.Batch]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        loader = _litdata(job, cache) if job.folder.startswith("s3://") else _webdataset(job)
        while True:
            for batch in loader:
                yield tuple(map(np.asarray, batch))
