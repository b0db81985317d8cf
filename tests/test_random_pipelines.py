"""Random pipelines: the pools give what the in-process back end gives, and both resume anywhere."""

import random

import pytest
from random_pipelines import build, configure, drain
from support import debug_mode

import mdpipe as ds


def check_resumes(iterator, expected, states, chance, times):
    for at in chance.sample(range(len(states)), min(times, len(states))):
        iterator.load_state_dict(states[at])
        later = []
        assert drain(iterator, later) == expected[at:]
        again = chance.randrange(min(5, len(later)))  # saved while rows are still being fetched again
        iterator.load_state_dict(later[again])
        assert drain(iterator) == expected[at + again :]


@pytest.mark.parametrize("seed", range(12))
def test_pools_equal_the_reference_and_resume(seed):
    dataset, chance = build(seed, scale=5, bad_rows=configure(seed)), random.Random(seed)
    with debug_mode(), dataset.create_tuple_iterator(output_numpy=True) as reference:
        expected = drain(reference)
    ds.config.set_num_parallel_workers(chance.randint(1, 3))
    ds.config.set_prefetch_size(chance.randint(1, 3))
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        states = []
        assert drain(iterator, states) == expected
        check_resumes(iterator, expected, states, chance, times=2)


@pytest.mark.parametrize("seed", range(100, 140))
def test_the_reference_resumes(seed):
    dataset = build(seed, bad_rows=configure(seed))
    with debug_mode(), dataset.create_tuple_iterator(output_numpy=True) as iterator:
        states = []
        expected = drain(iterator, states)
        check_resumes(iterator, expected, states, random.Random(seed), times=2)
