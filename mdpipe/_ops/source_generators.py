"""The random generators that a sequential source holds, which are part of its position."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mdpipe._seeding.generators import get_state, set_state, set_state_from_json, state_hash

_KEPT_PASSES = 8  # more than can be prefetched and then dropped


class SourceGenerators:
    """A pass that is run again must find them as it did the first time."""

    def __init__(self, generators: list[Any]) -> None:
        self.generators = generators
        self.behind = False  # this worker starts at a later pass, so they lack the draws of earlier ones
        self._hashes = [state_hash(state) for state in self._states()]
        self._used: set[int] = set()
        self._by_pass: dict[int, list[Any]] = {}
        self._at_start = self._states()

    def _states(self) -> list[Any]:
        return [get_state(each) for each in self.generators]

    def _set(self, states: list[Any]) -> None:
        for generator, state in zip(self.generators, states):
            set_state(generator, state)

    def begin_pass(self, key: int, later: bool, saved: str | None) -> None:
        """`saved` is what `save` gave during this pass, and `later` says that it is not the first."""
        self.behind = later and saved is None and not self._by_pass
        self._set(self._by_pass.pop(key, []))
        for number, state in json.loads(saved or "[]"):
            if number < len(self.generators):  # or the source has changed, and the replay's check will tell
                set_state_from_json(self.generators[number], state)
                self._used.add(number)
        self._by_pass[key] = self._at_start = self._states()
        if len(self._by_pass) > _KEPT_PASSES:
            del self._by_pass[next(iter(self._by_pass))]

    def used(self) -> list[int]:
        """The numbers of those that have moved. A source often reaches others, inside its libraries."""
        self._used.update(n for n, state in enumerate(self._states()) if state_hash(state) != self._hashes[n])
        return sorted(self._used)

    def save(self) -> str:
        """The states that the used ones had when this pass began, as JSON."""
        return json.dumps([(n, self._at_start[n]) for n in self.used()], default=lambda array: array.tolist())

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Put them back to the start of the pass, and afterwards to where they are now."""
        now = self._states()
        self._set(self._at_start)
        try:
            yield
        finally:
            self._set(now)
