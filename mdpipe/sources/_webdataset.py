"""The source that reads WebDataset's tar shards."""

from __future__ import annotations

from collections.abc import Sequence

from mdpipe._readers.files import Path, StorageOptions
from mdpipe._readers.folder import IMAGE_SUFFIXES
from mdpipe._readers.shard_lists import find_shards
from mdpipe._readers.webdataset import WebDatasetReader
from mdpipe._util.checks import check_bool
from mdpipe.dataset import Dataset
from mdpipe.sources._arguments import check_columns
from mdpipe.sources._base import Shuffle, SplitSource


class WebDataset(SplitSource):
    """Samples of tar shards, which may be compressed: the members `001.jpg` and `001.cls` make one row.

    Shards are given as a path or URL with braces, such as `train-{000..127}.tar`, a glob, a folder, a list
    of those, or the JSON file that wids makes. `columns` names fields; by default they are those of the
    first samples. It may also hold `__key__`, `__url__`, and choices such as "jpg;png", which gives a column
    `jpg`. A sample that lacks one is a bad row.

    `cls`, `txt`, `json` and `npy` are decoded. With `decode`, images become RGB pixels (height, width, 3).
    Anything else, pickles included, is bytes.
    """

    def __init__(
        self,
        dataset_files: Path | Sequence[Path],
        columns: str | Sequence[str] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | Shuffle = Shuffle.GLOBAL,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        decode: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        chosen, decode = check_columns("columns", columns), check_bool("decode", decode)
        files, counts = find_shards(dataset_files, storage_options)
        reader = WebDatasetReader(files, chosen, counts)
        super().__init__(
            reader, "WebDatasetOp", num_samples, num_parallel_workers, shuffle, num_shards, shard_id
        )
        if decode:
            self._decode_images(reader, num_parallel_workers)

    def _decode_images(self, reader: WebDatasetReader, workers: int | None) -> None:
        """In an op of its own, so that the shuffle holds files and not pixels."""
        from mdpipe.vision import Decode

        images = [name for name, fields in reader.fields.items() if f".{fields[0]}".endswith(IMAGE_SUFFIXES)]
        if not images:
            raise ValueError(
                f"decode=True needs a field such as jpg or png, and these are {list(reader.columns)}"
            )
        for name in images:
            self._node = Dataset(self._node).map(Decode(), name, num_parallel_workers=workers)._node
