"""The files that record_cases.py reads. MindSpore and TensorFlow write theirs themselves."""

import copy
import json
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np

ARCHIVE = Path(__file__).with_name("record_files.tar.xz")


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())


def pack(folder):
    with tarfile.open(ARCHIVE, "w:xz", format=tarfile.USTAR_FORMAT) as archive:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            member = tarfile.TarInfo(str(path.relative_to(folder)))
            member.size = path.stat().st_size
            with open(path, "rb") as file:
                archive.addfile(member, file)


def _png(number):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    lines = (b"\0" + bytes([number, 100, 200]) * 3) * 2
    chunks = b"IHDR" + struct.pack(">IIBBBBB", 3, 2, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(lines), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def write_with_mindspore(folder):
    from mindspore.mindrecord import FileWriter

    def write(name, types, *calls, shards=1, index=None):
        writer = FileWriter(str(folder / name), shards)
        writer.set_header_size(2**14)
        writer.set_page_size(2**15)
        shaped = {key: each if isinstance(each, tuple) else (each,) for key, each in types.items()}
        writer.add_schema({key: dict(zip(("type", "shape"), each)) for key, each in shaped.items()}, name)
        if index:
            writer.add_index(index)
        for rows in calls:
            writer.write_raw_data(rows)
        writer.commit()

    types = {
        "name": "string", "label": "int32", "big": "int64", "f": "float32", "d": "float64", "data": "bytes",
        "ids": ("int64", [-1]), "box": ("int32", [-1, 2]), "grid": ("float32", [2, 2]),
        "w": ("float64", [-1]),
    }  # fmt: skip
    rows = [
        {
            "name": "é" * i, "label": i - 1, "big": -(2**40) * i, "f": i / 3, "d": i / 7,
            "data": b"a\0b" * (i + 1),
            "ids": np.array([0, -1, 127, 128, -129, 2**15, -(2**31), 2**31, -(2**63)][: 9 - 3 * i]),
            "box": np.array([[i, -(2**31)], [300, 70000], [5, 6]][: i + 1], np.int32),
            "grid": np.full((2, 2), i / 3, np.float32), "w": np.arange(i + 1) / 3,
        }
        for i in range(3)
    ]  # fmt: skip
    write("types.mr", types, rows)
    rows = [{"label": i % 3, "n": i} for i in range(10)]
    write("set.mr", {"label": "int32", "n": "int64"}, rows[:7], rows[7:], shards=3, index=["label"])
    write("images.mr", {"image": "bytes", "n": "int32"}, [{"image": _png(i), "n": i} for i in range(2)])
    write("bytes.mr", {"b": "bytes"}, [{"b": each} for each in (b"ab\0\0", b"\0", b"abcde", b"\xff")])
    write("empty.mr", {"a": ("int32", [-1]), "b": "bytes", "c": ("float32", [-1, 2])},
          [{"a": np.zeros(0, np.int32), "b": b"", "c": np.zeros((0, 2), np.float32)}])  # fmt: skip
    write("lone.mr", {"ids": ("int32", [3])}, [{"ids": np.array([i, 300, -i], np.int32)} for i in range(3)])
    rows = [{"n": i, "pad": "x" * 3000, "v": np.full(2000 + i, i, np.float32)} for i in range(14)]
    write("pages.mr", {"n": "int32", "pad": "string", "v": ("float32", [-1])}, rows[:2], rows[2:9], rows[9:])
    rows = [{"n": i, "pad": "x" * 9000} for i in range(8)]
    write("rawpages.mr", {"n": "int32", "pad": "string"}, rows[:2], rows[2:])


def write_with_tensorflow(folder):
    import tensorflow as tf

    def feature(values):
        if values is None:
            return tf.train.Feature()
        if isinstance(values, np.ndarray):
            return tf.train.Feature(float_list=tf.train.FloatList(value=values))
        if values and isinstance(values[0], bytes):
            return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))
        return tf.train.Feature(int64_list=tf.train.Int64List(value=values))

    def write(name, rows, compression=""):
        with tf.io.TFRecordWriter(str(folder / name), compression) as writer:
            for row in rows:
                features = tf.train.Features(feature={key: feature(each) for key, each in row.items()})
                writer.write(tf.train.Example(features=features).SerializeToString(deterministic=True))

    rows = [
        {
            "n": [i], "ids": [1, 300, -1, 2**40][: 4 - i], "four": [i, 2, 3, 70000], "f": np.array([i / 3]),
            "fs": np.arange(4.0) + i, "text": ["é".encode() * (i + 1)], "words": [b"a", b"bcd"],
            "image": [_png(i)],
        }
        for i in range(3)
    ]  # fmt: skip
    write("types.tf", rows)
    write("empty.tf", [{"ints": [], "floats": np.zeros(0), "blank": [b""], "unset": None}])
    write("uneven.tf", [{"a": [0], "b": [1]}, {"a": [1]}])
    write("changing.tf", [{"a": [0]}, {"a": np.ones(1)}])
    for part, numbers in enumerate((range(4), range(4, 6), range(6, 11))):
        write(f"part{part}.tf", [{"n": [i]} for i in numbers])
    write("gzip.tf", [{"n": [i]} for i in range(4)], "GZIP")
    write("zlib.tf", [{"n": [i]} for i in range(4)], "ZLIB")


def _object(name, box, more=""):
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box))
    return f"<object><name>{name}</name>{more}<bndbox>{corners}</bndbox></object>"


def write_annotations(folder):
    from PIL import Image

    def put(name, content):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    names = {7: "b.x.png", 3: "a.png", 5: "unused.png", 9: "sub/c.png"}
    for number, name in names.items():
        put(f"coco/{name}", _png(number))
    polygons = [[1, 2, 3, 4, 5, 6.5], [1, 1, 2, 2, 3, 3, 4, 4]]
    notes = [
        {"image_id": 3, "category_id": 18, "iscrowd": 0, "segmentation": polygons},
        {
            "image_id": 7,
            "category_id": 2,
            "iscrowd": 1,
            "segmentation": {"counts": [1, 2, 3], "size": [2, 3]},
        },
        {"image_id": 3, "category_id": 2, "iscrowd": 0, "segmentation": polygons[:1]},
        {"image_id": 9, "category_id": 2, "iscrowd": 0, "segmentation": polygons[1:]},
    ]
    for i, note in enumerate(notes):
        note |= {"id": 10 - i, "bbox": [i, 1.5, 2, 3], "keypoints": [i, 2, 2, 0, 0, 0], "num_keypoints": i}
        segment = {
            "bbox": note["bbox"],
            "category_id": note["category_id"],
            "iscrowd": i % 2,
            "area": 6.7 + i,
        }
        note |= {"caption": "é caption " + "s" * i, "segments_info": [segment] * (1 + i % 2)}
    whole = {
        "images": [{"id": number, "file_name": name} for number, name in names.items()],
        "annotations": notes,
        "categories": [{"id": 18, "name": "dog", "isthing": 1}, {"id": 2, "name": "sky", "isthing": 0}],
    }
    for category in whole["categories"]:
        category["supercategory"] = "any"
    changes = {
        "all": lambda d: None,
        "no_iscrowd": lambda d: d["annotations"][1].pop("iscrowd"),
        "no_bbox": lambda d: d["annotations"][1].pop("bbox"),
        "no_categories": lambda d: d.pop("categories"),
        "no_notes": lambda d: d["annotations"].clear(),
        "no_supercategory": lambda d: d["categories"][0].pop("supercategory"),
        "no_polygon": lambda d: d["annotations"][0].update(segmentation=[]),
        "no_segments": lambda d: d["annotations"][3].update(segments_info=[]),
        "odd_category": lambda d: d["annotations"][0].update(category_id=4),
        "odd_image": lambda d: d["annotations"][0].update(image_id=4),
        "short_points": lambda d: d["annotations"][0].update(keypoints=[1, 2, 2]),
        "text_counts": lambda d: d["annotations"][1]["segmentation"].update(counts="123"),
        "twice": lambda d: d["images"].append(d["images"][0]),
    }
    for name, change in changes.items():
        change(changed := copy.deepcopy(whole))
        put(f"coco/{name}.json", json.dumps(changed))

    part = "<part><name>head</name><bndbox><xmin>9</xmin></bndbox></part>"
    objects = {
        "b": _object("dog", (1, 2, 3.5, 5), f"<difficult>1</difficult>{part}") + _object("cat", (2, 2, 4, 9)),
        "a": _object("person", (1, 1, 2, 2), "<truncated>1</truncated><difficult>0</difficult>"),
        "c.d": _object("cat", (3, 1, 4, 2)) + _object("", (3, 1, 4, 2)),
        "zero": _object("cat", (0, 1, 4, 2)),
        "flat": _object("cat", (4, 1, 4, 2)),
        "none": "",
    }
    for number, (name, text) in enumerate(objects.items()):
        put(f"voc/Annotations/{name}.xml", f"<annotation>{text}</annotation>")
        put(f"voc/JPEGImages/{name}.jpg", _png(number))
        mask = Image.fromarray(np.array([[0, 1, 2], [2, number % 3, 0]], np.uint8), "P")
        mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
        (folder / "voc/SegmentationClass").mkdir(exist_ok=True)
        mask.save(folder / f"voc/SegmentationClass/{name}.png")
    sets = {"train": "b\na\nc.d\n", "val": "c.d\r\na", "lost": "a\nlost\n"}
    for usage, text in (sets | {name: f"a\n{name}\n" for name in ("zero", "flat", "none")}).items():
        put(f"voc/ImageSets/Main/{usage}.txt", text)
        put(f"voc/ImageSets/Segmentation/{usage}.txt", text)

    n = {"type": "int32", "rank": 1, "shape": [1]}
    square = n | {"shape": [2, 2], "rank": 2}
    schemas = {
        "object": {"datasetType": "TF", "numRows": 2, "columns": {"n": n, "four": square}},
        "list": {"columns": [n | {"name": "n"}, {"name": "fs", "type": "float32", "rank": 1}]},
        "rank0": {"columns": {"n": {"type": "int64", "rank": 0}, "text": {"type": "string", "rank": 0}}},
        "rank2": {"columns": {"four": {"type": "int64", "rank": 2}}},
        "no_rank": {"columns": {"n": {"type": "int64"}}},
        "no_columns": {"numRows": 2},
        "rows": {"numRows": 2, "columns": {"n": n}},
        "many_rows": {"numRows": 50, "columns": {"n": n}},
        "no_rows": {"numRows": 0, "columns": {"n": n}},
    }  # fmt: skip
    for name, schema in schemas.items():
        put(f"schemas/{name}.json", json.dumps(schema))
