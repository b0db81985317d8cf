"""The transforms against MindSpore 2.10's recorded answers."""

import builtins
from collections import Counter

import numpy as np
import pytest
from transform_cases import ANSWERS, EXACT, PADDED, POLICIES, RANDOM, REFUSED, SAMPLES, moments, names

from mdpipe import transforms, vision
from mdpipe._kernels import policies
from mdpipe._seeding.draws import Draws, seed_outside

with np.load(ANSWERS) as file:
    RECORDED = dict(file)
SCOPE = names(vision, transforms, RECORDED)


@pytest.mark.parametrize("case", EXACT)
def test_result(case):
    result, expected = np.asarray(eval(case, SCOPE)), RECORDED[case]
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if expected.dtype == np.uint8 and expected.ndim > 1:
        assert np.abs(result.astype(int) - expected).max() <= 1
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
    else:
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("case", "image"), RANDOM)
def test_distribution(case, image):
    seed_outside(0)
    ours, theirs = moments(eval(case, SCOPE), SCOPE[image]).astype(float), RECORDED[case].astype(float)
    seed_outside(None)
    error_of_mean = np.hypot(ours[1], theirs[1]) / SAMPLES**0.5
    assert (np.abs(ours[0] - theirs[0]) - 5 * error_of_mean).max() <= 1
    assert ours[1].mean() == pytest.approx(theirs[1].mean(), rel=0.06)


@pytest.mark.parametrize("case", REFUSED)
def test_refusal(case):
    with pytest.raises(getattr(builtins, str(RECORDED[case]))):
        eval(case, SCOPE)


def test_rand_augment_gives_mindspores_outcomes():
    seed_outside(0)
    augment = vision.RandAugment(1, 20)
    outcomes, counts = np.unique([augment(SCOPE["rgb"]) for _ in range(1400)], axis=0, return_counts=True)
    seed_outside(None)
    assert len(outcomes) == 9 * 2 + 5
    assert counts.min() > 25 and counts.max() < 140  # 50 for each sign of a change, 100 without signs
    distances = np.abs(outcomes[:, None].astype(int) - RECORDED["RandAugment"]).max(axis=(2, 3, 4))
    # The four shifts differ on purpose, and the two shears along x in how ties are rounded.
    assert (distances.min(axis=1) <= 1).sum() >= len(outcomes) - 6


@pytest.mark.parametrize("case", PADDED)
def test_normalize_pad_has_mindspores_values_and_a_channel_of_zeros(case):
    result, expected = eval(case, SCOPE), RECORDED[case]
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    values = result[..., :-1].ravel()
    np.testing.assert_allclose(values, expected.ravel()[: values.size], rtol=1e-5, atol=1e-5)
    assert not result[..., -1].any()


def policy_outcomes(case, samples):
    """The share of many rows that gives each of MindSpore's outcomes. No row may give another."""
    rows = np.broadcast_to(SCOPE["dull"], (samples, *SCOPE["dull"].shape))
    (results,) = eval(case, SCOPE)._chain.run([rows], Draws(np.arange(samples, dtype=np.uint64)), np.empty)
    counts = Counter(result.tobytes() for result in results)
    ours = np.array([np.frombuffer(each, np.uint8) for each in counts], np.int16)
    errors = np.abs(ours[:, None] - RECORDED[case].reshape(len(RECORDED[case]), -1))
    # A level that the first change rounds the other way can be moved far by the second.
    assert (errors > 2).mean(axis=2).min(axis=1).max() < 0.05
    return np.bincount(errors.sum(axis=2).argmin(axis=1), list(counts.values()), errors.shape[1]) / samples


@pytest.fixture
def blanking_shifts(monkeypatch):
    """MindSpore takes a shift's pixels for shares of the side, so that any shift blanks the image."""
    real = policies._inverse
    monkeypatch.setattr(
        policies, "_inverse", lambda name, by, *size: real(name, by * 99 if "shift" in name else by, *size)
    )


@pytest.mark.parametrize("case", POLICIES[:3])
def test_auto_augment_gives_mindspores_outcomes_as_often(case, blanking_shifts):
    ours, theirs = policy_outcomes(case, 5000), RECORDED[f"{case} shares"]
    # MindSpore takes one sign twice as often as the other, and a pair can have two signs.
    ratios = (ours / theirs)[theirs > 0.004]
    assert ratios.min() > 0.4 and ratios.max() < 2.7 and np.median(ratios) == pytest.approx(1, abs=0.1)


def test_trivial_augment_gives_mindspores_outcomes(blanking_shifts):
    assert policy_outcomes(POLICIES[3], 3000).min() > 0.5 / (14 * 4 * 2)
