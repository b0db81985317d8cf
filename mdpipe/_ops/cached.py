"""An op before a `cache()`. It works only on the rows that the store lacks.

The cache is no op of its own, so the plan, and with it every draw and saved state, is as it is with no cache.
The source looks its rows up, and passes on just the keys of those that it finds. A filter drops those that it
dropped before. The last op stores what it makes, and fills in the rest.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from mdpipe._ops import cache_rows as tags
from mdpipe._ops.batched_map import BatchedMapOp
from mdpipe._ops.cache import Cache
from mdpipe._ops.cache_remake import remake
from mdpipe._ops.cache_rows import Keys
from mdpipe._ops.cache_watch import Subtask, check_alone, watched
from mdpipe._ops.context import TaskContext
from mdpipe._ops.filter import FilterOp
from mdpipe._ops.indexed_source import IndexedOp
from mdpipe._ops.op import Op
from mdpipe._ops.rowwise import split_groups
from mdpipe._ops.split_source import SplitReaderOp
from mdpipe._plan.errors import Fatal
from mdpipe._plan.traits import Traits
from mdpipe._seeding.seeder import Seeder
from mdpipe._shm.columns import Dense
from mdpipe._shm.row_batch import RowBatch
from mdpipe._store.block import Row, Unstorable
from mdpipe._store.rows import KEPT, MISS, RowStore

_UNREAD = np.dtype([("mdpipe.fate", np.uint8)])  # of the columns of a split's rows that were not read
_LOOKUP_ROWS = 4096
_FIRST_FETCH_ROWS = 16


def _size(value: Any) -> int:
    return len(value) if isinstance(value, str | bytes) else int(getattr(value, "nbytes", 256))


class CachedOp(Op):
    def __init__(self, cache: Cache, place: int, claims: bool) -> None:
        """`place` is the op's in the cache's chain.

        One op `claims` the rows that this job will make. Those after it do so again, since another job takes
        over a row that waits too long between them.
        """
        self.op: Op = cache.chain[place].op
        self.worker_init, self.tolerates_connections = self.op.worker_init, self.op.tolerates_connections
        self._cache = cache
        self._stage = cache.chain[place].stage
        self._drops = KEPT + place if isinstance(self.op, FilterOp) else -1  # the fate of rows that end here
        self._place = place
        self._claims = claims
        self._is_last = self._stage == cache.last.stage
        self._is_unchecked = isinstance(self.op, BatchedMapOp)

    def traits(self) -> Traits:
        return self.op.traits()

    def user_code(self) -> list[Any]:
        return self.op.user_code()

    def locate(self, position: int, index: int) -> str | None:
        return self.op.locate(position, index)

    def prepare(self) -> None:
        if not self._place:
            self._cache.open()
        self.op.prepare()

    def start(self, worker: int, pool_size: int) -> None:
        vars(self).pop("_seeder", None)
        self._cache.started.add(self._stage)
        self.op.start(worker, pool_size)

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder(self.user_code())

    def run(self, task: TaskContext) -> None:
        store = self._cache.begin_task(task.spec.pass_id[0], task.host.plan.settings.debug)
        if isinstance(self.op, SplitReaderOp):
            self._read_splits(task, store)
        elif isinstance(self.op, IndexedOp):
            keys = self.op.keys_of(task)
            self._run_rows(
                task, store, self._looked_up(store, tags.tagged(keys, 0, self._cache.stamps(keys))), None
            )
        else:
            inputs, group = task.inputs[0], task.node.traits.group
            keys = self._looked_up(store, tags.keys_of(inputs))
            if group == 1 or not tags.fates_of(keys).any():
                self._run_rows(task, store, keys, inputs)
                return
            for number, rows in enumerate(split_groups(inputs, group)):
                self._run_rows(task, store, keys[number * group : (number + 1) * group], rows)
                if task.is_full():
                    return

    def _looked_up(self, store: RowStore, keys: Keys) -> Keys:
        """Each op asks again, since another worker or job may have stored a row meanwhile."""
        fates, stamps = tags.fates_of(keys), tags.stamps_of(keys)
        if (missing := fates == MISS).any():
            wanted, claims = (self._cache.ids(keys[missing]), stamps[missing]), self._cache.claims
            found = claims.take(store, *wanted) if claims and self._claims else store.find(*wanted)
            fates[missing] = np.where((found == KEPT) | (found >= KEPT + self._place), found, MISS)
        return tags.tagged(keys, fates, stamps)

    def _compute(self, task: TaskContext, store: RowStore, op: Op, given: Any) -> Subtask:
        def run(allocate: Any) -> Subtask:
            return Subtask(task, op, task.node, given, allocate).run()

        is_users = bool(self.user_code())
        with self._cache.computing(store, is_users, task.host.plan.settings.debug):
            done = watched(task, self._seeder, run) if is_users else run(task.allocate)
            if self._is_unchecked and done.row_batches and not done.bad and done.failure is None:
                rows = min(given[0].rows, done.row_batches[0].rows)
                if given[0].names and sum(each.rows for each in done.row_batches) > 1:
                    check_alone(task, op, given[0].slice(0, rows), done.row_batches[0])
                    self._is_unchecked = False
        task.bad += done.bad
        task.failure, task.function_s, task.caller = done.failure, done.function_s, done.caller
        return done

    def _run_rows(
        self, task: TaskContext, store: RowStore, keys: Keys, inputs: Sequence[RowBatch] | None
    ) -> None:
        """Do rows from the front. In a batched map, they are one group or all misses."""
        group, fetched = task.node.traits.group, list[Row]()
        if self._is_last:
            fetched, rows = self._fetch(task, store, keys, whole=group > 1)
            keys = keys[:rows]
        fates = tags.fates_of(keys)
        is_out, is_made = (fates != MISS) & (fates != self._drops), np.zeros(len(keys), bool)
        rows, made = len(keys), list[RowBatch]()
        if len(misses := np.flatnonzero(fates == MISS)):
            given = keys[misses] if inputs is None else list(tags.chosen(inputs, fates == MISS))
            done = self._compute(task, store, self.op, given)
            made, tried = done.row_batches, misses[: done.units * group]
            is_made[tried] = tags.survivors(keys[tried], tags.keys_of(made))
            lost = tried[~is_made[tried]]
            if done.bad and group == 1:  # a bad row must be its task's last
                rows, lost, failed = int(tried[-1]) + 1, lost[lost != tried[-1]], tried[-1:]
            else:
                failed = tried if done.bad else tried[:0]
                rows = int(misses[len(tried)]) if len(tried) < len(misses) else rows
            if self._drops > 0:
                store.mark(self._cache.ids(keys[lost]), self._drops, tags.stamps_of(keys[lost]))
            if len(failed) and self._cache.claims is not None:
                self._cache.claims.give_up(store, self._cache.ids(keys[failed]))
            if done.failure is not None and group > 1:
                is_out[int(lost[0]) if len(lost) else rows :] = False
                rows = rows if done.units else 0
            if self._is_last:
                made = self._keep(task, store, keys[is_made], made)
        is_out, is_made = (is_out | is_made)[:rows], is_made[:rows]
        self._publish(task, store, keys[:rows][is_out], is_made[is_out], made, fetched)
        if group > 1:
            counts = np.add.reduceat(is_out, np.arange(0, rows, group), dtype=int).tolist() if rows else []
            task.add(None, len(counts), counts)
        else:
            is_whole = is_out.all() and self._drops < 0 and not isinstance(self.op, BatchedMapOp)
            task.add(None, rows, None if is_whole else is_out.astype(int).tolist())

    def _publish(
        self,
        task: TaskContext,
        store: RowStore,
        keys: Keys,
        is_made: NDArray[np.bool_],
        made: Sequence[RowBatch],
        fetched: list[Row],
    ) -> None:
        if not len(keys):
            return
        if not self._is_last:
            row_batches = list(tags.with_blanks(keys, is_made, made))
        elif is_made.all():
            row_batches = list(tags.with_blanks(tags.tagged(keys), is_made, made))
        else:
            while True:
                kinds = iter(fetched), tags.rows_in(made)
                rows = [next(kinds[each]) for each in is_made.tolist()]
                row_batches = list(tags.assembled(tags.tagged(keys), rows, task.allocate))
                if store.file.generation() == self._generation:
                    break
                fetched, _ = self._fetch(task, store, keys, whole=True)  # they were dropped as we copied
        for row_batch in row_batches:
            task.add(row_batch, 0)

    def _fetch(self, task: TaskContext, store: RowStore, keys: Keys, whole: bool) -> tuple[list[Row], int]:
        """The stored rows among the first keys, as many as fit the task, and how many keys that covers."""
        self._generation = store.file.generation()
        kept, rows = np.flatnonzero(tags.fates_of(keys) == KEPT), list[Row]()
        room, count = task.spec.max_bytes - task.nbytes, len(kept) if whole else _FIRST_FETCH_ROWS
        while len(rows) < len(kept):
            own = keys[kept[len(rows) : len(rows) + count]]
            found = store.get(self._cache.ids(own), tags.stamps_of(own), copy=False)
            if lost := [at for at, row in enumerate(found) if row is None]:
                made = self._keep(task, store, own[lost], remake(task, self._cache, tags.tagged(own[lost])))
                for at, row in zip(lost, tags.rows_in(made)):
                    found[at] = row
            for row in cast(list[Row], found):
                if room <= 0 and rows and not whole:
                    return rows, int(kept[len(rows)])
                room -= 0 if whole else sum(map(_size, row[1]))
                rows.append(row)
            count *= 4
        return rows, len(keys)

    def _keep(
        self, task: TaskContext, store: RowStore, keys: Keys, made: Sequence[RowBatch]
    ) -> list[RowBatch]:
        """Store rows, and return them with just the columns that were stored."""
        cache, start, kept = self._cache, 0, []
        for row_batch in made:
            own, start = keys[start : start + row_batch.rows], start + row_batch.rows
            if cache.columns is not None and row_batch.names:
                row_batch = row_batch.edit(
                    tuple(name for name in row_batch.names if name in cache.columns) or row_batch.names, None
                )
            kept.append(row_batch)
            try:
                if row_batch.names and len(own) > store.put(
                    cache.ids(own), row_batch.names, row_batch.columns(), tags.stamps_of(own)
                ):
                    cache.report(store)
            except Unstorable as error:
                raise Fatal(
                    f"its {error}, and a cache in a folder stores no pickles. Return arrays, numbers, text, "
                    "bytes, or lists and dicts of them, or cache in memory"
                ) from None
        return kept

    @cached_property
    def _splits(self) -> Op:
        """The source, which opens a split only at the first row that the store lacks."""
        op: Any = copy.copy(self.op)
        read, cache = cast(SplitReaderOp, self.op).pieces, self._cache  # no cycle may hold the cache

        def read_lacking(reader: Any, split: int, skip: int) -> Iterator[Any]:
            first, stop = cache.firsts[split : split + 2].tolist()
            for start in range(first + skip, stop, _LOOKUP_ROWS):
                ids = np.arange(start, min(stop, start + _LOOKUP_ROWS))
                fates = cache.store.find(ids, np.zeros(len(ids), np.uint64))
                if found := len(fates) if fates.all() else int(fates.argmin()):
                    yield [fates[:found].view(_UNREAD)] * len(reader.columns)
                if found < len(fates):
                    yield from read(reader, split, start - first + found)
                    return

        if type(self.op) is SplitReaderOp:  # a shuffle's window is read whole, and looked up afterwards
            op.pieces = read_lacking
        return op  # type: ignore[no-any-return]

    def _read_splits(self, task: TaskContext, store: RowStore) -> None:
        done = self._compute(task, store, self._splits, None)
        for row_batch in done.row_batches:
            keys, first = row_batch.keys(), row_batch.columns()[0] if row_batch.names else None
            if is_unread := isinstance(first, Dense) and first.array.dtype == _UNREAD:
                keys = tags.tagged(keys, first.array.view(np.uint8))
            elif first is not None:
                keys = self._looked_up(store, keys)
            is_found = tags.fates_of(keys) != MISS
            if is_unread or (is_found.all() and not self._is_last):
                fetched = self._fetch(task, store, keys, whole=True)[0] if self._is_last else []
                self._publish(task, store, keys, ~is_found, [], fetched)
            elif self._is_last:
                self._keep(task, store, keys[~is_found], list(tags.chosen([row_batch], ~is_found)))
                task.add(row_batch, 0)
            else:
                task.add(tags.with_keys(row_batch, keys), 0)
        task.add(None, done.units, done.counts)
        task.needs, task.progress = done.needs, done.progress
