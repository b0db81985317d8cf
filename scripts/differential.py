"""Run the same expressions under MindSpore and mdpipe, and show where they differ.

    python scripts/differential.py                        # against the recorded answers
    python scripts/differential.py --mindspore PYTHON     # against MindSpore itself
    python scripts/differential.py --mindspore PYTHON --compositions 500 --seed 7
    python scripts/differential.py --mindspore PYTHON --record

PYTHON belongs to an environment with mindspore==2.10.0, numpy<2 and pillow. The expressions are in
tests/api/mindspore_cases.py.
"""

import argparse
import functools
import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TESTS = Path(__file__).resolve().parents[1] / "tests"
ANSWERS = TESTS / "api" / "mindspore_answers.json"
GETTERS = (
    "get_col_names",
    "get_dataset_size",
    "get_batch_size",
    "get_repeat_count",
    "output_shapes",
    "output_types",
)
MAX_LISTED = 256  # larger arrays are recorded as a digest


def write_files(folder):
    from fixture_files import write_cifar10, write_cifar100, write_image_folder, write_mnist

    write_cifar10(folder / "cifar10", 10_000)  # MindSpore reads no other size
    write_cifar10(folder / "cifar10", 10_000, "test_batch", seed=1)
    write_cifar100(folder / "cifar100", 10_000, "test")
    write_mnist(folder / "mnist", 6)
    write_mnist(folder / "mnist", 3, "t10k", seed=1)
    write_image_folder(folder / "images", size=(4, 5))
    (folder / "csv").write_text('a,b,c\n1,2.5,one\n2,-3,"two, too"\n3,1e2,\n4,0,four\n5,0,five\n')
    (folder / "text").write_text("one\n\n two \nthree\nfour")


def scope(ds, dtype, folder):
    """The names that expressions may use."""

    class Items:
        def __init__(self, count):
            self.count = count

        def __len__(self):
            return self.count

        def __getitem__(self, index):
            return np.int64(index), np.array([index, 0.5], np.float32)

    class Backwards(ds.Sampler):
        def __iter__(self):
            return iter(range(self.dataset_size - 1, -1, -1))

    class ByPlace:
        def __len__(self):
            return 3

        def __getitem__(self, place):
            return (4 - place) % 5

    class TooMany:
        def __len__(self):
            return 2

        def __iter__(self):
            return iter([4, 0, 1, 2])

    def stream(*rows, columns="x", **arguments):
        return ds.GeneratorDataset(lambda: (row for row in rows), columns, **arguments)

    def chained(parent, child):
        parent.add_child(child)
        return parent

    def after(dataset, method, *arguments):
        getattr(dataset, method)(*arguments)
        return dataset

    return {
        **{path.name: str(path) for path in folder.iterdir()},
        "ds": ds, "v": ds.vision, "t": ds.transforms, "np": np, "dtype": dtype,
        "Items": Items, "Backwards": Backwards, "stream": stream, "chained": chained, "after": after,
        "ByPlace": ByPlace, "TooMany": TooMany,
        "numbers": lambda count, **more: ds.NumpySlicesDataset(np.arange(count), "x", shuffle=False, **more),
        "pairs": lambda count, **more: ds.GeneratorDataset(Items(count), ["x", "y"], shuffle=False, **more),
        "ragged": lambda count: stream(*[(np.arange(n + 1), n) for n in range(count)], columns=["x", "n"]),
        "sampled": lambda sampler: ds.MnistDataset(str(folder / "mnist"), "train", sampler=sampler),
        "labels": lambda data: [int(row[-1]) for row in data.create_tuple_iterator(None, 1, True)],
    }  # fmt: skip


def plain(value):
    """As JSON. mdpipe gives a text value as a string, where MindSpore has an array of no dimensions."""
    if isinstance(value, np.dtype):
        return value.kind if value.kind in "US" else value.name
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "US" and not array.ndim:
            return plain(array.item())
        large = array.size > MAX_LISTED
        values = hashlib.sha256(array.tobytes()).hexdigest()[:16] if large else plain(array.ravel().tolist())
        return {"array": [plain(array.dtype), list(array.shape), values]}
    if isinstance(value, dict):
        return {"dict": [[key, plain(each)] for key, each in value.items()]}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    return value if isinstance(value, str | int | float | None) else {"object": type(value).__name__}


def _raised(error, when):
    kinds = (NotImplementedError, TypeError, ValueError, RuntimeError, type(error))
    return {"error": next(kind for kind in kinds if isinstance(error, kind)).__name__, "when": when}


def _getter(make, name):
    try:
        dataset = make()
        result = getattr(dataset, name)()
        # After a skip, MindSpore lists the columns of the skipped rows too.
        return plain(result[: len(dataset.get_col_names())] if name.startswith("output") else result)
    except Exception as error:
        return _raised(error, "run")


def answer(case, names):
    make = functools.partial(eval, case, names)
    try:
        result = make()
    except Exception as error:
        return _raised(error, "made")
    if not hasattr(result, "create_dict_iterator"):
        return {"value": plain(result)}
    try:
        rows = result.create_dict_iterator(num_epochs=2, output_numpy=True)
        epochs = [plain(list(rows)) for _ in range(2)]
    except Exception as error:
        return _raised(error, "run")
    second = "the same" if epochs[0] == epochs[1] else epochs[1]
    return {"rows": epochs[0], "second epoch": second} | {name: _getter(make, name) for name in GETTERS}


def _close(ours, theirs):
    if isinstance(theirs, list) and isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(_close, ours, theirs))
    if not isinstance(theirs, dict) or not isinstance(ours, dict) or ours.keys() != theirs.keys():
        return ours == theirs and type(ours) is type(theirs)
    if "array" not in theirs or ours == theirs:
        return all(_close(ours[key], theirs[key]) for key in theirs)
    (kind, shape, values), expected = ours["array"], theirs["array"]
    if [kind, shape] != expected[:2] or isinstance(values, str):
        return False
    if kind == "uint8" and len(shape) > 1:  # pixels
        return np.allclose(values, expected[2], rtol=0, atol=1)
    return kind.startswith("float") and np.allclose(values, expected[2], rtol=1e-5, atol=1e-6)


def differences(ours, theirs):
    """The parts of two answers that differ. mdpipe may refuse at once what MindSpore fails on later."""
    if "error" in ours and "error" in theirs:
        sooner = (ours["when"], theirs["when"], theirs["error"]) == ("made", "run", "RuntimeError")
        same = ours["error"] == theirs["error"] or (sooner and ours["error"] in ("TypeError", "ValueError"))
        return [] if same else ["error"]
    if ours.keys() != theirs.keys():
        return ["error"]
    return [part for part in theirs if not _close(ours[part], theirs[part])]


def _ask_mindspore(folder):
    """Each case has a process of its own, since some crash MindSpore or never end."""
    import mindspore
    import mindspore.dataset as ds

    ds.config.set_num_parallel_workers(1)
    names = scope(ds, mindspore, folder / "data")
    for case in json.loads((folder / "cases").read_text()):
        if not (pid := os.fork()):
            signal.alarm(20)
            line = json.dumps([case, answer(case, names)])
            with open(folder / "answers", "a") as file:
                print(line, file=file)
            os._exit(0)
        os.waitpid(pid, 0)


def mindspore_answers(python, cases, folder):
    (folder / "cases").write_text(json.dumps(cases))
    code = f"import differential, pathlib; differential._ask_mindspore(pathlib.Path({str(folder)!r}))"
    run = subprocess.run([python, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"MindSpore could not be run with {python}:\n{run.stderr[-2000:]}")
    found = dict(map(json.loads, (folder / "answers").read_text().splitlines()))
    return {case: found.get(case, {"error": "a crash or no end", "when": "run"}) for case in cases}


def recorded():
    return json.loads(ANSWERS.read_text())["answers"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mindspore", metavar="PYTHON")
    parser.add_argument("--record", action="store_true", help="replace the recorded answers")
    parser.add_argument("--compositions", type=int, help="run this many random compositions, and no more")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pools", action="store_true", help="run mdpipe on its pools, not in debug mode")
    options = parser.parse_args()
    if (options.record or options.compositions) and not options.mindspore:
        parser.error("--record and --compositions need --mindspore")
    if options.record and options.compositions:
        parser.error("--record takes the usual cases, so it cannot go with --compositions")
    sys.path += [str(TESTS), str(TESTS / "api")]
    from mindspore_cases import CASES, DELIBERATE, compositions

    import mdpipe as ds
    from mdpipe._util.files import write_atomically

    cases = list(compositions(options.compositions, options.seed)) if options.compositions else CASES
    logging.getLogger("mdpipe").setLevel(logging.ERROR)
    ds.config.set_debug_mode(not options.pools)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_files(folder / "data")
        expected = mindspore_answers(options.mindspore, cases, folder) if options.mindspore else recorded()
        if options.record:
            dump = functools.partial(json.dumps, separators=(",", ":"))
            lines = ",\n".join(f"{dump(case)}:{dump(each)}" for case, each in expected.items())
            write_atomically(ANSWERS, '{"version":1,"answers":{\n' + lines + "\n}}\n")
        names, deliberate, unexpected = scope(ds, np, folder / "data"), 0, 0
        if options.compositions:  # MindSpore crashes on a few, and refuses to concat an empty dataset
            cases = [case for case in cases if "error" not in expected[case]]
            print(f"MindSpore failed on {options.compositions - len(cases)} cases, which are left out")
        for case in cases:
            ours, theirs = answer(case, names), expected[case]
            parts = differences(ours, theirs)
            deliberate += bool(parts) and case in DELIBERATE
            if parts and case not in DELIBERATE:
                unexpected += 1
                print(case)
                for part in parts:
                    for name, each in (("mdpipe", ours), ("MindSpore", theirs)):
                        print(f"    {part}, {name}: {each.get(part, each)!s:.200}")
    print(f"{len(cases)} cases: {deliberate} differ on purpose, {unexpected} unexpectedly")
    return bool(unexpected)


if __name__ == "__main__":
    sys.exit(main())
