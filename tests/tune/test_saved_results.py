import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tune_support import MIB, ROOMY, op

import mdpipe as ds
from mdpipe._tune import saved

NAMES = ["GeneratorOp(ID:4)", "MapOp(ID:3)", "BatchOp(ID:2)"]
SAMPLE = Path(__file__).with_name("saved_v1.json")


def tree(operation="Resize"):
    source = {"op_type": "GeneratorDataset", "name": NAMES[0], "children": []}
    mapped = {"op_type": "Map", "name": NAMES[1], "operations": [operation], "children": [source]}
    repeated = {"op_type": "Repeat", "count": 2, "children": [mapped]}
    return {"op_type": "Batch", "name": NAMES[2], "batch_size": 32, "children": [repeated]}


def document(operation="Resize", computing=14, steps=1000):
    ops = [
        op(NAMES[0], workers=48, depth=48, cpu_s=0.1, worker_bytes=4 * MIB, slot_bytes=MIB),
        op(NAMES[1], workers=computing, depth=14, worker_bytes=4 * MIB, slot_bytes=MIB),
        op(NAMES[2], workers=1, depth=4),
    ]
    return saved.render(tree(operation), ops, ROOMY, steps)


def load(content, encoding="utf-8"):
    return saved.parse(json.dumps(content).encode(encoding), "tuned_0.json")


def settings(budget, pipeline=None):
    fitted = (pipeline or load(document()).match(NAMES)).fit(budget)
    return [(each.workers, each.depth) for each in fitted.values()]


def test_the_layout_is_mindspores_with_a_version():
    written = document()
    assert written["version"] == 2
    assert "load_autotune" in written["remark"]
    assert written["summary"][1] == "MapOp(ID:3) num_parallel_workers: 14 prefetch_size: 14"
    root = written["tree"]
    assert (root["op_type"], root["batch_size"], root["connector_queue_size"]) == ("Batch", 32, 4)
    assert "num_parallel_workers" not in root["children"][0]


def test_the_sample_of_version_1_loads():
    assert settings(ROOMY, saved.parse(SAMPLE.read_bytes(), SAMPLE).match(NAMES)) == [
        (48, 48),
        (14, 14),
        (1, 4),
    ]


def test_the_sample_of_version_2_holds_a_tuned_concurrency():
    sample = SAMPLE.with_name("saved_v2.json")
    fitted = saved.parse(sample.read_bytes(), sample).match(NAMES).fit(ROOMY)
    assert [(each.workers, each.concurrency) for each in fitted.values()] == [(1, None), (3, 200), (1, None)]
    damaged = sample.read_bytes().replace(b'"tuned_concurrency": 200', b'"tuned_concurrency": 0')
    with pytest.raises(ValueError, match=r"tuned_concurrency. of MapOp"):
        saved.parse(damaged, sample)


def test_a_tuned_concurrency_is_deserialized_as_that_number(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"x": 1}\n')
    cast = ds.transforms.TypeCast(np.float32)
    tree = ds.serialize(ds.JsonlDataset(str(tmp_path / "rows.jsonl")).map(cast, concurrency="auto"))
    tuned = [op("MapOp(ID:2)", concurrency=40, may_overlap=True, tunes_concurrency=True)]
    loaded = ds.deserialize(saved.render({**tree, "name": "MapOp(ID:2)"}, tuned, ROOMY))
    assert ds.serialize(loaded)["concurrency"] == 40


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_reads_alike(encoding):
    assert load(document(), encoding) == load(document())


def test_fewer_cores_cut_only_ops_that_compute():
    assert [workers for workers, _ in settings(replace(ROOMY, cores=2))] == [48, 2, 1]


def test_less_memory_cuts_depth_before_workers():
    assert [workers for workers, _ in settings(replace(ROOMY, memory_bytes=330 * MIB))] == [48, 14, 1]
    tight = settings(replace(ROOMY, memory_bytes=100 * MIB))
    assert 80 < sum(5 * workers + depth for workers, depth in tight[:2]) <= 100
    assert settings(replace(ROOMY, memory_bytes=1)) == [(1, 1)] * 3
    assert sum(workers for workers, _ in settings(replace(ROOMY, processes=20))) <= 20


def test_training_and_validation_share_a_file_and_each_finds_its_own():
    runs = [document("CenterCrop", 2, steps=10), document(), document("CenterCrop", 3, steps=10)]
    combined = saved.combine(runs)
    assert combined["steps"] == 1000
    assert len(combined["other_pipelines"]) == 1
    both = load(combined)
    assert settings(ROOMY, both.match(NAMES, tree()))[1][0] == 14
    assert settings(ROOMY, both.match(NAMES, tree("CenterCrop")))[1][0] == 3
    assert settings(ROOMY, both.match(NAMES, tree("edited since")))[1][0] == 14


def test_another_pipeline_is_told_so():
    with pytest.raises(ValueError, match=r"tuned_0.json was saved for another pipeline.*MapOp.*CifarOp"):
        load(document()).match(["CifarOp(ID:2)"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (SAMPLE.read_bytes()[:200], "not valid JSON"),
        (b"\x80\x04\x95 a pickle", "not valid JSON"),
        (b"[]", "no .version."),
        (b'{"version": 3}', "version is 3, and this mdpipe reads 1 to 2"),
        (b'{"version": 1}', "no .tree."),
        (b'{"version": 1, "tree": {}}', "names no op"),
        (b'{"version": 1, "tree": {"name": "a", "num_parallel_workers": 0}}', "num_parallel_workers. of a"),
        (b"[" * 10**6, "nested too deeply"),
        (b" " * (saved.MAX_FILE_BYTES + 1), "larger than 4.0 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_its_path_and_the_cause(content, cause):
    with pytest.raises(ValueError, match=f"tuned_0.json: .*{cause}"):
        saved.parse(content, "tuned_0.json")


def test_a_mutated_file_loads_within_the_budget_or_is_refused():
    draw, refused = random.Random(0), 0
    tokens = [
        b"null",
        b"true",
        b"-1",
        b"1e999",
        b"NaN",
        b'"x"',
        b"[]",
        b"{}",
        b"2147483647",
        b"9" * 400,
        b"0.5",
    ]
    for attempt in range(1500):
        lines = SAMPLE.read_bytes().split(b"\n")
        at = draw.randrange(len(lines))
        key, colon, value = lines[at].partition(b": ")
        if attempt % 3 == 0:
            lines[at] = bytes(draw.randrange(256) if draw.random() < 0.1 else byte for byte in lines[at])
        else:
            lines[at] = key + colon + draw.choice(tokens) + b"," * value.endswith(b",")
        try:
            result = saved.parse(b"\n".join(lines), "tuned_0.json")
        except ValueError as error:
            assert "tuned_0.json" in str(error)
            refused += 1
        else:
            fitted = settings(replace(ROOMY, cores=2), result.pipelines[0])
            assert sum(workers for workers, _ in fitted) <= ROOMY.processes
            assert all(workers >= 1 and 1 <= depth <= 128 for workers, depth in fitted)
    assert 100 < refused < 1400
