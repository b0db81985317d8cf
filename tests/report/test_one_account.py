"""On a host that other programs fill, the log, `explain` and the report say the same."""

import html
import os
import re

import pytest
from support import run_script

OTHERS = "MapOp(ID:2) waits for cores that other programs use"
CROWDED = """
    import logging, os, subprocess, sys, time

    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    import mdpipe as ds

    def compute(value):
        until = time.process_time() + 0.002
        while time.process_time() < until:
            pass
        return value

    logging.basicConfig(level="INFO")
    ds.config.set_enable_autotune(True)
    dataset = ds.NumpySlicesDataset(list(range(200)), "x").map(compute, num_parallel_workers=1)
    spin = f"import os\\nwhile os.getppid() == {os.getpid()}: pass"
    with ds.Profiler("run.html"), dataset.create_tuple_iterator(num_epochs=-1) as iterator:
        list(iterator)
        others = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(5)]
        try:
            epochs = 0
            while epochs < 3:
                list(iterator)
                epochs = epochs + 1 if "other programs have the rest" in iterator.explain() else 0
        finally:
            iterator.close()
            for other in others:
                other.kill()
    print(iterator.explain())
"""


def milliseconds(pattern, text):
    return [float(each) for each in re.search(pattern, text).groups()]


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="waits for a core are not measured")
def test_on_a_full_host_all_agree_on_who_has_the_cores_and_on_a_rows_time(tmp_path):
    status, explained, logged = run_script(tmp_path, CROWDED)
    assert status == 0, logged
    page = html.unescape((tmp_path / "run.html").read_text(encoding="utf-8"))
    for text in (explained, logged, page):
        assert OTHERS in text and "other programs have the rest" in text
        assert "cores are free" not in text

    sentence = r"A row of MapOp\(ID:2\) takes ([\d.]+) ms, and waits ([\d.]+) ms more for a core"
    row_ms, delay_ms = milliseconds(sentence, explained)
    assert milliseconds(sentence, page) == pytest.approx([row_ms, delay_ms], rel=0.05)
    in_table = milliseconds(r"(?m)^MapOp\(ID:2\) +\d+ +\d+ +([\d.]+)", explained)
    in_box = milliseconds(r"(?s)MapOp\(ID:2\)</h3>.*?, ([\d.]+) ms a row", page)
    assert in_table + in_box == pytest.approx([row_ms] * 2, rel=0.05)
