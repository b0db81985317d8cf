"""TFRecord, MindRecord, COCO and VOC against MindSpore 2.10's recorded answers."""

import sys
from pathlib import Path

import numpy as np
import pytest
import record_files
from record_cases import CASES, DELIBERATE, scope

import mdpipe as ds

sys.path.append(str(Path(__file__).parents[2] / "scripts"))
import differential
import differential_records

RECORDED = differential_records.recorded()


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    record_files.unpack(folder := tmp_path_factory.mktemp("records"))
    return scope(ds, np, folder)


@pytest.mark.parametrize("case", CASES)
def test_case(case, names):
    ds.config.set_debug_mode(True)
    ours, theirs = differential.answer(case, names), RECORDED[case]
    # MindSpore's C++ raises RuntimeError for a bad file, also where it is opened at once.
    is_bad_file = (ours.get("error"), theirs.get("error")) == ("ValueError", "RuntimeError")
    differs = bool(differential.differences(ours, theirs)) and not is_bad_file
    assert differs == (case in DELIBERATE), (ours, theirs)


def test_every_answer_and_every_exception_belongs_to_a_case():
    assert set(DELIBERATE) <= set(CASES) == set(RECORDED)
