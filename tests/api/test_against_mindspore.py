"""The dataset API against MindSpore 2.10's recorded answers."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from mindspore_cases import CASES, DELIBERATE

import mdpipe as ds

sys.path.append(str(Path(__file__).parents[2] / "scripts"))
import differential

RECORDED = differential.recorded()


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("differential")
    differential.write_files(folder)
    yield differential.scope(ds, np, folder)
    shutil.rmtree(folder)


@pytest.mark.parametrize("case", CASES)
def test_case(case, names, monkeypatch):
    monkeypatch.setattr(ds.config, "_without_effect", {})
    ds.config.set_debug_mode(True)
    ours, theirs = differential.answer(case, names), RECORDED[case]
    assert bool(differential.differences(ours, theirs)) == (case in DELIBERATE), (ours, theirs)


def test_every_answer_and_every_exception_belongs_to_a_case():
    assert set(DELIBERATE) <= set(CASES) == set(RECORDED)
