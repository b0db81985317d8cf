import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import re

import numpy as np
import pyarrow as pa
import pytest
from reading import split_rows, stream_rows

from mdpipe._readers import csv as csv_module
from mdpipe._readers import lines, splits
from mdpipe._readers.csv import CsvReader
from mdpipe._readers.files import find_files
from mdpipe._readers.text import JsonlReader, TextReader


@pytest.fixture
def put(tmp_path):
    def put(*contents):
        paths = [tmp_path / f"file{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return find_files(paths, ())

    return put


@pytest.fixture
def cut(monkeypatch):
    def cut(split_bytes, piece_bytes):
        monkeypatch.setattr(splits, "SPLIT_BYTES", split_bytes)
        monkeypatch.setattr(splits, "PIECE_BYTES", piece_bytes)
        monkeypatch.setattr(csv_module, "HEAD_BYTES", 8)

    return cut


def as_csv(files, delimiter=None, kinds=(), names=None, skip_rows=0, encoding=None):
    return CsvReader(files, delimiter, kinds, names, skip_rows, encoding)


def as_jsonl(files, columns=None, encoding=None):
    return JsonlReader(files, columns, encoding)


def as_text(files, encoding=None):
    return TextReader(files, encoding)


TABLE = 'id,text,score\n1,"café, ""au"" lait",2.5\n2,猫,-1e3\n3,"two\n\nlines",0.25\n'
TABLE_ROWS = [(1, 'café, "au" lait', 2.5), (2, "猫", -1000), (3, "two\n\nlines", 0.25)]
FORMATS = {
    "csv": (lambda files, **more: as_csv(files, kinds=[int, str, float], **more), TABLE, TABLE_ROWS),
    "jsonl": (as_jsonl, '{"a": 1, "b": "é"}\n{"b": "猫", "a": 2}\n', [(1, "é"), (2, "猫")]),
    "text": (as_text, "café\n a\u2028b \n猫\n", [("café",), (" a\u2028b ",), ("猫",)]),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "utf-16 big-endian": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32 with no mark": lambda text: text.encode("utf-32-be"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": lambda text: text[:-1],
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n", 1) + "\r\n\n",
    "gzip": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_reads_as_the_clean_one_however_it_was_saved(put, cut, kind, saved):
    make, text, rows = FORMATS[kind]
    assert stream_rows(make(put(SAVED[saved](text)))) == rows
    cut(11, 4)
    assert stream_rows(make(put(SAVED[saved](text)))) == rows


@pytest.mark.parametrize("kind", FORMATS)
def test_another_encoding_is_reported_and_can_be_named(put, kind):
    make, text, rows = FORMATS[kind]
    files = put(text.encode("cp1252", "replace"))
    assert re.search(r"file0, line [12]: it is not valid UTF-8; .*encoding", stream_rows(make(files))[0])
    assert stream_rows(make(files, encoding="cp1252"))[0] == rows[0]


@pytest.mark.parametrize("saved", ["gzip", "bzip2", "xz", "zstd"])
def test_a_truncated_archive_is_an_error(put, saved):
    packed = SAVED[saved]("".join(f"line {number}\n" for number in range(30_000)))
    with pytest.raises(ValueError, match="file0 is truncated"):
        stream_rows(as_text(put(packed[:-20])))


def test_a_file_cut_short_while_it_is_read_is_an_error(put, cut):
    cut(1000, 10)
    files = put("line\n" * 100)
    pieces = as_text(files).read(0, 0)
    next(pieces)
    os.truncate(files[0].path, 50)
    with pytest.raises(OSError, match="file0 has changed"):
        list(pieces)


def test_limits_of_size_are_refused(put, cut, monkeypatch):
    cut(50, 20)
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 100)
    monkeypatch.setattr(csv_module, "MAX_RECORD_BYTES", 100)
    with pytest.raises(ValueError, match="file0 has a line longer than the limit of 100"):
        stream_rows(as_text(put("x" * 500)))
    # A later split must never take the inside of a long field for rows, unless the run ends with an error.
    for length in range(22, 32):
        reader = as_csv(put('a,b\n1,2\n3,"' + "x,y\n" * length + '"\n'))
        if 3 + 4 * length <= 100:
            assert stream_rows(reader) == [("1", "2"), ("3", "x,y\n" * length)]
        else:
            with pytest.raises(ValueError, match="line 3: a quote is still open after 100 bytes"):
                split_rows(reader, 0)


def test_files_are_found_by_path_glob_or_folder(tmp_path):
    root = tmp_path / "data [1]"
    for name in ["b.CSV", "a.csv.gz", "sub/c.csv", "_temporary/d.csv", "._a.csv", "notes.md"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x")

    def found(given):
        return [os.path.relpath(file.path, root) for file in find_files(given, (".csv",), ("", ".gz"))]

    assert found(root) == ["a.csv.gz", "b.CSV", "sub/c.csv"]
    assert found([root / "notes.md", str(tmp_path / "*/sub/*")]) == ["notes.md", "sub/c.csv"]
    with pytest.raises(ValueError, match=r"no file matches .*e\.csv"):
        found(root / "e.csv")
    (root / "e.csv").touch()
    with pytest.raises(ValueError, match=r"e\.csv is empty"):
        found(root / "e.csv")
    assert found(root) == ["a.csv.gz", "b.CSV", "sub/c.csv"]


@pytest.mark.parametrize(
    "text",
    [
        "a;b;c\n1,5;x;y\n2,5;z;\n",
        "a\tb\tc\n1,5\tx\ty\n2,5\tz\t\n",
        'sep=|\na|b|c\n"1,5"|x|y\n2,5|z|\n',
        '"a","b","c"\n"1,5","x","y"\n"2,5","z",""\n',
        'a, b, c\n"1,5", "x", y\n"2,5", z, \n',
        "a ;b ;c ;\n1,5;x;y;\n2,5;z;;\n",
        'a;b;"c\n"\r1,5;x;y\r2,5;z;\r',
        "a;b;c\n1,5;x;y;\n2,5;z;;\n",
        "a;b;c\n1,5;x;y\n;;\n  \n2,5;z;\n;;\n",
        "Results for May\na;b;c\n1,5;x;y\n2,5;z;\n",
        "Results, May;;\nExported;today;\n;;\na;b;c\n1,5;x;y\n2,5;z;\n",
    ],
)
def test_csv_dialects_and_titles(put, text):
    reader = as_csv(put(text))
    assert reader.columns == ("a", "b", "c")
    assert stream_rows(reader) == [("1,5", "x", "y"), ("2,5", "z", "")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Title\na,b\n1,2\n", "line 1: it names 1 of the 2 columns.*skip_rows=1"),
        ("text\nhello, world\nyes, sir\n", "line 1: it names 1 of the 2 columns"),
        ("a,b\n1,2,3\n4,5,6\n", "line 1: it names 2 of the 3 columns"),
        ("left,,right,\na,b,c,d\n1,2,3,4\n", "line 1: .*skip_rows=1"),
        ("a,b;c\n1,2;3\n", "could be separated by ',' or ';'"),
        ("\na,a\n1,2\n", "line 2: the header has the column 'a' twice"),
        ('"a,b\n1,2\n', "line 1: the quote that opens field 1 is never closed"),
        ("\n\n", "has no header"),
        (b"PK\x03\x04", "Excel workbook"),
    ],
)
def test_an_ambiguous_csv_is_refused_at_once(put, text, words):
    with pytest.raises(ValueError, match=f"file0.*{words}"):
        as_csv(put(text))


def test_csv_options_settle_what_is_ambiguous(put):
    assert stream_rows(as_csv(put("Title\na,b\n1,2\n"), skip_rows=1)) == [("1", "2")]
    assert stream_rows(as_csv(put("a;b\n1;2\n"), ",")) == [("1;2",)]
    assert stream_rows(as_csv(put("a;b\n1;2\n"), names=["x", "y"])) == [("a", "b"), ("1", "2")]
    assert stream_rows(as_csv(put('t\nyes; no\n""\nno\n'))) == [("yes; no",), ("",), ("no",)]
    assert as_csv(put(",a\n0,1\n")).columns == ("column_0", "a")
    assert stream_rows(as_csv(put("a,b\n"))) == []


@pytest.mark.parametrize("length", range(8186, 8194))
def test_a_header_that_ends_near_a_buffers_end_in_utf16(put, length):
    assert stream_rows(as_csv(put(("a," + "b" * (length - 3) + "\n1,2\n").encode("utf-16")))) == [("1", "2")]


def test_csv_files_are_matched_by_column_name(put):
    assert stream_rows(as_csv(put("a,b\n1,x\n", "b;a\ny;2\n"), kinds=[int])) == [(1, "x"), (2, "y")]
    with pytest.raises(ValueError, match=r"file1 has the columns \['a', 'c'\], but .*file0"):
        as_csv(put("a,b\n1,2\n", "a,c\n1,2\n"))


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("1,2", "it has 2 fields"),
        ("1,2,x,y", "it has 4 fields"),
        ("1,2,x,", "it has 4 fields"),
        (",2,x", "column 'a' is empty"),
        ("1.5,2,x", "'1.5', which is not a plain whole number"),
        ("0x10,2,x", "'0x10', which is not a plain whole number"),
        ("3000000000,2,x", "does not fit int32"),
        ("1,1e39,x", "does not fit float32"),
        ('1,"2,5",x', "'2,5', which is not a number"),
        ('1,2,"x"y', "text follows the closing quote of field 3"),
    ],
)
def test_a_bad_csv_row_is_named_and_spoils_no_other(put, cut, row, words):
    text = 'a,b,c\n1,2,"x\ny"\n\n3,4,z\n' + row + "\n 5 ,+6,w\n"
    for sizes in ((999, 999), (9, 4)):
        cut(*sizes)
        *before, bad, after = stream_rows(as_csv(put(text), kinds=[int, float]))
        assert [*before, after] == [(1, 2, "x\ny"), (3, 4, "z"), (5, 6, "w")]
        assert re.search(f"file0, line 6: .*{words}", bad)
        assert (before[0][0].dtype, after[1].dtype) == (np.int32, np.float32)


@pytest.mark.parametrize("seed", range(12))
def test_csv_splits_agree_with_the_standard_library(put, cut, seed):
    rng = random.Random(seed)
    alphabet = rng.choice(['ab ,"\n', ",\n", '"\n', 'abcdefgh\n"'])
    rows = [("".join(rng.choices(alphabet, k=rng.randrange(25))), "\n" * (n % 2) + ",") for n in range(25)]
    out = io.StringIO()
    csv.writer(out, quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])).writerows([("a", "b"), *rows])
    cut(rng.randrange(5, 120), rng.randrange(1, 60))
    assert stream_rows(as_csv(put(out.getvalue()), ",")) == rows


@pytest.mark.parametrize("seed", range(25))
def test_even_malformed_csv_never_depends_on_where_splits_end(put, cut, monkeypatch, seed):
    rng = random.Random(seed)
    cells = [
        "1",
        " 2",
        "-0",
        "+3",
        "4.0",
        "1e2",
        "",
        " ",
        "x",
        '5"',
        '"6"',
        '"7\n"',
        '"',
        '""',
        "nan",
        "\r",
        "\0",
    ]
    rows = [",".join(rng.choices(cells, k=rng.choice([2, 2, 2, 1, 3]))) for _ in range(30)]
    files = put("1,2\n" * 3 + "\n".join(rows))
    kinds = rng.choices([int, float, str, str], k=2)
    with monkeypatch.context() as row_by_row:
        row_by_row.setattr(CsvReader, "_arrow_table", lambda *_: None)
        expected = repr(stream_rows(as_csv(files, ",", kinds, ["a", "b"])))
    cut(rng.randrange(5, 60), rng.choice([1, 1, 12]))
    assert repr(stream_rows(as_csv(files, ",", kinds, ["a", "b"]))) == expected


@pytest.mark.parametrize("sizes", [(999, 999), (60, 1), (7, 30)])
def test_json_values_never_depend_on_their_neighbours(put, cut, sizes):
    values = [1, 2.5, True, 2**70, "2024-01-02", {"a": 1}, {"b": [1, 2.5]}, [], [1], None, 3, 4]
    cut(*sizes)
    rows = stream_rows(as_jsonl(put("".join(json.dumps({"x": each}) + "\n" for each in values) + '{"y": 0}')))
    found = [x.item() if isinstance(x, np.generic) else x for x, _ in rows]
    assert repr(found) == repr([*values, None])
    assert [y for _, y in rows] == [None] * len(values) + [0]


@pytest.mark.parametrize("line", ['{"a": ', '{"a": 1}{"a": 2}', "5", "[" * 2000, "// note"], ids=range(5))
def test_a_bad_json_line_is_named_and_spoils_no_other(put, cut, line):
    cut(10, 10)
    first, bad, last = stream_rows(as_jsonl(put('{"a": 1}\n \n' + line + '\n{"a": 2}\n')))
    assert (first, last) == ((1,), (2,))
    assert "file0, line 3: " in bad


def test_json_fields_are_never_dropped_or_invented_in_silence(put):
    files = put(json.dumps({"a": "x" * 300_000}) + '\n{"a": "y", "late": 1}\n')
    assert re.search(r"line 2: it has the fields \['late'\].*columns", stream_rows(as_jsonl(files))[1])
    assert stream_rows(as_jsonl(files, ["late", "a"]))[1] == (1, "y")
    with pytest.raises(ValueError, match=r"no field \['b'\]; they have \['a'\]"):
        as_jsonl(files, ["b"])
    with pytest.raises(ValueError, match="line 1: it begins a JSON array"):
        as_jsonl(put('[\n{"a": 1}\n]'))
