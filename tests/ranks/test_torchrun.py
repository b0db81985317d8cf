"""A real DDP job over gloo, on loopback alone."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter

import psutil
import pytest
from support import alive, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

ROWS, BATCH, KILLED_AFTER = 240, 24, 4

TRAINER = f"""
import json, os, signal
from pathlib import Path
import numpy as np, torch, torch.distributed as dist
import mdpipe as ds

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimiser = torch.optim.SGD(model.parameters(), 0.1)
ds.config.set_num_parallel_workers(1)
dataset = ds.NumpySlicesDataset(np.arange({ROWS}), "row").shard()
dataset = dataset.map(lambda row: (row, np.float32([row / {ROWS}])), "row", ["row", "x"])
with dataset.batch({BATCH} // size).create_tuple_iterator(num_epochs=1, output_numpy=True) as batches:
    if os.path.exists("checkpoint.pt"):
        checkpoint = torch.load("checkpoint.pt")
        model.load_state_dict(checkpoint["model"])
        batches.load_state_dict(checkpoint["data"])
    for step, (rows, x) in enumerate(batches, 1):
        optimiser.zero_grad()
        (model(torch.from_numpy(x)) - 1).square().mean().backward()
        optimiser.step()
        with open(f"seen-{{size}}-{{rank}}", "a") as file:
            print(json.dumps(rows.tolist()), file=file)
        if size == 4 and step == {KILLED_AFTER}:
            if rank == 0:
                torch.save({{"model": model.state_dict(), "data": batches.state_dict()}}, "checkpoint.pt")
            Path(f"ready-{{rank}}").touch()
            signal.pause()
Path(f"weight-{{rank}}").write_text(str(model.module.weight.item()))
del os.environ["RANK"]  # as under torch.multiprocessing.spawn
ds.config.set_debug_mode(True)
assert [row for (row,) in ds.NumpySlicesDataset(np.arange(size), shuffle=False).shard()] == [rank]
dist.destroy_process_group()
"""


def torchrun(folder, ranks):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    # Port 0: one that was found free beforehand could be taken by the time that torchrun binds it.
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "train.py"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with open(folder / "log", "a") as log:
        environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
        return psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)


def kill(job):
    """SIGKILL for torchrun and its ranks. Returns the processes of their pipelines."""
    if job.poll() is not None:
        return []
    trainers, everything = job.children(), job.children(recursive=True)
    for process in (job, *trainers):
        process.send_signal(signal.SIGKILL)
    job.wait()
    return [process.pid for process in everything if process not in trainers]


def test_four_ranks_are_killed_and_two_go_on_and_each_row_is_seen_once(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(TRAINER)
    log = (tmp_path / "log").read_text

    job = torchrun(tmp_path, 4)
    try:
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 4 or job.poll() is not None, log, 150)
    finally:
        pipelines = kill(job)
    assert len(pipelines) >= 4 * 3, log()
    wait_until(lambda: not any(map(alive, pipelines)), "a pipeline outlived its rank")

    job = torchrun(tmp_path, 2)
    try:
        assert job.wait(120) == 0, log()
    finally:
        kill(job)

    seen = [list(map(json.loads, path.read_text().splitlines())) for path in sorted(tmp_path.glob("seen-*"))]
    assert [len(batches) for batches in seen] == [ROWS // BATCH - KILLED_AFTER] * 2 + [KILLED_AFTER] * 4
    assert sorted(row for batches in seen for batch in batches for row in batch) == list(range(ROWS))
    assert (tmp_path / "weight-0").read_text() == (tmp_path / "weight-1").read_text()


DOCUMENTS, CHANGED_AT, SAVED_AT = (90, 60, 30), 3, 6

LANGUAGE_MODEL = f"""
import json, os, signal
from pathlib import Path
import numpy as np, torch, torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel
import mdpipe as ds

def tokenise(texts):  # a token for each byte, and in the second column, the document's number
    ids = [np.frombuffer(text.encode(), np.uint8).astype(np.int64) for text in texts]
    return ids, [np.full(len(text), int(text.split()[0])) for text in texts]

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
config = GPT2Config(vocab_size=128, n_positions=64, n_embd=32, n_layer=1, n_head=2)
model = torch.nn.parallel.DistributedDataParallel(GPT2LMHeadModel(config))
optimiser = torch.optim.Adam(model.parameters(), 0.01)
ds.config.set_num_parallel_workers(1)
corpora = [
    ds.ParquetDataset("web.parquet"), ds.JsonlDataset("code-*.jsonl"), ds.TextFileDataset("books.txt")
]
data = ds.mix([each.shard(exact=True) for each in corpora], [8, 1, 1], on_end="continue")
data = data.filter(lambda text: "spam" not in text)
data = data.map(tokenise, "text", ["ids", "document"], batched=True, group_size=4)
data = data.pack(["ids", "document"], 64, strategy="best_fit", buffer_size=4).batch(2)
with data.create_dict_iterator(num_epochs=1, output_numpy=True) as batches:
    if os.path.exists("checkpoint.pt"):
        checkpoint = torch.load("checkpoint.pt")
        model.load_state_dict(checkpoint["model"])
        batches.load_state_dict(checkpoint["data"])
    with model.join():  # the ranks' shares pack into different numbers of rows
        for step, batch in enumerate(batches, 1):
            ids, real = torch.from_numpy(batch["ids"]), torch.from_numpy(batch["segment_ids"] > 0)
            positions = torch.from_numpy(batch["positions"]).long()
            labels = ids.masked_fill(~real | (positions == 0), -100)
            optimiser.zero_grad()
            (loss := model(input_ids=ids, position_ids=positions, labels=labels).loss).backward()
            optimiser.step()
            with open(f"seen-{{size}}-{{rank}}", "a") as file:
                print(json.dumps([loss.item(), batch["document"][real.numpy()].tolist()]), file=file)
            if size == 2 and step == {CHANGED_AT}:
                batches.set_mix_weights([1, 1, 8])
            if size == 2 and step == {SAVED_AT}:
                states = [None] * size
                dist.all_gather_object(states, batches.state_dict())
                if rank == 0:
                    torch.save({{"model": model.state_dict(), "data": states}}, "checkpoint.pt")
                Path(f"ready-{{rank}}").touch()
                signal.pause()
dist.destroy_process_group()
"""


def test_a_gpt2_changes_its_mix_is_killed_and_goes_from_two_ranks_to_four(tmp_path):
    pytest.importorskip("transformers")
    import pyarrow as pa
    from pyarrow import parquet

    texts = [
        [f"{1000 * corpus + n} {'spam' if n % 9 == 4 else 'word ' * (n % 7)}." for n in range(count)]
        for corpus, count in enumerate(DOCUMENTS)
    ]
    parquet.write_table(pa.table({"text": texts[0]}), tmp_path / "web.parquet", row_group_size=20)
    for part in range(2):
        lines = (json.dumps({"text": text}) for text in texts[1][part::2])
        (tmp_path / f"code-{part}.jsonl").write_text("\n".join(lines))
    (tmp_path / "books.txt").write_text("\n".join(texts[2]))
    (tmp_path / "train.py").write_text(LANGUAGE_MODEL)
    log = (tmp_path / "log").read_text

    job = torchrun(tmp_path, 2)
    try:
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2 or job.poll() is not None, log, 140)
        assert job.poll() is None, log()
    finally:
        kill(job)
    job = torchrun(tmp_path, 4)
    try:
        assert job.wait(150) == 0, log()
    finally:
        kill(job)

    seen = [list(map(json.loads, path.read_text().splitlines())) for path in sorted(tmp_path.glob("seen-*"))]
    assert len(seen) == 6 and [len(steps) for steps in seen[:2]] == [SAVED_AT] * 2
    tokens = Counter(number for steps in seen for _, numbers in steps for number in numbers)
    kept = [text for corpus in texts for text in corpus if "spam" not in text]
    assert tokens == {int(text.split()[0]): len(text) for text in kept}
    assert seen[2][-1][0] < seen[0][0][0] / 2

    def books(steps):
        return len({number for _, numbers in steps for number in numbers if number >= 2000})

    assert books(seen[0][CHANGED_AT:]) > books(seen[0][:CHANGED_AT])


ONE_MODEL_ON_TWO_RANKS = """
import json
from pathlib import Path
import numpy as np, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
import mdpipe as ds

mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
ds.config.set_debug_mode(True)
rows = ds.NumpySlicesDataset(np.arange(20), "x").map(lambda x: x + ds.rng().random())
found = [[x.item() for (x,) in rows.shard(group=group)] for group in (mesh["dp"], mesh.get_group("dp"))]
assert found[0] == found[1]
Path(f"seen-{dist.get_rank()}").write_text(json.dumps(found[0]))
dist.barrier()
dist.destroy_process_group()
"""


def test_ranks_that_hold_one_model_read_the_same_rows(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(ONE_MODEL_ON_TWO_RANKS)
    job = torchrun(tmp_path, 4)
    try:
        assert job.wait(150) == 0, (tmp_path / "log").read_text()
    finally:
        kill(job)
    seen = [json.loads((tmp_path / f"seen-{rank}").read_text()) for rank in range(4)]
    assert seen[0] == seen[1] and seen[2] == seen[3]
    assert sorted(map(int, seen[0] + seen[2])) == list(range(20))
