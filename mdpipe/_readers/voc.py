"""Images with Pascal VOC's folders of masks and of XML annotations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from mdpipe._readers.annotated import AnnotatedReader, Lines, Texts
from mdpipe._readers.files import Location
from mdpipe._readers.overlap import each_of

TASKS = {"Segmentation": "Segmentation", "Detection": "Main"}  # and their folders in ImageSets


class _Object(NamedTuple):
    name: str
    box: list[float]
    difficult: int
    truncated: int


def _content(file: Location) -> bytes:
    try:
        return file.read()
    except FileNotFoundError:
        raise ValueError(f"{file.path} does not exist") from None


def _number(parent: ElementTree.Element, tag: str) -> float:
    text = (parent.findtext(tag) or "").strip()
    try:
        return float(text or 0)
    except ValueError:
        if tag in (
            "difficult",
            "truncated",
        ):  # Labelling tools write "Unspecified", which MindSpore takes for 0.
            return 0
        raise ValueError(f"<{tag}> holds {text!r:.60}, not a number") from None


def _object(element: ElementTree.Element) -> _Object:
    if (box := element.find("bndbox")) is None:
        raise ValueError("an <object> has no <bndbox>")
    left, top, right, bottom = corners = [_number(box, tag) for tag in ("xmin", "ymin", "xmax", "ymax")]
    if not (0 < left < right < 2**31 and 0 < top < bottom < 2**31):
        raise ValueError(
            f"the box {corners} must have 0 < xmin < xmax and 0 < ymin < ymax: VOC counts from 1"
        )
    flags = [_number(element, tag) for tag in ("difficult", "truncated")]
    if not all(0 <= flag < 2**32 for flag in flags):
        raise ValueError(f"<difficult> and <truncated> must be 0 or 1, not {flags}")
    left, top, right, bottom = np.array(corners, np.float32).tolist()
    return _Object(element.findtext("name") or "", [left, top, right - left, bottom - top], *map(int, flags))


def _objects(file: Location) -> list[_Object]:
    data = _content(file)
    try:
        if not (elements := ElementTree.fromstring(data.lstrip(b" \t\r\n")).findall("object")):
            raise ValueError("it has no <object>")
        return [_object(element) for element in elements]
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ValueError(f"{file.path} cannot be read: {error}") from None


class VocReader(AnnotatedReader):
    def __init__(
        self,
        root: Location,
        task: str,
        usage: str,
        classes: Mapping[str, int] | None,
        decode: bool,
        with_names: bool,
    ) -> None:
        listing = root / f"ImageSets/{TASKS[task]}/{usage}.txt"
        lines = _content(listing).decode("utf-8-sig", "surrogateescape").splitlines()
        if not (names := list(filter(None, map(str.strip, lines)))):
            raise ValueError(f"{listing.path} lists no image")
        self._has_masks = task == "Segmentation"
        self.classes = dict(classes or {})
        annotations: dict[str, Lines | Texts] = {}
        if not self._has_masks:
            found = each_of(_objects, [root / f"Annotations/{name}.xml" for name in names], root.remote)
            if not classes:
                seen = sorted({each.name for objects in found for each in objects} - {""})
                self.classes = {name: label for label, name in enumerate(seen)}
            found = [[each for each in objects if each.name in self.classes] for objects in found]
            names, found = [name for name, objects in zip(names, found) if objects], list(filter(None, found))
            if not names:
                raise ValueError(f"no image in {listing.path} has an object of {list(self.classes)}")
            annotations = {
                "bbox": Lines([[each.box for each in row] for row in found], np.float32),
                "label": Lines([[[self.classes[each.name]] for each in row] for row in found], np.uint32),
                "difficult": Lines([[[each.difficult] for each in row] for row in found], np.uint32),
                "truncate": Lines([[[each.truncated] for each in row] for row in found], np.uint32),
            }
        images = ["image", "target"] if self._has_masks else ["image"]
        super().__init__(root, names, images, annotations, decode, with_names)

    def _paths(self, name: str) -> list[str]:
        return [f"JPEGImages/{name}.jpg", *[f"SegmentationClass/{name}.png"] * self._has_masks]
