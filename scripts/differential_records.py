"""Record what MindSpore gives for the expressions in tests/api/record_cases.py.

    python scripts/differential_records.py --mindspore PYTHON                      # the answers
    python scripts/differential_records.py --mindspore PYTHON --tensorflow PYTHON  # the files too

Each PYTHON belongs to an environment with mindspore==2.10.0 and pillow, or with tensorflow.
tests/api/test_records_against_mindspore.py compares mdpipe with the answers.
"""

import argparse
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import differential

API = differential.TESTS / "api"
ANSWERS = API / "record_answers.json"


def _ask_mindspore(folder):
    """Each case has a process of its own, since some crash MindSpore or never end."""
    import mindspore
    import mindspore.dataset as ds
    import record_cases

    ds.config.set_num_parallel_workers(1)
    names = record_cases.scope(ds, mindspore, folder / "data")
    for case in json.loads((folder / "cases").read_text()):
        if not (pid := os.fork()):
            signal.alarm(20)
            line = json.dumps([case, differential.answer(case, names)])
            with open(folder / "answers", "a") as file:
                print(line, file=file)
            os._exit(0)
        os.waitpid(pid, 0)


def _call(python, module, function, folder):
    code = f"import {module}, pathlib, sys; {module}.{function}(pathlib.Path(sys.argv[1]))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(API), str(Path(__file__).parent)])}
    run = subprocess.run([python, "-c", code, folder], env=environment, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{function} failed under {python}:\n{run.stderr[-2000:]}")


def recorded():
    return json.loads(ANSWERS.read_text())["answers"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mindspore", metavar="PYTHON", required=True)
    parser.add_argument("--tensorflow", metavar="PYTHON")
    parser.add_argument("--new", action="store_true", help="ask only the cases that have no answer yet")
    options = parser.parse_args()
    sys.path.append(str(API))
    import record_files
    from record_cases import CASES

    from mdpipe._util.files import write_atomically

    found = recorded() if options.new else {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (data := folder / "data").mkdir()
        if options.tensorflow:
            _call(options.mindspore, "record_files", "write_with_mindspore", data)
            _call(options.tensorflow, "record_files", "write_with_tensorflow", data)
            record_files.write_annotations(data)
            record_files.pack(data)
        record_files.unpack(data)
        (folder / "cases").write_text(json.dumps([case for case in CASES if case not in found]))
        (folder / "answers").touch()
        _call(options.mindspore, "differential_records", "_ask_mindspore", folder)
        found |= dict(map(json.loads, (folder / "answers").read_text().splitlines()))
    dump, crashed = functools.partial(json.dumps, separators=(",", ":")), {"error": "a crash", "when": "run"}
    lines = ",\n".join(f"{dump(case)}:{dump(found.get(case, crashed))}" for case in CASES)
    write_atomically(ANSWERS, '{"version":1,"answers":{\n' + lines + "\n}}\n")


if __name__ == "__main__":
    main()
