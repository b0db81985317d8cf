"""The tar parser, beside `tarfile` and under damage."""

import contextlib
import gzip
import io
import random
import tarfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import split_rows
from shard_files import numbered, special, tar_bytes

from mdpipe._readers import tar, tar_bulk
from mdpipe._readers.files import DataFile
from mdpipe._readers.webdataset import WebDatasetReader

FORMATS = (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)


def parsed(data, **options):
    return [member[:2] for member in tar.members(io.BytesIO(data), **options)]


def resealed(data, at=0, signed=False):
    """With a right checksum in the header at this offset."""
    header = bytearray(data[at : at + 512])
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % max(0, sum(memoryview(header).cast("b" if signed else "B")))
    return data[:at] + bytes(header) + data[at + 512 :]


PARTS = st.text("ab. =é\n字", min_size=1, max_size=30) | st.just("x" * 90) | st.just("a path=b")
NAMES = st.lists(PARTS, min_size=1, max_size=3).map("/".join)
FILES = st.tuples(
    NAMES, st.sampled_from([0, 1, 511, 512, 513, 1024, 9000]).map(bytes) | st.binary(max_size=40)
)
OTHERS = st.builds(
    special,
    NAMES,
    st.sampled_from([tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE]),
    linkname=NAMES,
)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.lists(FILES | OTHERS, max_size=6), st.sampled_from(FORMATS))
def test_members_are_those_that_tarfile_finds(members, format):
    try:
        data = tar_bytes(members, format)
    except ValueError:  # a name that is too long for ustar
        data = tar_bytes(members)
    with tarfile.open(fileobj=io.BytesIO(data)) as file:
        regular = [each for each in file if each.isreg()]
        expected = [(each.name.encode(), file.extractfile(each).read()) for each in regular]
    assert parsed(data) == expected
    ends = [each.offset_data + tar.padded(each.size) for each in regular]
    for size in (None, len(data)):
        assert [end for _, _, end in tar.members(io.BytesIO(data), 0, -1, size)] == ends


def test_the_rarer_forms_of_a_header():
    data = tar_bytes([("é.txt", b"abc")], tarfile.GNU_FORMAT)
    expected = [("é.txt".encode(), b"abc")]
    assert parsed(resealed(data, signed=True)) == expected
    assert parsed(resealed(data[:124] + b"\x80" + (3).to_bytes(11, "big") + data[136:])) == expected
    assert parsed(resealed(data[:124] + b"         3 \0" + data[136:])) == expected
    assert parsed(resealed(data[:345] + b"14712345670\0" + data[357:])) == expected  # GNU's atime, no prefix
    assert parsed(resealed(data[:156] + b"\0" + data[157:257] + bytes(255) + data[512:])) == expected  # V7
    sized = special("a.txt", tarfile.REGTYPE, pax_headers={"size": "3"}).tobuf(tarfile.PAX_FORMAT)
    assert parsed(sized + b"abc".ljust(512, b"\0")) == [(b"a.txt", b"abc")]
    assert parsed(tarfile.TarInfo.create_pax_global_header({"comment": "git"}) + data) == expected
    assert parsed(data + data) == expected * 2


@pytest.mark.parametrize(
    ("info", "message"),
    [
        (special("a.bin", tarfile.GNUTYPE_SPARSE), "'a.bin' is a sparse file"),
        (special("a.bin", tarfile.REGTYPE, pax_headers={"GNU.sparse.major": "1"}), "is a sparse file"),
        (special("a.bin", tarfile.REGTYPE, pax_headers={"size": "-1"}), "pax header is malformed"),
        (special("a.bin", tarfile.REGTYPE, size=2**62), "ends inside 'a.bin'"),
        (special("a.bin", tarfile.XHDTYPE, size=2**30), "the limit is 1 MiB"),
    ],
)
def test_what_cannot_be_read_is_named(info, message):
    with pytest.raises(tar.Damaged, match=message):
        parsed(info.tobuf(tarfile.PAX_FORMAT) + bytes(1024))


@pytest.mark.parametrize("format", FORMATS)
def test_damage_to_a_header_is_never_silent(format):
    members = [(f"{'d' * 95}/{name}", content) for name, content in numbered(range(3))]
    members.append(("large.bin", bytes(9000)))
    data, rng = tar_bytes(members, format), random.Random(format)
    whole = parsed(data)
    headers = [at for at in range(0, len(data), 512) if tar.is_header(data[at : at + 512])]
    for _ in range(300):
        start = rng.choice(headers)
        at = start + rng.choice([*range(148), *range(156, 512)])
        with pytest.raises(tar.Damaged, match=f"at byte {start}, there is no tar header"):
            parsed(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
    ends = [end for _, _, end in tar.members(io.BytesIO(data))]
    for cut in {*range(1, ends[-1], 97), *headers} - {0, *ends}:
        for options in ({}, {"largest": -1}, {"largest": -1, "size": cut}):
            with pytest.raises(tar.Damaged, match="it ends"):
                parsed(data[:cut], **options)
    assert parsed(data[: ends[-1]]) == whole


@pytest.mark.parametrize("packed", [False, True])
def test_a_fuzzed_shard_gives_rows_or_an_error_that_names_it(tmp_path, packed):
    fields = [(f"{'d' * 120}/a.json", b'{"a": [1]}'), ("b.npy", b"\x93NUMPY\1\0\x02\0{}"), ("b.txt.gz", b"x")]
    data, rng, outcomes = tar_bytes([*numbered(range(4)), *fields]), random.Random(1), set()
    headers = [at for at in range(0, len(data), 512) if tar.is_header(data[at : at + 512])]
    for number in range(250):
        damaged = bytearray(gzip.compress(data, mtime=0) if packed else data)
        start = 0 if packed else rng.choice(headers)
        for _ in range(rng.randint(1, 3)):
            at = (
                rng.randrange(len(damaged))
                if packed
                else start + rng.choice([0, 124, 130, 156, 345, 512, 515])
            )
            damaged[at : at + 1] = rng.choice([b"\0", b"\x80", b"\xff", b"7", b"x", b"L", b"-", b" ", b"."])
        path = tmp_path / f"{number}.tar"
        path.write_bytes(damaged if packed else resealed(bytes(damaged), start))
        try:
            reader = WebDatasetReader([DataFile.at(str(path))], ["cls", "bin"])
            rows = split_rows(reader, 0)
        except ValueError as error:
            assert str(path) in str(error)
            outcomes.add("refused")
            continue
        outcomes.add("read")
        assert reader.count(0) == len(rows) and split_rows(reader, 0, 2) == rows[2:]
        if packed:
            assert [row[0] for row in rows[:4]] == [0, 1, 2, 3]
    assert outcomes == {"read", "refused"}


def both_ways(path):
    """The rows of a shard up to any error, and its error: a sample at a time, and as a shuffle reads them."""
    reader, found = WebDatasetReader([DataFile.at(str(path))], ["__key__", "cls", "bin"]), []

    def parsed_in_bulk():
        for piece in reader.unparsed().read(0, 0):
            try:
                yield reader.parse_rows(piece, np.zeros(len(piece[0]), int))
            except ValueError:
                for row in zip(*piece):
                    with contextlib.suppress(ValueError):
                        yield reader.parse_rows([[value] for value in row], np.zeros(1, int))

    for pieces in (reader.read(0, 0), parsed_in_bulk()):
        rows, error = [], None
        try:
            for piece in pieces:
                rows += zip(*piece) if isinstance(piece, list) else ()
        except ValueError as raised:
            error = str(raised)
        found.append((rows, error))
    return found


ODD = [
    [],
    [special("a.folder", tarfile.DIRTYPE), ("README", b"x"), ("d/._00.cls", b"x")],
    [("__meta__/a.cls", b"1")],
    [("x" * 120 + ".cls", b"1"), ("x" * 120 + ".bin", b"")],
    [("é.d/UP.CLS", b"1"), ("é.d/UP.Bin", tar_bytes([("inner.cls", b"2")]))],
    [("twice.cls", b"1"), ("twice.CLS", b"2"), ("twice.bin", b"")],
    [("lacks.cls", b"1"), ("word.cls", b"one"), ("word.bin", b"")],
    [("large.bin", bytes(300_000)), ("large.cls", b"3")],
    [special("link.cls", tarfile.SYMTYPE, linkname="a")],
]


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("odd", range(len(ODD)))
def test_small_samples_are_read_in_bulk_as_they_are_singly(tmp_path, monkeypatch, format, odd):
    data = tar_bytes([*numbered(range(250)), *ODD[odd], *numbered(range(250, 300))], format)
    results, alike = [], tar_bulk.alike
    monkeypatch.setattr(tar_bulk, "alike", lambda rows: results.append(alike(rows)) or results[-1])
    (path := tmp_path / "a.tar").write_bytes(data)
    singly, in_bulk = both_ways(path)
    assert singly == in_bulk and len(singly[0]) >= 300 and any(results)
    chance = random.Random(odd)
    for _ in range(6):
        at = 512 * chance.randrange(200, len(data) // 512) + chance.choice([0, 3, 130, 150, 156, 258])
        path.write_bytes(chance.choice([data[:at], data[:at] + b"\1" + data[at + 1 :]]))
        singly, in_bulk = both_ways(path)
        assert singly == in_bulk
