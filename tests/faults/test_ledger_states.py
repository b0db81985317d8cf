"""The ledger against a model of who holds what, on a real segment."""

import os
from collections import Counter
from itertools import pairwise

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from mdpipe._runtime.supervisor.ledger import Ledger, slot_size
from mdpipe._shm import segment

KIB = 1 << 10
rings = st.integers(0, 1)
limits = st.sampled_from([0, 64 * KIB, 256 * KIB, 1 << 30])
picks = st.integers(0, 100)


def one_of(counter, pick):
    return sorted(counter)[pick % len(counter)]


class LedgerModel(RuleBasedStateMachine):
    fd = None

    @initialize(portable=st.booleans())
    def open(self, portable):
        self.file = segment.create(portable)
        self.fd = self.file.fd
        self.ledger = Ledger(self.fd, 2, portable)
        self.refs, self.leases, self.contents = Counter(), Counter(), {}
        self.written = 0

    def teardown(self):
        if self.fd is not None:
            self.ledger.punch_unleased()
            self.check_contents(self.leases)
            self.file.close()

    def check_contents(self, extents):
        for offset, size in extents:
            assert os.pread(self.fd, size, offset) == self.contents[offset, size]

    @rule(
        ring=rings,
        nbytes=st.sampled_from([1, 16 * KIB, 20 * KIB, 100 * KIB, 300 * KIB]),
        soft=limits,
        firm=limits,
    )
    def acquire(self, ring, nbytes, soft, firm):
        used = self.ledger.used_bytes
        extent = self.ledger.acquire(self.ledger.rings[ring], nbytes, soft, firm)
        if extent is None:
            assert used + slot_size(nbytes) > firm
            return
        assert extent[1] >= nbytes and used + extent[1] <= firm
        assert extent not in self.refs and extent not in self.leases
        self.refs[extent] = 1
        self.written += 1
        self.contents[extent] = bytes([self.written % 255 + 1]) * extent[1]
        os.pwrite(self.fd, self.contents[extent], extent[0])

    @precondition(lambda self: self.refs)
    @rule(pick=picks, action=st.sampled_from(["hold", "lease", "release", "deliver"]))
    def use(self, pick, action):
        extent = one_of(self.refs, pick)
        if action == "hold":
            self.ledger.hold((extent,))
            self.refs[extent] += 1
        if action in ("lease", "deliver"):
            self.ledger.lease((extent,))
            self.leases[extent] += 1
        if action in ("release", "deliver"):
            self.ledger.release((extent,))
            self.refs -= Counter([extent])

    @precondition(lambda self: self.leases)
    @rule(pick=picks, limit=limits)
    def end_lease(self, pick, limit):
        extent = one_of(self.leases, pick)
        self.ledger.end_lease((extent,), limit)
        self.leases -= Counter([extent])
        assert self.ledger.nbytes <= max(limit, self.ledger.used_bytes)

    @rule(ring=rings, slots=st.integers(0, 3))
    def shrink(self, ring, slots):
        ring = self.ledger.rings[ring]
        self.ledger.shrink(ring, slots)
        assert ring.slots <= slots or not ring.free

    @rule(limit=limits)
    def trim(self, limit):
        self.ledger.trim(limit)
        assert self.ledger.nbytes <= max(limit, self.ledger.used_bytes)

    @rule(twice=st.booleans())
    def trim_unused(self, twice):
        for _ in range(1 + twice):
            self.ledger.trim_unused()
        assert not twice or self.ledger.nbytes == self.ledger.used_bytes

    @invariant()
    def what_is_held_stays_intact(self):
        self.check_contents(self.refs | self.leases)

    @invariant()
    def the_books_balance(self):
        ledger = self.ledger
        free = [slot.extent for ring in ledger.rings for slot in ring.free]
        extents = sorted([*free, *(self.refs | self.leases)])
        assert extents == sorted(ledger.slots)
        assert all(
            sum(one) <= other[0] for one, other in pairwise([(0, segment.STATUS_TABLE_BYTES), *extents])
        )
        assert ledger.used_bytes == sum(size for _, size in self.refs)
        assert ledger.nbytes == ledger.used_bytes + sum(size for _, size in free)
        assert ledger.nbytes == sum(ring.nbytes for ring in ledger.rings)
        assert len(self.refs) + len(free) == sum(ring.slots for ring in ledger.rings)


TestLedger = LedgerModel.TestCase
TestLedger.settings = settings(
    max_examples=30,
    stateful_step_count=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
