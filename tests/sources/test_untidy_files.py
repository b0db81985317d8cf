"""Files as other tools leave them: unquoted, headerless, empty, or beside files that are not data."""

import bz2
import csv
import gzip
import io
import json
import random
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import text_states
from fixture_files import write_cifar10, write_mnist
from pyarrow import parquet
from reading import stream_rows
from support import rows_of, run_script

import mdpipe as ds
from mdpipe._readers import csv as csv_module
from mdpipe._readers import splits

STATES = Path(__file__).parents[1] / "formats" / "text_states_v1.json"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"


@pytest.fixture(autouse=True)
def in_process(fresh_config):
    ds.config.set_debug_mode(True)


@pytest.fixture
def put(tmp_path):
    def put(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return put


def rows(dataset):
    return stream_rows(dataset._reader)


@pytest.mark.parametrize("number", range(len(text_states.CASES)), ids=list(map(str, text_states.CASES)))
def test_a_state_of_the_first_release_finds_its_place(tmp_path, monkeypatch, number):
    case, stored = text_states.CASES[number], json.loads(STATES.read_bytes())[number]
    if "large" not in case:
        monkeypatch.setattr(splits, "SPLIT_BYTES", text_states.SMALL_SPLIT_BYTES)
    dataset = text_states.pipeline(tmp_path, *case, stored["files"])
    with dataset.create_tuple_iterator(num_epochs=1, output_numpy=True) as iterator:
        iterator.load_state_dict(stored["state"])
        assert text_states.batches(iterator) == stored["rest"] != []


def test_decoding_libraries_are_imported_late_and_start_nothing(put):
    path = put("a.txt", gzip.compress(b"line\n" * 100_000))
    script = f"""
        import sys, threading, psutil
        import mdpipe as ds
        ds.TextFileDataset, ds.Cifar10Dataset, ds.MnistDataset, ds.ParquetDataset
        assert not {{"xopen", "charset_normalizer"}} & set(sys.modules)
        pieces = ds.TextFileDataset({str(path)!r})._reader.read(0, 0)
        next(pieces)
        assert threading.active_count() == 1 and not psutil.Process().children()
        print("done")
    """
    assert run_script(path.parent, script) == (0, "done\n", "")


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        ("plain.txt.gz", b"one\ntwo\n", "one"),
        ("bzip2.txt.gz", bz2.compress(b"one\ntwo\n"), "one"),
        ("a.txt", b"BZhang\ntwo\n", "BZhang"),
        ("a.txt", b"x" * 257 + b"ustar " + b"y" * 300 + b"\ntwo\n", "x" * 257 + "ustar " + "y" * 300),
        ("a.txt", b"x" * 257 + b"ustar \ntwo\n", "x" * 257 + "ustar "),
        ("a.txt", b"+/v8 is no mark\ntwo\n", "+/v8 is no mark"),
    ],
    ids=range(6),
)
def test_text_is_not_taken_for_an_archive(put, name, content, first):
    assert rows(ds.TextFileDataset(put(name, content))) == [(first,), ("two",)]


def test_a_real_tar_archive_is_refused(put, tmp_path):
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.add(put("a.txt", "one\n"))
    with pytest.raises(ValueError, match=r"a\.tgz is a tar archive"):
        ds.TextFileDataset(tmp_path / "a.tgz")


@pytest.mark.parametrize("start", ["ÿþ", "þÿ", "ï»¿"])
def test_the_encoding_argument_wins_over_a_mark(put, caplog, start):
    path = put("a.txt", f"{start}ab\ncafé\n".encode("latin-1"))
    assert rows(ds.TextFileDataset(path, encoding="latin-1")) == [(f"{start}ab",), ("café",)]
    assert "byte order mark" in caplog.text


@pytest.mark.parametrize(
    ("saved", "given"),
    [("utf-8-sig", "utf8"), ("utf-8", "utf-8-sig"), ("utf-16", "utf-16-le"), ("utf-16-be", "utf-16")],
)
def test_an_encoding_that_agrees_with_the_file(put, caplog, saved, given):
    assert rows(ds.TextFileDataset(put("a.txt", "é\n猫\n".encode(saved)), encoding=given)) == [
        ("é",),
        ("猫",),
    ]
    assert not caplog.text


@pytest.mark.parametrize("line", ["今天天气很好", "привет мир", "สวัสดีครับ", "1,2", "x" * 70_000], ids=range(5))
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_with_no_mark_reads_with_a_warning(put, caplog, line, encoding):
    assert rows(ds.TextFileDataset(put("a.txt", (f"{line}\n" * 3).encode(encoding)))) == [(line,)] * 3
    assert f"reading it as {encoding.upper()}" in caplog.text


def test_no_guess_turns_other_text_into_utf16(put):
    assert rows(ds.TextFileDataset(put("a.txt", "a\0b,c\n" * 10))) == [("a\0b,c",)] * 10
    for text in ("Bush hid the fäcts", "señor\nniño\nxyz"):
        assert "not valid UTF-8" in rows(ds.TextFileDataset(put("a.txt", text.encode("cp1252"))))[0]


def test_utf16_with_a_split_or_damaged_character_is_still_utf16(put):
    for line in ("😊" * 20_000, "a" + "😊" * 20_000):
        assert rows(ds.TextFileDataset(put("a.txt", line.encode("utf-16")))) == [(line,)]
    one, bad, two = rows(ds.TextFileDataset(put("a.txt", "1\n\ud800x\n2".encode("utf-16", "surrogatepass"))))
    assert (one, two) == (("1",), ("2",))
    assert "line 2: it is not valid UTF-16" in bad


@pytest.mark.parametrize(
    "texts",
    [
        ["plain", '"It begins', "goes on, and on", 'and ends"', "last"],
        ['"Yes," she said', "a", '"Whole."', "b", 'a 5" nail'],
        ["a", "b", "c", "d", '"never closed'],
        ['"', "b", '"', "d", "e"],
        ['"one', '"two', '"three', '"four', '"five'],
        ["long " * 200] * 200 + ['"late', "x", 'quote"'],
    ],
    ids=range(6),
)
@pytest.mark.parametrize("text_first", [True, False])
@pytest.mark.parametrize(("mark", "given"), [("\t", None), ("|", "|")])
def test_an_unquoted_tsv_keeps_every_row_and_quote(put, monkeypatch, texts, text_first, mark, given):
    monkeypatch.setattr(splits, "SPLIT_BYTES", sum(map(len, texts)) // 3)
    table = [(text, str(n)) if text_first else (str(n), text) for n, text in enumerate(texts)]
    path = put("a.tsv", "".join(mark.join(row) + "\n" for row in [("a", "b"), *table]))
    assert rows(ds.CSVDataset(path, given)) == table


@pytest.mark.parametrize("seed", range(20))
def test_a_quoted_tsv_reads_as_its_writer_meant(put, caplog, seed):
    rng = random.Random(seed)
    alphabet = rng.choice(['ab "', "ab\n", "ab\t", 'abc\t\n"', "ab"])
    texts = ["".join(rng.choices(alphabet, k=rng.randrange(1, 9))) for _ in range(12)]
    table = [("r", text, "s")[: 2 + seed % 2] for text in texts]
    out = io.StringIO()
    quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    csv.writer(out, delimiter="\t", quoting=quoting).writerows(["abc"[: 2 + seed % 2], *table])
    assert rows(ds.CSVDataset(put("a.tsv", out.getvalue()))) == table
    assert not caplog.text


def test_a_quoted_header_shows_that_a_tsv_is_quoted(put):
    assert rows(ds.CSVDataset(put("a.tsv", '"a"\t"b"\n1\t"x\n2\ty\n3\tz"\n'))) == [("1", "x\n2\ty\n3\tz")]


def test_the_quoting_argument_decides(put):
    path = put("a.tsv", 'a\tb\n1\t"x\n2\ty"\n')
    assert rows(ds.CSVDataset(path, quoting=True)) == [("1", "x\n2\ty")]
    assert (
        ds.CSVDataset(path, quoting=True)._reader.fingerprint() != ds.CSVDataset(path)._reader.fingerprint()
    )
    assert rows(ds.CSVDataset(put("a.csv", 'a,b\n"1","x\n'), quoting=False)) == [('"1"', '"x')]
    with pytest.raises(TypeError, match="quoting must be True or False"):
        ds.CSVDataset(path, quoting=csv.QUOTE_NONE)


def test_a_stray_quote_beyond_the_sample_is_a_bad_row(put, monkeypatch):
    monkeypatch.setattr(csv_module, "QUOTING_SAMPLE_BYTES", 0)
    path = put("a.tsv", "a\tb\n" + f"1\t{'x' * 1000}\n" * 70 + '2\t"x\n3\ty"\n4\tz\n')
    *_, bad, last = rows(ds.CSVDataset(path))
    assert "line 72: a quote joins it" in bad and "quoting=False" in bad
    assert last == ("4", "z")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.csv", ["yes; no", "a; b", "c; d"]),
        ("a.csv", ["a;b"]),
        ("a.csv", ["x = 1;", "y = 2;"]),
        ("a.csv", ["one; two; three", "four; five; six"]),
        ("a.csv", ["a;b;c", "d;e", "f;g", "h"]),
        ("a.csv", ["a;b\tc", "d;e\tf"]),
        ("a.tsv", ["hello, world", "yes, sir"]),
    ],
)
def test_one_column_may_hold_another_delimiter(put, name, values):
    dataset = ds.CSVDataset(put(name, "\n".join(["text", *values])))
    assert dataset.get_col_names() == ["text"]
    assert rows(dataset) == [(value,) for value in values]


def test_a_title_over_two_columns_is_not_taken_for_one_column(put):
    with pytest.raises(ValueError, match="skip_rows=1"):
        ds.CSVDataset(put("a.csv", "Scores\nname;score\nAnn;1\nBo;2\n"))


@pytest.mark.parametrize(
    ("text", "warns"),
    [
        ("1,2.5,-3e2\n4,5,6\n", True),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", True),
        ("1,5;2,5\n3,5;4,5\n", True),
        ("7\n8\n", True),
        ("1,2\n", True),
        ("id,score\n1,2\n", False),
        ("id,size,2024\n1,2,3\n", False),
        ("a,b\n", False),
    ],
)
def test_a_header_of_numbers_gets_a_warning(put, caplog, text, warns):
    ds.CSVDataset(put("a.csv", text), ";" if ";" in text else None)
    assert ("`column_names`" in caplog.text) == warns


@pytest.mark.parametrize("padding", ["", " "], ids=["by Arrow", "row by row"])
def test_wide_number_columns_are_exact(put, padding):
    table = [(2**63 - 1, 2**64 - 1, 0.1), (-(2**63), 2**53 + 1, 1e300)]
    path = put("a.csv", "a,b,c\n" + "".join(f"{a},{b},{c}\n" for a, b, c in table) + f"{padding * 2}\n")
    dataset = ds.CSVDataset(path, column_defaults=[np.int64, np.dtype("uint64"), "float64"], shuffle=False)
    for each in (dataset, ds.deserialize(json.loads(json.dumps(ds.serialize(dataset))))):
        [batch] = each.batch(2).create_tuple_iterator(num_epochs=1, output_numpy=True)
        assert [column.dtype for column in batch] == [np.int64, np.uint64, np.float64]
        assert list(zip(*(column.tolist() for column in batch))) == table


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        (0, 2**31, "does not fit int32; put np.int64"),
        (0.0, "1e39", "does not fit float32; put np.float64"),
        (np.int64, 2**63, "does not fit int64"),
        (np.int64, -(2**63) - 1, "does not fit int64"),
        (np.uint64, -1, "does not fit uint64"),
        (np.float64, "-1e309", "does not fit float64"),
    ],
)
def test_a_number_that_does_not_fit_is_a_bad_row(put, kind, value, words):
    bad, good = rows(ds.CSVDataset(put("a.csv", f"a\n{value}\n1\n"), column_defaults=[kind]))
    assert words in bad and good == (1,)


@pytest.mark.parametrize("floats", [1, 500])
@pytest.mark.parametrize("number", ["1e309", "-2.5E+400", "9" * 320 + ".0"], ids=range(3))
def test_a_json_number_never_overflows_to_infinity(put, floats, number):
    good = json.dumps({"x": [0.5] * floats + [1e308, float("inf")]})
    first, bad = rows(ds.JsonlDataset(put("a.jsonl", f'{good}\n{{"x": [{number}]}}\n')))
    assert first == (json.loads(good)["x"],)
    assert "line 2" in bad and "does not fit float64" in bad


def test_json_integers_of_any_size_are_exact(put):
    ids = [1, 2**53 + 1, 2**63, 2**64 + 1, -(2**63) - 1]
    path = put("a.jsonl", "".join(f'{{"id": {each}}}\n' for each in ids))
    assert [int(row[0]) for row in rows_of(ds.JsonlDataset(path, shuffle=False))] == ids


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("TextFileDataset", "a.txt"),
        ("CSVDataset", "a.csv.gz"),
        ("JsonlDataset", "a.jsonl"),
        ("ParquetDataset", "a.parquet"),
        ("ArrowDataset", "a.arrow"),
        ("Cifar10Dataset", "data_batch_1.bin"),
        ("MnistDataset", "train-labels-idx1-ubyte"),
    ],
)
def test_a_git_lfs_pointer_is_refused(put, tmp_path, source, name):
    write_cifar10(tmp_path, 2)
    write_mnist(tmp_path, 2)
    put(name, LFS_POINTER)
    with pytest.raises(ValueError, match=f"{name} is a Git LFS pointer"):
        getattr(ds, source)(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("dataset_info.json", '{"id": "my data"}'),
        ("config.json", json.dumps({"id": 5, "splits": [{"name": "train"}]}, indent=2)),
        ("stats.json", '{"rows": 3, "bytes": 40, "id": 9}'),
        ("labels.json", '["cat", "dog"]'),
    ],
)
@pytest.mark.parametrize("pattern", ["", "*.json*"])
def test_metadata_beside_jsonl_parts_is_passed_over(put, tmp_path, caplog, name, content, pattern):
    put(name, content)
    put("part-0.jsonl", '{"id": 0}\n{"id": 1}\n')
    put("part-1.json", '{"id": 2}\n')
    assert rows(ds.JsonlDataset(tmp_path / pattern)) == [(0,), (1,), (2,)]
    assert f"passed over {tmp_path / name}" in caplog.text


def test_json_files_that_are_named_or_alone_are_read(put, tmp_path):
    paths = [put("a.json", '{"a": 1}'), put("b.json", '{"b": 2}')]
    assert rows(ds.JsonlDataset(tmp_path)) == [(1, None), (None, 2)]
    assert len(rows(ds.JsonlDataset([*paths, put("c.jsonl", '{"c": 3}')]))) == 3
    assert rows(ds.JsonlDataset(put("state.json", '{"a": 1}'))) == [(1,)]


@pytest.mark.parametrize(
    "empty", [b"", b"\n", b"\xef\xbb\xbf", gzip.compress(b""), bz2.compress(b"")], ids=range(5)
)
@pytest.mark.parametrize(
    ("source", "suffix", "text"),
    [("TextFileDataset", "txt", "x"), ("CSVDataset", "csv", "a\nx"), ("JsonlDataset", "json", '{"a": "x"}')],
)
def test_empty_parts_leave_the_others(put, tmp_path, source, suffix, text, empty):
    for number in range(17):
        put(f"{number:02}.{suffix}", empty)
    put(f"last.{suffix}", text)
    assert rows(getattr(ds, source)(tmp_path)) == [("x",)]


def test_an_empty_table_from_pandas_is_passed_over(put, tmp_path):
    put("0.csv", '""\n')
    put("1.csv", ",a\n0,x\n")
    assert rows(ds.CSVDataset(tmp_path)) == [("0", "x")]


def test_an_empty_parquet_part_is_passed_over_with_a_warning(put, tmp_path, caplog):
    empty = put("0.parquet", b"")
    with pytest.raises(ValueError, match=r"0\.parquet is empty"):
        ds.ParquetDataset(tmp_path)
    parquet.write_table(pa.table({"a": [1]}), tmp_path / "1.parquet")
    assert rows(ds.ParquetDataset(tmp_path)) == [(1,)]
    assert f"passed over {empty}" in caplog.text
