"""Who holds each slot of a pipeline's rings. Only the supervisor writes here, so no lock is shared.

A slot is in one of three states:

- in use: a task writes it, or a chunk that has not been delivered refers to it (`refs`);
- leased: only delivered batches refer to it. It is the trainer's, and outside the budget;
- free: it waits, warm, in its ring. Only a free slot is ever punched.
"""

from __future__ import annotations

import mmap
from collections import defaultdict

from mdpipe._shm import segment

Extent = tuple[int, int]

_SMALLEST_BYTES = max(16 << 10, mmap.PAGESIZE)


def slot_size(nbytes: int) -> int:
    """Rounded up by an eighth at most, so that similar chunks share slots."""
    step = max(_SMALLEST_BYTES, 1 << max(nbytes.bit_length() - 4, 0))
    return max(1, -(-nbytes // step)) * step


class Ring:
    def __init__(self) -> None:
        self.free: list[Slot] = []  # the warmest last
        self.slots = 0  # in use or free
        self.nbytes = 0  # of those
        self.shrink_to: int | None = None  # slots beyond this count are punched as they come free
        self.unused = 0  # the fewest free slots since the last `trim_unused`


class Slot:
    __slots__ = ("extent", "leases", "refs", "ring", "size")

    def __init__(self, extent: Extent, ring: Ring) -> None:
        self.extent = extent
        self.size = extent[1]
        self.ring = ring
        self.refs = 0
        self.leases = 0


class Ledger:
    def __init__(self, fd: int, rings: int, portable: bool) -> None:
        self.rings = [Ring() for _ in range(rings)]
        self.slots: dict[Extent, Slot] = {}
        self.nbytes = 0  # in use or free
        self.used_bytes = 0
        self._fd = fd
        self._portable = portable
        self._end = segment.STATUS_TABLE_BYTES
        self._holes: dict[int, list[int]] = defaultdict(list)  # offsets of punched slots, by size

    def acquire(self, ring: Ring, nbytes: int, limit: int, firm_limit: int) -> Extent | None:
        """A slot with one reference, or None if slots in use would pass `firm_limit`.

        Free slots are punched to keep the total within `limit`.
        """
        free = ring.free
        for at in range(len(free) - 1, -1, -1):
            if nbytes <= free[at].size <= firm_limit - self.used_bytes:
                slot = free.pop(at)
                ring.unused = min(ring.unused, len(free))
                break
        else:
            size = slot_size(nbytes)
            if self.used_bytes + size > firm_limit:
                return None
            if free:
                self._punch(free.pop(0))  # the wrong size: the new slot takes its place
            self.trim(limit - size)
            slot = self._create(ring, size)
        slot.refs = 1
        self.used_bytes += slot.size
        return slot.extent

    def hold(self, extents: tuple[Extent, ...]) -> None:
        """Add a reference to slots that are in use."""
        for extent in extents:
            self.slots[extent].refs += 1

    def release(self, extents: tuple[Extent, ...] | list[Extent]) -> None:
        for extent in extents:
            slot = self.slots[extent]
            slot.refs -= 1
            if not slot.refs:
                self.used_bytes -= slot.size
                if slot.leases:
                    self._count(slot, -1)
                else:
                    self._shelve(slot)

    def lease(self, extents: tuple[Extent, ...]) -> None:
        for extent in extents:
            self.slots[extent].leases += 1

    def end_lease(self, extents: tuple[Extent, ...], limit: int) -> None:
        for extent in extents:
            slot = self.slots[extent]
            slot.leases -= 1
            if not slot.leases and not slot.refs:
                self._count(slot, 1)
                self._shelve(slot)
        if self.nbytes > limit:
            self.trim(limit)

    def shrink(self, ring: Ring, slots: int) -> None:
        while ring.free and ring.slots > slots:
            self._punch(ring.free.pop(0))
        ring.shrink_to = slots if ring.slots > slots else None

    def trim(self, limit: int) -> None:
        for ring in self.rings:
            while ring.free and self.nbytes > limit:
                self._punch(ring.free.pop(0))

    def trim_unused(self) -> None:
        """Punch the slots that stayed free all the time since the last call."""
        for ring in self.rings:
            for _ in range(min(ring.unused, len(ring.free))):
                self._punch(ring.free.pop(0))
            ring.unused = len(ring.free)

    def punch_unleased(self) -> None:
        """At the end: a held batch or a fork of the trainer keeps the segment, but not all of its pages."""
        for slot in self.slots.values():
            if not slot.leases:
                segment.punch(self._fd, *slot.extent)

    def _create(self, ring: Ring, size: int) -> Slot:
        holes = self._holes[size]
        offset = holes[-1] if holes else self._end
        segment.reserve(self._fd, offset, size, self._portable)
        if holes:
            holes.pop()
        else:
            self._end += size
        slot = self.slots[offset, size] = Slot((offset, size), ring)
        self._count(slot, 1)
        return slot

    def _count(self, slot: Slot, sign: int) -> None:
        slot.ring.slots += sign
        slot.ring.nbytes += sign * slot.size
        self.nbytes += sign * slot.size

    def _shelve(self, slot: Slot) -> None:
        ring = slot.ring
        ring.free.append(slot)
        if ring.shrink_to is not None:
            self.shrink(ring, ring.shrink_to)

    def _punch(self, slot: Slot) -> None:
        segment.punch(self._fd, *slot.extent)
        self._count(slot, -1)
        del self.slots[slot.extent]
        self._holes[slot.size].append(slot.extent[0])
