"""The types and shapes of a TFRecord file's columns."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mdpipe._readers.example import Feature
from mdpipe._readers.files import Path, StorageOptions, locate
from mdpipe._readers.shapes import check_shape
from mdpipe._util.checks import check_int

_NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_TYPES = (*_NUMBERS.split(), "string")
_MAX_FILE_BYTES = 2**26


def _type_name(name: str, value: Any) -> str:
    from mdpipe.transforms._dtypes import check_dtype

    try:
        dtype = check_dtype(name, value)
        found = "string" if dtype.kind == "U" else dtype.name
    except TypeError:
        found = None
    if found not in _TYPES:
        raise TypeError(f"the type of column {name!r} must be one of {', '.join(_TYPES)}, not {value!r:.80}")
    return found


def _column(name: Any, kind: Any, shape: Any) -> dict[str, Any]:
    if not isinstance(name, str) or not name:
        raise TypeError(f"a column's name must be a string that is not empty, not {name!r:.80}")
    if shape is None:
        return {"name": name, "rank": 1, "type": _type_name(name, kind)}
    shape = list(check_shape(name, shape))
    return {"name": name, "rank": len(shape), "shape": shape, "type": _type_name(name, kind)}


class Schema:
    """The columns that `TFRecordDataset` reads: from MindSpore's JSON file, or added one by one."""

    __module__ = "mdpipe"

    def __init__(self, schema_file: Path | None = None, *, storage_options: StorageOptions = None) -> None:
        self._document: dict[str, Any] = {"columns": []}
        if schema_file is not None:
            file = locate("schema_file", schema_file, storage_options).file()
            try:
                if file.size > _MAX_FILE_BYTES:
                    raise ValueError(f"it is larger than {_MAX_FILE_BYTES >> 20} MiB")
                self.from_json(json.loads(file.read(0, file.size)))
            except (ValueError, TypeError, RecursionError) as error:
                raise ValueError(f"{file.path} cannot be read as a schema: {error}") from None

    def add_column(self, name: str, de_type: Any, shape: Sequence[int] | None = None) -> None:
        """`de_type` is a name such as "int32" or "string", or a NumPy or MindSpore dtype.

        One size of `shape` may be -1. `[]` is a scalar, and the default is a vector of any length.
        """
        column = _column(name, de_type, shape)
        if any(each["name"] == name for each in self._document["columns"]):
            raise ValueError(f"the schema has a column {name!r} already")
        self._document["columns"].append(column)

    def parse_columns(self, columns: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Replace the columns by a list of `{"name", "type", "shape"}`, or by a dict of such by name."""
        named = sorted(columns.items()) if isinstance(columns, Mapping) else None
        if named is None and not isinstance(columns, list | tuple):
            raise TypeError(f"the columns must be a list or a dict, not {columns!r:.80}")
        parsed = Schema()
        entries: list[tuple[Any, Any]] = named or [(None, each) for each in columns]
        for name, entry in entries:
            if not isinstance(entry, Mapping) or "type" not in entry:
                raise ValueError(f'each column must be a dict with a "type", unlike {entry!r:.80}')
            shape = entry.get("shape", [] if entry.get("rank") == 0 else None)
            parsed.add_column(entry.get("name", name), entry["type"], shape)
        self._document["columns"] = parsed._document["columns"]

    def from_json(self, json_obj: Mapping[str, Any]) -> None:
        """Replace everything by the content of a schema file: `columns` and, optionally, `numRows`."""
        if not isinstance(json_obj, Mapping) or "columns" not in json_obj:
            raise ValueError('a schema must be a dict with "columns"')
        rows = check_int("numRows", json_obj.get("numRows", 0), 0, 2**62)
        self.parse_columns(json_obj["columns"])
        kind = {"datasetType": str(json_obj["datasetType"])} if "datasetType" in json_obj else {}
        self._document = {"columns": self._document["columns"], **kind, **({"numRows": rows} if rows else {})}

    def to_json(self) -> str:
        """Return the text of a schema file."""
        return json.dumps(self._document, indent=2)

    def __str__(self) -> str:
        return self.to_json()

    @staticmethod
    def get_num_rows(schema: Schema | Path) -> int:
        """Return the `numRows` of a schema or of a schema file, or 0 if it has none."""
        return int((schema if isinstance(schema, Schema) else Schema(schema))._document.get("numRows", 0))

    def _features(self, names: Sequence[str] | None) -> list[Feature]:
        features = {
            each["name"]: Feature(
                each["name"], each["type"], tuple(each["shape"]) if "shape" in each else None
            )
            for each in self._document["columns"]
        }
        if not features:
            raise ValueError("the schema has no column")
        if missing := [name for name in names or () if name not in features]:
            raise ValueError(f"columns_list names {missing[0]!r}, and the schema has {list(features)}")
        return [features[name] for name in names or features]
