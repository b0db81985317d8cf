"""What the replay of a stream with no state rests on: noticing draws, and a digest that never changes."""

import random
import zlib

import numpy as np
import pytest

from mdpipe._ops.replay import digest
from mdpipe._seeding.generators import global_states, state_hash
from mdpipe._seeding.seeder import global_generators_kept
from mdpipe._seeding.tracking import GlobalTracker

GRID = np.arange(10_000).reshape(100, 100)


@pytest.mark.parametrize(
    "value",
    [
        *(0, -7, 2**63 - 1, 2**63, 1.5, float("nan"), True),
        *([1, 2], [1, 2**63 - 1], [2**63], [1, 2.5], [True, False], [], list(range(5000))),
        *(GRID, GRID.T, GRID[::2], GRID.astype(">i2"), np.float32(3), np.array(["a", "bc"])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_digest_is_that_of_the_first_elements_of_an_array(value):
    assert digest([value], 5) == zlib.crc32(np.asarray(value).flat[:4096].tobytes(), 5)


@pytest.mark.slow
@pytest.mark.parametrize("other_bits", [False, True])
def test_every_move_of_a_global_generator_is_noticed(other_bits):
    torch = pytest.importorskip("torch")
    draws = [
        ("random", random.random),
        ("random", lambda: random.gauss(0, 1)),
        ("numpy", np.random.random),
        ("numpy", np.random.standard_normal),
        ("torch", lambda: torch.randn(1)),
    ]
    own_bits = np.random.get_bit_generator()
    with global_generators_kept():
        tracker = GlobalTracker()
        try:
            if other_bits:
                np.random.set_bit_generator(np.random.PCG64(1))
                assert list(tracker.moved()) == ["numpy"]
            for name, draw in draws:
                for _ in range(700):  # every other normal number is a spare one, which moves nothing else
                    before = state_hash(global_states()[name])
                    assert tracker.moved() == {}
                    draw()
                    assert {key: state_hash(state) for key, state in tracker.moved().items()} == {
                        name: before
                    }
        finally:
            np.random.set_bit_generator(own_bits)
