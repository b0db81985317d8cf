"""Text, CSV and JSONL pipelines with stored mid-epoch states.

`PYTHONPATH=<a release> python text_states.py` prints the states that the release saves. The stored ones are
from 0.1.0, and must go on loading.
"""

import base64
import bz2
import gzip
import itertools
import json
import lzma
import tempfile
from pathlib import Path

import pyarrow as pa

import mdpipe as ds
from mdpipe._readers import splits

SMALL_SPLIT_BYTES = 200
KINDS = {
    "txt": ("", "猫 {0}{1}\n", ds.TextFileDataset, {}),
    "csv": ("id,text\n", '{0},"é ""{0}"",\n{1}"\n', ds.CSVDataset, {"column_defaults": [0]}),
    "tsv": ("id\ttext\n", '{0}\t"é\t""{0}""{1}"\n', ds.CSVDataset, {"column_defaults": [0.0]}),
    "jsonl": ("", '{{"id": {0}, "text": "é{1}"}}\n', ds.JsonlDataset, {}),
}
FORMS = {
    "plain": str.encode,
    "bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: ("\ufeff" + text).encode("utf-16-le"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}
# The last three are: an encoding that agrees with the mark, in two spellings, and splits of the real size.
CASES = [
    *((kind, "every form", None) for kind in KINDS),
    ("csv", "bom", "utf-8-sig"),
    ("txt", "utf-16", "utf-16-le"),
    ("jsonl", "large", None),
]


def text_of(kind, numbers, padding=""):
    header, row, *_ = KINDS[kind]
    return header + "".join(row.format(number, padding) for number in numbers)


def small_files(kind, form):
    forms = FORMS if form == "every form" else [form] * 3 * (form != "large")
    texts = (text_of(kind, range(100 * part, 100 * part + 30)) for part in itertools.count())
    return [base64.b64encode(FORMS[each](text)).decode() for each, text in zip(forms, texts)]


def pipeline(folder, kind, form, encoding, files):
    """Compressors differ between machines, so the small files are stored with the states."""
    for number, content in enumerate(files):
        (folder / f"{number}.{kind}").write_bytes(base64.b64decode(content))
    if form == "large":
        (folder / f"large.{kind}").write_bytes(text_of(kind, range(90), "x" * 100_000).encode())
    *_, source, arguments = KINDS[kind]
    ds.config.set_seed(5)
    dataset = source(folder, shuffle=ds.Shuffle.FILES, encoding=encoding, **arguments)
    return dataset.project(dataset.get_col_names()[:1]).shuffle(7).batch(5)


def batches(iterator):
    return [batch.tolist() for (batch,) in iterator]


def record(kind, form, encoding, real_split_bytes):
    splits.SPLIT_BYTES = real_split_bytes if form == "large" else SMALL_SPLIT_BYTES
    files = small_files(kind, form)
    with tempfile.TemporaryDirectory() as folder:
        dataset = pipeline(Path(folder), kind, form, encoding, files)
        with dataset.create_tuple_iterator(num_epochs=1, output_numpy=True) as iterator:
            batches(next(iterator) for _ in range(9))
            return {"files": files, "state": iterator.state_dict(), "rest": batches(iterator)}


if __name__ == "__main__":
    ds.config.set_debug_mode(True)
    real = splits.SPLIT_BYTES
    print(json.dumps([record(*case, real) for case in CASES], ensure_ascii=False))
