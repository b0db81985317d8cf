"""States that version 0.1.0 saved in the middle of an epoch still continue their streams.

Run as a script, with that release on the path, this file writes the samples. Never do so with newer code.
"""

import json
import random
from pathlib import Path

import pytest
from random_pipelines import build, configure, drain
from support import debug_mode, digest

SAMPLES = Path(__file__).parent / "formats" / "states_of_0.1.0.jsonl"


def record(seed):
    """A sample, or None if the pipeline is too short to stop inside an epoch."""
    dataset = build(seed, scale=2, bad_rows=configure(seed))
    with debug_mode(), dataset.create_tuple_iterator(output_numpy=True) as iterator:
        states = []
        items = drain(iterator, states)
    inside = [at for at, state in enumerate(states) if state["step"] and items[at] is not None]
    if len(inside) < 6:
        return None
    at = random.Random(seed).choice(inside)
    return {"seed": seed, "items_left": len(items) - at, "digest": digest(items[at:]), "state": states[at]}


def check(sample):
    dataset = build(sample["seed"], scale=2, bad_rows=configure(sample["seed"]))
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        iterator.load_state_dict(sample["state"])
        rest = drain(iterator)
    assert (len(rest), digest(rest)) == (sample["items_left"], sample["digest"]), dataset


if __name__ == "__main__":
    SAMPLES.write_text("".join(json.dumps(each) + "\n" for each in map(record, range(200, 270)) if each))

RECORDED = [json.loads(line) for line in SAMPLES.read_text().splitlines()]


@pytest.mark.parametrize("sample", RECORDED, ids=lambda sample: sample["seed"])
def test_an_old_state_continues_its_stream(sample):
    with debug_mode():
        check(sample)


@pytest.mark.slow
@pytest.mark.parametrize("sample", RECORDED[::5], ids=lambda sample: sample["seed"])
def test_an_old_state_continues_its_stream_on_pools(sample):
    check(sample)
