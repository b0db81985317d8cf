"""An iterator that can be read only once, such as a generator object, made to give its rows in every pass."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from mdpipe._plan.errors import Fatal
from mdpipe._shm import objects

MAX_KEPT_BYTES = 128 << 20
_ENTRY_BYTES = 48  # of a bytes object and its place in a list


def is_one_shot(source: Any) -> bool:
    return isinstance(source, Iterator) and type(source).__module__ in ("builtins", "itertools")


class KeptRows:
    """The rows that the iterator has given. Copies of an op share them, as they share the iterator."""

    def __init__(self) -> None:
        self._rows: list[bytes] | None = []  # None: there were too many
        self._taken = 0
        self._nbytes = 0
        self._error: BaseException | None = None

    def read(self, items: Iterator[Any]) -> Iterator[Any]:
        for at in itertools.count():
            if at < self._taken:
                if self._rows is None:
                    raise Fatal(
                        f"its iterator is used up, and gave more than the {MAX_KEPT_BYTES >> 20} MiB that "
                        "are kept; pass a function that makes it, so that each epoch gets one"
                    )
                yield objects.load(self._rows[at])
                continue
            if self._error is not None:  # a generator that has raised would now seem to have ended
                raise self._error
            try:
                row = next(items)
                self._keep(row)
            except StopIteration:
                return
            except BaseException as error:
                self._error = error
                raise
            yield row

    def _keep(self, row: Any) -> None:
        if self._rows is not None:
            self._rows.append(objects.dump(row))
            self._nbytes += len(self._rows[-1]) + _ENTRY_BYTES
            if self._nbytes > MAX_KEPT_BYTES:
                self._rows = None
        self._taken += 1
