"""Images with COCO's JSON annotations."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from mdpipe._readers.annotated import AnnotatedReader, Lines, Texts
from mdpipe._readers.files import Location

TASKS = {
    "Detection": ("bbox", "category_id", "iscrowd"),
    "Stuff": ("segmentation", "iscrowd"),
    "Keypoint": ("keypoints", "num_keypoints"),
    "Panoptic": ("bbox", "category_id", "iscrowd", "area"),
    "Captioning": ("caption",),
}
_KEPT = ("images", "annotations", "categories", "id", "image_id", "file_name", "name", "isthing")
_NUMBERS = {int, float, bool}


def _parse(file: Location, task: str) -> Any:
    # Dropping the other fields at once, polygons above all, saves most of the memory that parsing takes.
    kept = {*_KEPT, *TASKS[task], "segments_info", "counts"}
    data = file.read()
    try:
        return json.loads(data, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k in kept})
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _get(owner: Any, key: str, *kinds: type) -> Any:
    if not isinstance(owner, dict) or key not in owner:
        raise ValueError(f'"{key}" is missing')
    if kinds and type(owner[key]) not in kinds:
        raise ValueError(f'"{key}" is {owner[key]!r:.60}, not a {kinds[0].__name__}')
    return owner[key]


def _numbers(key: str, line: Any) -> list[float]:
    if type(line) is not list or not _NUMBERS.issuperset(map(type, line)):
        raise ValueError(f'"{key}" has {line!r:.60}, not a list of numbers')
    return line


def _lines(key: str, note: Any, task: str) -> list[Any]:
    """What one annotation adds to a column."""
    if key == "caption":
        return [_get(note, key, str)]
    if key == "segmentation":
        shapes = _get(note, key, list, dict)
        if isinstance(shapes, list):
            return [_numbers(key, polygon) for polygon in shapes]
        if isinstance(counts := _get(shapes, "counts"), str):
            raise ValueError('"counts" is compressed to a string; only a list of run lengths can be read')
        return [_numbers("counts", counts)]
    if key in ("bbox", "keypoints"):
        line = _numbers(key, _get(note, key))
        if key == "bbox" and len(line) != 4:
            raise ValueError(f'"bbox" has {len(line)} numbers, not 4')
        return [line]
    if key == "iscrowd" and task == "Detection" and key not in note:
        return [(0,)]
    if not 0 <= (value := _get(note, key, int, float, bool)) < 2**32:
        raise ValueError(f'"{key}" is {value}, which is no uint32')
    return [(int(value),)]


class CocoReader(AnnotatedReader):
    def __init__(self, root: Location, file: Location, task: str, decode: bool, with_names: bool) -> None:
        self.classes: dict[str, list[int]] = {}
        try:
            names, tables = self._tables(_parse(file, task), task)
            annotations: dict[str, Lines | Texts] = {}
            for key, column in zip(TASKS[task], zip(*tables)):
                if key == "caption":
                    annotations["captions"] = Texts(column)
                else:
                    are_floats = key in ("bbox", "keypoints", "segmentation")
                    annotations[key] = Lines(column, np.float32 if are_floats else np.uint32)
            super().__init__(root, names, ["image"], annotations, decode, with_names)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{file.path} cannot be read for the task {task}: {error}") from None

    def _tables(self, document: Any, task: str) -> tuple[list[str], list[list[list[Any]]]]:
        """The images that have annotations, and the lines of each one's columns."""
        keys, tables = TASKS[task], dict[str, list[list[Any]]]()
        images, notes = _get(document, "images", list), _get(document, "annotations", list)
        categories = _get(document, "categories", list) if "category_id" in keys else []
        part, place = "images", 0
        try:
            name_of, known = {}, set()
            for place, image in enumerate(images):  # noqa: B007
                name_of[_get(image, "id", int, str)] = _get(image, "file_name", str)
            part = "categories"
            for place, category in enumerate(categories):  # noqa: B007
                known.add(number := _get(category, "id", int))
                is_thing = [int(_get(category, "isthing", int, bool))] if task == "Panoptic" else []
                self.classes[_get(category, "name", str)] = [number, *is_thing]
            part = "annotations"
            for place, note in enumerate(notes):  # noqa: B007
                if (number := _get(note, "image_id", int, str)) not in name_of:
                    raise ValueError(f'no image has the id {number!r:.60} that its "image_id" gives')
                if (table := tables.get(name_of[number])) is None:
                    table = tables[name_of[number]] = [[] for _ in keys]
                for each in _get(note, "segments_info", list) if task == "Panoptic" else [note]:
                    for key, lines in zip(keys, table):
                        lines += _lines(key, each, task)
                    if "category_id" in keys and each["category_id"] not in known:
                        raise ValueError(f'no category has the id {each["category_id"]} of its "category_id"')
        except ValueError as error:
            raise ValueError(f'in item {place} of "{part}", {error}') from None
        names = [name for image in images if tables.get(name := image["file_name"], [[]])[0]]
        if not names:
            raise ValueError("no image has an annotation")
        return names, [tables[name] for name in names]

    def _paths(self, name: str) -> list[str]:
        return [name.lstrip("/")]

    def _shown(self, name: str) -> str:
        return name.partition(".")[0]
