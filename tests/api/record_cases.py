"""Expressions about record files, COCO and VOC, whose answers scripts/differential_records.py records."""

# ruff: noqa: E501 (a case is one line)

import json

import numpy as np


def scope(ds, dtype, folder):
    """The names that expressions may use."""

    def at(names):
        return str(folder / names) if isinstance(names, str) else [at(name) for name in names]

    def schema(*columns):
        made = ds.Schema()
        for column in columns:
            made.add_column(*column)
        return made

    def after(made, method, *arguments):
        getattr(made, method)(*arguments)
        return made

    def ordered(source):
        return lambda *given, **more: source(
            *given, **({} if "sampler" in more else {"shuffle": False}) | more
        )

    def column(data, name="n"):
        return [int(row[name].ravel()[0]) for row in data.create_dict_iterator(1, True)]

    return {
        "ds": ds, "v": ds.vision, "np": np, "json": json, "dtype": dtype, "at": at, "schema": schema,
        "after": after, "column": column, "PARTS": ["part2.tf", "part0.tf", "part1.tf"],
        "tf": ordered(lambda names, *given, **more: ds.TFRecordDataset(at(names), *given, **more)),
        "mind": ordered(lambda names, *given, **more: ds.MindDataset(at(names), *given, **more)),
        "coco": ordered(lambda name, *given, **more: ds.CocoDataset(at("coco"), at(f"coco/{name}.json"), *given, **more)),
        "voc": ordered(lambda *given, **more: ds.VOCDataset(at("voc"), *given, **more)),
    }  # fmt: skip


_COLUMNS = """
    'n','int32' 'n','uint8',[1] 'n','int64',[] 'n',dtype.int16,[1,1] 'n','float32' 'n','bool' 'n','string'
    'four','int32',[2,2] 'four','int64',[-1,2] 'four','int64',[2,-1] 'four','int16' 'four','int64',[3]
    'four','int64',[5] 'four','int64',[-1,3] 'four','int64',[-1,-1] 'four','int64',[] 'ids','uint64',[-1]
    'f','float32',[] 'f','float64' 'f','int32' 'fs','float32',[2,2] 'fs','float32',[2] 'lost','int32'
    'text','string' 'text','string',[] 'text','string',[1] 'text','uint8' 'text','int8',[-1] 'text','int32'
    'text','uint8',[-1,8] 'text','uint8',[8] 'text','bytes' 'words','string' 'words','string',[2,1]
    'words','uint8',[2,3] 'words','uint8',[-1,4] 'words','uint8',[-1,2] 'words','uint8',[2,-1]
    'words','uint8',[-1,2,2] 'words','uint8' 'words','uint8',[2] 'words','uint8',[-1] 'text','uint8',[1]
    'text','uint8',[-1] 'text','uint8',[] 'words','uint8',[2,2]
"""
_PAD = "padded_sample={'n': -1}, columns_list=['n']"
_PAD_ALL = "{'name': 'p', 'f': 0.5, 'data': b'xy', 'box': np.ones((1, 2), np.int32), 'w': np.ones(2)}"

TFRECORD = [
    "tf('types.tf')",
    "tf('types.tf', columns_list=['n', 'fs']).batch(2)",
    "tf('types.tf', columns_list=['image']).map(v.Decode())",
    "tf('types.tf', columns_list=['lost'])",
    "tf('types.tf', schema(('n', 'int32'), ('f', 'float32')))",
    "tf('types.tf', schema(('n', 'int32'), ('f', 'float32'), ('ids', 'int64')), ['ids', 'n'])",
    "tf('types.tf', schema(('n', 'int32')), ['f'])",
    "tf('types.tf', schema(('text', 'string'))).batch(2)",
    "tf('part1.tf', schema())",
    "tf('types.tf', schema(('text', 'uint8', [2])), num_samples=1)",
    *(f"tf('types.tf', schema(({each})))" for each in _COLUMNS.split()),
    *(f"tf('empty.tf', columns_list=['{name}'])" for name in ("ints", "floats", "blank", "unset")),
    *(
        f"tf('types.tf', at('schemas/{name}.json'))"
        for name in ("object", "list", "rank0", "rank2", "no_rank")
    ),
    *(
        f"tf('part0.tf', at('schemas/{name}.json'))"
        for name in ("no_columns", "many_rows", "no_rows", "lost")
    ),
    "tf('types.tf', at('schemas/object.json'), ['n', 'four'])",
    "tf('part0.tf', ds.Schema(at('schemas/rows.json')))",
    "tf('part0.tf', at('schemas/rows.json'), num_samples=3)",
    "tf(PARTS, at('schemas/rows.json'), num_shards=2, shard_id=1, shard_equal_rows=True)",
    "tf('uneven.tf')",
    "tf('uneven.tf', columns_list=['a'])",
    "tf('changing.tf')",
    "tf(PARTS)",
    "tf('part*.tf', num_samples=5)",
    "tf('lost.tf')",
    "tf('types.mr')",
    "tf([])",
    "sorted(column(tf(PARTS, shuffle=True)))",
    "sorted(column(tf(PARTS, shuffle=ds.Shuffle.FILES)))",
    *(f"column(tf(PARTS, num_shards={n}, shard_id={i}))" for n, i in ((2, 0), (2, 1), (4, 3))),
    *(f"tf(PARTS, num_shards={n}, shard_id={i}, shard_equal_rows=True)" for n, i in ((2, 0), (2, 1), (4, 3))),
    "tf('gzip.tf', compression_type='GZIP')",
    "tf('zlib.tf', compression_type='ZLIB')",
    "tf('zlib.tf', compression_type='ZLIB', num_samples=2)",
    "tf('part0.tf', compression_type='')",
    "tf('gzip.tf')",
    "tf('gzip.tf', compression_type='gzip')",
    "json.loads(schema(('n', 'int32'), ('a', dtype.float32, [2, -1]), ('s', 'string', [])).to_json())",
    *(f"json.loads(str(ds.Schema(at('schemas/{name}.json'))))" for name in ("object", "list", "rank0")),
    "json.loads(after(schema(('z', 'int8')), 'parse_columns', [{'name': 'n', 'type': 'int8', 'shape': [1]}]).to_json())",
    "json.loads(after(schema(), 'parse_columns', {'n': {'type': 'int8', 'shape': [1]}}).to_json())",
    "tf('part0.tf', after(schema(), 'from_json', {'numRows': 2, 'columns': {'n': {'type': 'int8', 'rank': 0}}}))",
    "ds.Schema.get_num_rows(at('schemas/rows.json'))",
    "ds.Schema.get_num_rows(schema())",
    "schema(('n', 'complex'))",
    "schema(('n', 'int32', 3))",
    "schema(('', 'int32'))",
]

MINDRECORD = [
    *(f"mind('{name}.mr')" for name in ("types", "bytes", "empty", "lone", "images", "lost")),
    "mind('types.mr', ['w', 'label'])",
    "mind('types.mr', ['name', 'label', 'grid', 'data']).batch(2)",
    "mind('types.mr', ['lost'])",
    "mind('pages.mr', ['n', 'v'])",
    "mind('rawpages.mr', ['n'])",
    "mind('images.mr').map(v.Decode(), 'image')",
    "mind('bytes.mr').map(lambda b: np.frombuffer(b, np.uint8))",
    "mind('bytes.mr').map(lambda b: np.array(repr((type(b), b.dtype, b.shape))))",
    "mind('set.mr1')",
    "mind(['set.mr2', 'set.mr0'])",
    "mind(['set.mr2', 'lone.mr'])",
    "mind('part0.tf')",
    "mind('set.mr0', num_samples=4)",
    "mind('set.mr0', num_samples=40)",
    "mind('set.mr0')[4]",
    *(f"mind('set.mr0', ['n'], num_shards={n}, shard_id={i})" for n, i in ((2, 1), (3, 0), (3, 2), (12, 11))),
    "mind('set.mr0', ['n'], num_shards=3, shard_id=1, num_samples=2)",
    *(f"sorted(column(mind('set.mr0', shuffle={each})))" for each in ("None", "True")),
    *(
        f"sorted(column(mind('set.mr0', shuffle=ds.Shuffle.{each})))"
        for each in ("GLOBAL", "FILES", "INFILE", "PARTIAL", "ADAPTIVE")
    ),
    "mind('set.mr0', shuffle=ds.Shuffle.FILES, num_samples=2)",
    "mind('set.mr0', ['n'], sampler=ds.SequentialSampler(2, 3))",
    "mind('set.mr0', ['n'], sampler=ds.SubsetSampler([7, 0, 3]))",
    "mind('set.mr0', ['n'], sampler=ds.DistributedSampler(3, 1, False))",
    "column(mind('set.mr0', sampler=ds.PKSampler(2)), 'label')",
    "sorted(column(mind('set.mr0', sampler=ds.RandomSampler())))",
    f"mind('set.mr0', {_PAD}, num_padded=2)",
    *(f"mind('set.mr0', {_PAD}, num_padded=2, num_shards=4, shard_id={i})" for i in (0, 3)),
    f"mind('set.mr0', {_PAD}, num_padded=1, num_shards=4, shard_id=0)",
    f"mind('set.mr0', {_PAD}, num_padded=0, num_shards=4, shard_id=3)",
    f"sorted(column(mind('set.mr0', {_PAD}, num_padded=2, shuffle=True)))",
    f"mind('set.mr0', {_PAD})",
    f"mind('types.mr', list({_PAD_ALL}), padded_sample={_PAD_ALL}, num_padded=1)",
    "mind('set.mr0', num_padded=1)",
    "mind('set.mr0', padded_sample={'n': 1}, num_padded=1)",
    "mind('set.mr0', ['n', 'label'], padded_sample={'n': 1}, num_padded=1)",
]

_TASKS = ("Detection", "Stuff", "Keypoint", "Panoptic", "Captioning")
_RENAMED = ".rename('_meta-filename', 'name').project(['name'])"

ANNOTATED = [
    *(f"coco('all', '{task}', decode=True)" for task in _TASKS),
    *(f"coco('all', '{task}').get_class_indexing()" for task in _TASKS),
    *(f"coco('no_categories', '{task}', decode=True)" for task in _TASKS),
    *(f"coco('{name}', decode=True)" for name in ("no_iscrowd", "no_bbox", "no_notes", "no_supercategory")),
    *(f"coco('{name}', decode=True)" for name in ("odd_category", "odd_image", "twice", "lost")),
    *(f"coco('{name}', 'Stuff', decode=True)" for name in ("no_iscrowd", "no_polygon", "text_counts")),
    "coco('no_segments', 'Panoptic', decode=True)",
    "coco('short_points', 'Keypoint', decode=True)",
    "coco('all', num_samples=1)",
    "coco('all', 'Other')",
    "coco('all', decode=True, num_shards=2, shard_id=1)",
    "coco('all', decode=True, sampler=ds.SubsetSampler([2]))",
    "coco('all', sampler=ds.PKSampler(1))",
    "coco('all', decode=True, extra_metadata=True, num_samples=1)",
    f"coco('all', extra_metadata=True){_RENAMED}",
    "coco('all', num_samples=1, decrypt=lambda path: open(path, 'rb').read()[:4])",
    "voc(decode=True)",
    "voc(usage='val')",
    "voc(usage='lost')",
    "voc(usage='other')",
    "voc('Other')",
    "voc(class_indexing={'cat': 1})",
    "voc().get_class_indexing()",
    f"voc(extra_metadata=True){_RENAMED}",
    f"voc('Detection', extra_metadata=True){_RENAMED}",
    *(
        f"voc('Detection', '{usage}', decode=True)"
        for usage in ("train", "val", "zero", "flat", "none", "lost")
    ),
    "voc('Detection', class_indexing={'cat': 7, 'bird': 2}, decode=True)",
    "voc('Detection', class_indexing={'bird': 2})",
    "voc('Detection', decode=True, num_shards=2, shard_id=1)",
    "voc('Detection').get_class_indexing()",
    "voc('Detection', class_indexing={'cat': 7, 'bird': 2}).get_class_indexing()",
    "voc(num_samples=1, decrypt=lambda path: open(path, 'rb').read()[:4])",
]

CASES = [*TFRECORD, *MINDRECORD, *ANNOTATED]

_LENIENT = "MindSpore refuses it, though its meaning is plain"
_EQUAL = "MindSpore deals out whole files, so that shards differ in length; here they never do"
_DECRYPT = "decrypt=lambda path: open(path, 'rb').read()[:4])"

DELIBERATE = {
    "tf('types.tf', schema(('words','uint8',[-1,4])))": _LENIENT,
    "tf('types.tf', schema(('words','uint8',[-1,2,2])))": _LENIENT,
    "tf('empty.tf', columns_list=['blank'])": _LENIENT,
    "tf('types.tf', at('schemas/no_rank.json'))": _LENIENT,
    "tf('gzip.tf')": _LENIENT,
    **{f"column(tf(PARTS, num_shards={n}, shard_id={i}))": _EQUAL for n, i in ((2, 0), (2, 1), (4, 3))},
    "json.loads(str(ds.Schema(at('schemas/list.json'))))": "MindSpore turns a vector with no shape into a scalar",
    "mind('empty.mr')": "for an empty array, MindSpore gives a scalar of uninitialised memory",
    "column(mind('set.mr0', sampler=ds.PKSampler(2)), 'label')": "MindSpore's rows are not two of each class",
    f"coco('all', num_samples=1, {_DECRYPT}": "no source takes decrypt",
    f"voc(num_samples=1, {_DECRYPT}": "no source takes decrypt",
}
