"""The transforms against MindSpore 2.10's recorded answers."""

import builtins

import numpy as np
import pytest
from transform_cases import ANSWERS, EXACT, RANDOM, REFUSED, SAMPLES, moments, names

from mdpipe import transforms, vision
from mdpipe._seeding.draws import seed_outside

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
