"""`ds.WebDataset`: its keys, fields, shards and other tools' indexes."""

import gzip
import io
import json
import pickle
import tarfile

import numpy as np
import pytest
from PIL import Image
from reading import split_rows, stream_rows
from shard_files import numbered, special, tar_bytes, write_shards
from support import first_column, plain, rows_of

import mdpipe as ds
from mdpipe._readers import samples, splits
from mdpipe.sources import check_reader


@pytest.fixture(autouse=True)
def inline():
    ds.config.set_debug_mode(True)


def npy(array, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, **options)
    return file.getvalue()


def shard(tmp_path, members, columns=None, **options):
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    return ds.WebDataset(tmp_path / "a.tar", columns, shuffle=False, **options)


def no_scan(monkeypatch):
    monkeypatch.setattr(samples, "scan", lambda file: pytest.fail(f"{file.path} was scanned"))


def test_samples_are_adjacent_members_with_one_key(tmp_path):
    members = [
        ("__meta__/x.txt", b"no"),
        special("d.e", tarfile.DIRTYPE),
        ("d.e/x.seg.TXT", b"1"),
        ("README", b"no"),
        ("d.e/._x.seg.txt", b"macOS"),
        special("d.e/x.link", tarfile.SYMTYPE, linkname="x"),
        ("d.e/x.cls", b"1\n"),
        *[(f"{key}.{field}", b"2") for key in ("./y", "d.e/x") for field in ("cls", "seg.txt")],
    ]
    assert shard(tmp_path, members).get_col_names() == ["seg.txt", "cls"]
    data = shard(tmp_path, members, ["__key__", "cls", "seg.txt", "__url__"])
    expected = [("d.e/x", 1, "1"), ("./y", 2, "2"), ("d.e/x", 2, "2")]
    assert stream_rows(data._reader) == [(*row, str(tmp_path / "a.tar")) for row in expected]


def test_fields_are_decoded_by_extension_and_pickles_never(tmp_path):
    array = np.arange(6, dtype=">i2").reshape(2, 3)
    fields = {
        "cls": (b"-7", np.array(-7)),
        "txt": ("é\n".encode(), "é\n"),
        "meta.json": (b'{"a": [1, null]}', {"a": [1, None]}),
        "npy": (npy(array), array),
        "f.npy": (npy(np.asfortranarray(array)), array),
        "v2.npy": (npy(array, version=(2, 0)), array),
        "txt.gz": (gzip.compress(b"packed"), "packed"),
        "pkl": (pickle.dumps([1]), pickle.dumps([1])),
        "jpg": (b"\xff\xd8\0", b"\xff\xd8\0"),
        "empty": (b"", b""),
    }
    (row,) = rows_of(shard(tmp_path, [(f"k.{field}", content) for field, (content, _) in fields.items()]))
    assert plain(row) == plain([value for _, value in fields.values()])


def test_images_are_decoded_when_asked(tmp_path):
    pixels, file = np.arange(24, dtype=np.uint8).reshape(2, 4, 3), io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    members = [("a.png", file.getvalue()), ("a.cls", b"1"), ("b.jpg", file.getvalue()), ("b.cls", b"2")]
    data = shard(tmp_path, members, ["jpg;png", "cls"], decode=True)
    assert data.get_col_names() == ["jpg", "cls"]
    for each in (data, ds.deserialize(ds.serialize(data))):
        assert plain(rows_of(each)) == plain([[pixels, np.array(1)], [pixels, np.array(2)]])
    with pytest.raises(ValueError, match="decode=True needs a field such as jpg"):
        shard(tmp_path, members, "cls", decode=True)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([("b.cls", b"1")], r"lacks the field 'npy'; it has \['cls'\]"),
        ([("b.cls", b"1"), ("b.CLS", b"1")], "has the field 'cls' twice"),
        ([("b.cls", b"one"), ("b.npy", b"")], "'cls' that cannot be decoded"),
        ([("b.cls", b"1"), ("b.npy", npy(np.array([{}])))], "allow_pickle"),
        ([("b.cls", b"1"), ("b.npy", npy(np.ones(9))[:-1])], "'npy' that cannot be decoded"),
    ],
)
def test_a_bad_sample_is_one_bad_row(tmp_path, bad, message):
    good = [[(f"{key}.cls", b"0"), (f"{key}.npy", npy(np.ones(1)))] for key in "ac"]
    data = shard(tmp_path, good[0] + bad + good[1], ["__key__", "cls", "npy"])
    with pytest.raises(ds.PipelineError, match=f"the sample 'b' of .*a.tar.*{message}"):
        rows_of(data)
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
    assert [row[0] for row in rows_of(data)] == ["a", "c"]


def test_a_rare_field_among_the_first_is_left_out_with_a_warning(tmp_path, caplog):
    assert shard(tmp_path, [("00000.note", b""), *numbered(range(3))]).get_col_names() == ["cls", "bin"]
    assert "have ['note']" in caplog.text


@pytest.mark.parametrize("packing", ["", "gz", "bz2", "xz", "zst"])
def test_shards_keep_the_contract_however_they_are_packed(tmp_path, monkeypatch, packing):
    from xopen import xopen

    monkeypatch.setattr(splits, "PIECE_BYTES", 2**14)
    for number, members in enumerate(
        [[], [("BZh91AY&SY", b""), *numbered(range(9))], numbered(range(9, 20))]
    ):
        with xopen(tmp_path / f"{number}.tar.{packing}".rstrip("."), "wb", threads=0) as file:
            file.write(tar_bytes(members, tarfile.GNU_FORMAT))
    assert first_column(ds.WebDataset(tmp_path, shuffle=False)) == list(range(20))
    assert [row[0] for row in stream_rows(ds.WebDataset(tmp_path)._reader)] == list(range(20))
    if not packing:
        check_reader(lambda: ds.WebDataset(tmp_path)._reader)


@pytest.mark.parametrize(
    ("suffix", "mode", "seeks"), [(".tar", "w", True), (".tgz", "w:gz", False), (".tar", "w:gz", False)]
)
def test_unparsed_rows_are_the_same_rows_with_and_without_an_index(tmp_path, suffix, mode, seeks):
    write_shards(tmp_path, 2, 9, suffix=suffix, mode=mode)
    reader = ds.WebDataset(tmp_path, ["__url__", "cls", "bin"], shuffle=False)._reader
    stored = reader.unparsed()

    def parsed(pieces):
        return [row for each in pieces for row in zip(*reader.parse_rows(each, np.ones(len(each[0]), int)))]

    assert not stored.has_index() and stored.can_seek(1) == seeks
    streamed = parsed(stored.read(1, 0))
    assert stored.count_all().tolist() == [9, 9] and stored.has_index()
    assert streamed == split_rows(reader, 1) and [row[1] for row in streamed] == list(range(9, 18))
    assert parsed(stored.read_between(1, 3, 7)) == streamed[3:7]
    assert [row for each in reader.read_between(1, 3, 7) for row in zip(*each)] == streamed[3:7]


def test_braces_separators_and_variables(tmp_path, monkeypatch):
    write_shards(tmp_path, 12, 1)
    monkeypatch.setenv("WDS_ROOT", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for given, expected in [
        (tmp_path / "s-{008..010}.tar", [8, 9, 10]),
        ("${ROOT}/s-00{1,3}.tar::s-011.tar", [1, 3, 11]),
        (["s-01*.tar", "s-00{0..1}.tar"], [0, 1, 10, 11]),
    ]:
        assert first_column(ds.WebDataset(given, shuffle=False)) == expected
    (tmp_path / "text.tar").write_text("no archive\n" * 100)
    for given, message in [
        ("s-{011..012}.tar", "no file matches .*s-012.tar"),
        ("s-{0..1.tar", "braces"),
        ("${NONE}/a.tar", "WDS_NONE is not set"),
        ("pipe:touch ran", "no shell is run"),
        ("text.tar", "text.tar is truncated, damaged or not a tar archive: at byte 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            ds.WebDataset(given)
    assert not (tmp_path / "ran").exists()


def test_a_cut_shard_gives_its_whole_rows_and_then_an_error(tmp_path, caplog):
    (path,) = write_shards(tmp_path, 1, 40)
    data, bounds = path.read_bytes(), samples.scan(ds.WebDataset(path)._reader._files[0])
    path.write_bytes(data[: bounds[30] + 2600])
    seen = []
    with pytest.raises(ds.PipelineError, match=rf"s-000.tar is truncated.*at byte {bounds[30] + 2048}"):
        for row in ds.WebDataset(path, "cls", shuffle=False):
            seen.append(int(row[0]))
    assert seen == list(range(30))
    path.write_bytes(data[: bounds[30]])
    assert len(rows_of(ds.WebDataset(path, shuffle=False))) == 30
    assert "may have been cut short" in caplog.text


def test_ranks_share_one_shard_and_a_resume_goes_on(tmp_path, backend):
    write_shards(tmp_path, 1, 30)
    data = ds.WebDataset(tmp_path, "cls", shuffle=False, num_shards=3, shard_id=1)
    with data.create_tuple_iterator() as rows:
        before = [int(next(rows)[0]) for _ in range(4)]
        state = rows.state_dict()
        after = [int(row[0]) for row in rows]
        rows.load_state_dict(state)
        assert [int(row[0]) for row in rows] == after
    assert before + after == list(range(10, 20))


def wids_list(paths, rows, **more):
    shards = [{"url": path.name, "nsamples": rows, "filesize": path.stat().st_size} for path in paths]
    return json.dumps({"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": shards, **more})


def test_a_wids_list_gives_the_shards_and_their_counts(tmp_path, monkeypatch):
    paths = write_shards(tmp_path / "data", 3, 5)
    no_scan(monkeypatch)
    (tmp_path / "list.json").write_text(wids_list(paths[:0:-1], 5, base="data"))
    data = ds.WebDataset(tmp_path / "list.json", shuffle=False)
    assert len(data) == 10 and first_column(data) == list(range(5, 15))
    (tmp_path / "data/shardindex.json").write_text(wids_list(paths, 5))
    assert len(ds.WebDataset(tmp_path / "data")) == 15
    (tmp_path / "data/shardindex.json").write_text(wids_list(paths, 4))
    with pytest.raises(ds.PipelineError, match="has 5 rows, but its index or list of shards says 4"):
        rows_of(ds.WebDataset(tmp_path / "data", shuffle=False))
    (tmp_path / "list.json").write_text('{"wids_version": 1}')
    with pytest.raises(ValueError, match="not a wids list of shards: it lacks 'shardlist'"):
        ds.WebDataset(tmp_path / "list.json")


def test_a_wids_list_beside_shards_that_have_changed_is_not_used(tmp_path):
    (tmp_path / "shardindex.json").write_text(wids_list(write_shards(tmp_path, 2, 5), 5))
    write_shards(tmp_path, 2, 9)
    assert len(ds.WebDataset(tmp_path)) == 18


def write_dali_index(path):
    lines = {}
    with tarfile.open(path) as file:
        for each in file:
            key, _, field = each.name.partition(".")
            lines.setdefault(key, []).append(f"{field} {each.offset_data} {each.size} {each.name}")
    path.with_suffix(".idx").write_text(
        f"v1.2 {len(lines)}\n" + "".join(" ".join(x) + "\n" for x in lines.values())
    )


def test_a_dali_index_gives_the_offsets_unless_it_is_stale(tmp_path, monkeypatch, caplog):
    path = tmp_path / "a.tar"
    path.write_bytes(tar_bytes([("README", b"DALI takes this for a sample"), *numbered(range(6))]))
    write_dali_index(path)
    scanned = samples.scan(ds.WebDataset(path)._reader._files[0])
    with monkeypatch.context() as patch:
        no_scan(patch)
        reader = ds.WebDataset(path, "cls", shuffle=False)._reader
        assert split_rows(reader, 0, 4) == [(4,), (5,)]
        assert reader.index.stored(0).tolist() == list(scanned)
    for rows in (5, 7):
        path.write_bytes(tar_bytes([("README", b"x"), *numbered(range(rows))]))
        caplog.clear()
        assert len(ds.WebDataset(path)) == rows
        assert "a.idx does not describe" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_rows_equal_those_of_the_webdataset_package(tmp_path, name):
    wds = pytest.importorskip("webdataset")
    rng, path = np.random.default_rng(0), str(tmp_path / name)
    with wds.TarWriter(path) as writer:
        for number in range(60):
            key = rng.choice(["", "./", "a.b/", "字/", "long/" * 60, "__x/"]) + str(
                number // 2 % 7 + number % 2
            )
            values = {
                "cls": number,
                "TXT": "é" * number,
                "a.json": {"n": [number, None]},
                "npy": rng.random((number % 3, 2)).astype("f4"),
                "bin": rng.bytes(number * 37),
                "b.txt.gz": "packed",
            }
            writer.write({"__key__": f"{key}_{number % 5}", **values})
    expected = list(wds.WebDataset(path, shardshuffle=False).decode())
    columns = ["__key__", "__url__", "cls", "txt", "a.json", "npy", "bin", "b.txt.gz"]
    found = stream_rows(ds.WebDataset(path, columns)._reader)
    assert len(found) == 60
    assert plain([list(row) for row in found]) == plain([[row[name] for name in columns] for row in expected])
