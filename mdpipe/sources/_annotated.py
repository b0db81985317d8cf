"""The sources of images with boxes, masks, keypoints or captions."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from mdpipe._readers import coco, voc
from mdpipe._readers.files import Path, StorageOptions, locate
from mdpipe._util.checks import check_bool, check_choice, check_int
from mdpipe.dataset._cache import DatasetCache
from mdpipe.sources._arguments import refuse
from mdpipe.sources._base import IndexedSource


class CocoDataset(IndexedSource):
    """The images in `dataset_dir` that COCO's JSON file annotates. The columns after `image` follow `task`:

    "Detection" gives `bbox` (float32, N x 4: x, y, width, height), `category_id` and `iscrowd` (uint32,
    N x 1). "Panoptic" adds `area`. "Stuff" gives `segmentation` and `iscrowd`, "Keypoint" `keypoints` and
    `num_keypoints`, and "Captioning" `captions`. `image` is the file's bytes or, with `decode`, RGB pixels.
    `extra_metadata` adds `_meta-filename`, which shows once it is renamed.
    Rows are shuffled afresh each epoch unless `shuffle=False` or a `sampler` is given.
    """

    _reader: coco.CocoReader

    def __init__(
        self,
        dataset_dir: Path,
        annotation_file: Path,
        task: str = "Detection",
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        decode: bool = False,
        sampler: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        cache: DatasetCache | None = None,
        extra_metadata: bool = False,
        decrypt: None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        refuse(decrypt=decrypt)
        self._cache = cache
        self._task = check_choice("task", task, coco.TASKS)
        root = locate("dataset_dir", dataset_dir, storage_options)
        file = locate("annotation_file", annotation_file, storage_options)
        if not root.remote and not root.is_folder():
            raise ValueError(f"dataset_dir is not a folder: {root.path}")
        if not file.remote and not file.is_file():
            raise ValueError(f"annotation_file is not a file: {file.path}")
        options = check_bool("decode", decode), check_bool("extra_metadata", extra_metadata)
        reader = coco.CocoReader(root, file, task, *options)
        super().__init__(
            reader, "CocoOp", num_samples, num_parallel_workers, shuffle, sampler, num_shards, shard_id
        )

    def get_class_indexing(self) -> dict[str, Any]:
        """Return `[id]` for each category's name, or `[id, isthing]` for the task "Panoptic"."""
        if self._task not in ("Detection", "Panoptic"):
            raise NotImplementedError(f"the task {self._task} has no categories; Detection and Panoptic do")
        return copy.deepcopy(self._reader.classes)


class VOCDataset(IndexedSource):
    """The images of a Pascal VOC folder that `ImageSets` lists for `usage`.

    "Segmentation" gives `image` and `target`: the files' bytes or, with `decode`, RGB pixels.
    "Detection" gives `image`, `bbox` (float32, N x 4: x, y, width, height), and `label`, `difficult` and
    `truncate` (uint32, N x 1). Labels number the sorted names that occur; `class_indexing` selects names and
    gives their labels.
    `extra_metadata` adds `_meta-filename`, which shows once it is renamed.
    Rows are shuffled afresh each epoch unless `shuffle=False` or a `sampler` is given.
    """

    _reader: voc.VocReader

    def __init__(
        self,
        dataset_dir: Path,
        task: str = "Segmentation",
        usage: str = "train",
        class_indexing: Mapping[str, int] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        decode: bool = False,
        sampler: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        cache: DatasetCache | None = None,
        extra_metadata: bool = False,
        decrypt: None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        refuse(decrypt=decrypt)
        self._cache = cache
        self._task = check_choice("task", task, voc.TASKS)
        if not isinstance(usage, str):
            raise TypeError(f"usage must name a list in ImageSets, such as 'train', not {usage!r}")
        if (classes := class_indexing) is not None:
            if task != "Detection":
                raise ValueError("class_indexing is only for the task Detection")
            if not isinstance(classes, Mapping) or not all(isinstance(name, str) for name in classes):
                raise TypeError(f"class_indexing must be a dict from name to label, not {classes!r}")
            classes = {name: check_int(f"class_indexing[{name!r}]", classes[name]) for name in classes}
        options = check_bool("decode", decode), check_bool("extra_metadata", extra_metadata)
        root = locate("dataset_dir", dataset_dir, storage_options)
        reader = voc.VocReader(root, task, usage, classes, *options)
        super().__init__(
            reader, "VOCOp", num_samples, num_parallel_workers, shuffle, sampler, num_shards, shard_id
        )

    def get_class_indexing(self) -> dict[str, int]:
        """Return the label of each class, for the task "Detection"."""
        if self._task != "Detection":
            raise NotImplementedError("the task Segmentation has no list of classes; Detection does")
        return dict(self._reader.classes)
