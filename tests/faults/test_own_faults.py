"""A debugger in a worker, and a fault in mdpipe's own tuner."""

import os

import pytest
from fault_support import warnings
from support import first_column, numbers

import mdpipe as ds

BREAK_THE_TUNER = """
import sys
if any("supervisor" in argument for argument in sys.orig_argv):
    sys.path.insert(0, {root!r})
    from mdpipe._tune.tuner import Tuner
    Tuner.observe = lambda *_: 1 / 0
"""


def test_a_breakpoint_in_a_worker_names_debug_mode_and_is_no_bad_row(monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    ds.config.set_error_samples_mode(ds.config.ErrorSamplesMode.SKIP)
    with pytest.raises(ds.PipelineError, match=r"on row 2.*config\.set_debug_mode\(True\)"):
        first_column(numbers(40).map(lambda x: breakpoint() if x == 2 else x))


def test_an_exception_in_the_tuner_ends_the_tuning_and_not_the_pipeline(tmp_path, monkeypatch, caplog):
    root = os.path.dirname(os.path.dirname(ds.__file__))
    (tmp_path / "sitecustomize.py").write_text(BREAK_THE_TUNER.format(root=root))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", root)]))
    ds.config.set_enable_autotune(True)
    assert first_column(numbers(20).map(abs), epochs=3) == list(range(20)) * 3
    (said,) = warnings(caplog, "The tuner has failed")
    assert "ZeroDivisionError" in said
