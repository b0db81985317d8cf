"""The tuner's cache of decoded images, for rows that come in a new order each epoch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mdpipe._tune.caching import Wish

from .parts import Op, Trainer


@dataclass
class Images:
    """Of the one op that decodes. Hits are spread evenly over a pass, and storing is free."""

    op: Op
    trainer: Trainer
    wish: Wish = Wish()  # noqa: RUF009
    room_bytes: int = 0
    stored: int = 0
    _done: int = 0  # rows, over all passes
    _earlier: int = 0  # images stored before this pass

    @property
    def rows(self) -> int:
        return (self.trainer.epoch_steps or 0) * self.trainer.batch

    @property
    def nbytes(self) -> int:
        return self.stored * self.op.image_bytes

    def follow(self, wish: Wish, room_bytes: int) -> None:
        self.wish, self.room_bytes = wish, max(0, room_bytes)
        self.stored = min(self.stored, self._most())
        self._earlier = min(self._earlier, self.stored)

    def passes(self) -> dict[str, Any]:
        begun = self._done // self.rows + 1
        more = begun < self.trainer.epochs if self.trainer.epochs else begun > 1
        return {"distinct_rows": self.rows, "passes": begun, "more_passes": more}

    def begin(self, rows: int) -> int:
        """A chunk's hits."""
        if self._done % self.rows < rows:
            self._earlier = self.stored
        self._done += rows
        hits = 0 if self.op.images_change else round(rows * min(1.0, self._earlier / self.rows))
        if self.wish.grows and self.passes()["more_passes"]:
            self.stored = min(self.stored + rows - hits, self._most())
        return hits

    def count(self, rows: int, hits: int, totals: dict[str, Any]) -> None:
        totals["cache_hits"] += hits
        totals["hit_s"] += hits * self.op.hit_s
        totals["decoded"] += rows - hits
        totals["decode_s"] += (rows - hits) * self.op.decode_s
        totals["decoded_bytes"] += (rows - hits) * self.op.image_bytes

    def _most(self) -> int:
        fit = min(self.wish.nbytes, self.room_bytes) // self.op.image_bytes
        return fit if self.op.images_change else min(fit, self.rows)
