"""The tuner's cache of decoded images: its two sides in one process, and then in live pipelines."""

import json
import os
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

import mdpipe as ds
from mdpipe import vision
from mdpipe._kernels import compile_chain, image_cache, jpeg, turbojpeg
from mdpipe._plan.settings import Settings
from mdpipe._runtime import limits
from mdpipe._runtime.supervisor.image_cache import ImageCache, is_allowed
from mdpipe._seeding.draws import Draws
from mdpipe._shm import segment
from mdpipe._tune.caching import Wish

pytestmark = pytest.mark.skipif(not segment.HAS_MEMFD, reason="there is no cache without a memfd")
MIB = 2**20


def encoded(seed, kind=".jpg", height=96, width=128):
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return cv2.imencode(kind, cv2.resize(coarse, (width, height)))[1].ravel()


class Stub(SimpleNamespace):
    __hash__ = object.__hash__
    __eq__ = object.__eq__


class Bench:
    """Plays the supervisor, and a worker for each task."""

    def __init__(self):
        self.file = segment.create(False)
        self.space = ImageCache(self.file.fd, Settings())
        self.pool = Stub(passes=Stub(begun=2, more_to_come=True))
        self.space.follow(Wish(64 * MIB, 100))
        self.space.fit(64 * MIB)
        self.run([vision.Decode()], [encoded(99, height=600, width=600)])  # shows that the op decodes

    @contextmanager
    def task(self, answers=True):
        worker = Stub(pool=self.pool)
        cache = image_cache.ImageCache(self.file.fd, self.space.grant(worker))
        yield cache
        self.totals = cache.totals()
        self.space.settle(worker, self.totals if answers else None)

    def run(self, transforms, files, **options):
        with self.task(**options) as cache:
            return transformed(transforms, files, cache)

    def real_bytes(self):
        return os.fstat(self.file.fd).st_blocks * 512


def transformed(transforms, files, cache=None):
    image_cache.running.cache = cache
    try:
        draws = Draws(np.arange(len(files), dtype=np.uint64))
        (rows,) = compile_chain(transforms).run([list(files)], draws, np.empty)
    finally:
        image_cache.running.cache = None
    return [(np.asarray(row).shape, np.asarray(row).tobytes()) for row in rows]


FILES = [encoded(0), encoded(1, height=33, width=47), encoded(2, ".png"), encoded(3, height=200)]
CHAINS = {
    "decode": [vision.Decode()],
    "pil": [vision.Decode(to_pil=True)],
    "crop": [vision.RandomCropDecodeResize(40), vision.RandomHorizontalFlip()],
    "fused": [vision.Decode(), vision.RandomResizedCrop(40)],
    "resize": [vision.Decode(), vision.Resize(64), vision.CenterCrop(56)],
    "planes": [vision.Decode(), vision.Resize((70, 100)), vision.Rescale(0.5, 0), vision.HWC2CHW()],
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_hit_gives_the_bytes_of_a_decode(name):
    bench, expected = Bench(), transformed(CHAINS[name], FILES)
    for hits in (0, len(FILES)):
        assert bench.run(CHAINS[name], FILES) == expected
        assert (bench.totals.hits, bench.totals.decoded) == (hits, len(FILES) - hits)


@pytest.mark.parametrize("method", list(vision.Inter))
@pytest.mark.parametrize("size", [50, (40, 150), (300, 20)])
def test_an_image_is_kept_after_a_resize_that_shrinks_it(size, method):
    bench, resize = Bench(), vision.Resize(size, method)
    bench.run([vision.Decode()], FILES[:1])
    expected = resize(vision.Decode()(FILES[0]))
    for _ in range(2):
        assert bench.run([vision.Decode(), resize], FILES[:1]) == [(expected.shape, expected.tobytes())]
        assert bench.totals.stored_bytes <= expected.nbytes + 64
    assert bench.totals.hits == 1


def test_a_reduced_decode_is_not_cached():
    bench, chain = Bench(), [vision.RandomCropDecodeResize(8, reduced=True)]
    bench.run([vision.Decode()], FILES)
    assert bench.run(chain, FILES) == transformed(chain, FILES)
    assert not any(bench.totals)


def test_a_file_that_does_not_decode_whole_fares_as_it_does_without_a_cache(monkeypatch):
    bench, damaged = Bench(), FILES[0][: len(FILES[0]) * 3 // 4]
    with pytest.raises(ValueError, match="truncated"):
        bench.run(CHAINS["crop"], [damaged])
    # As where libjpeg-turbo decodes a region that lies above the damage.
    whole = vision.Decode()(FILES[0])
    monkeypatch.setattr(turbojpeg, "library", lambda: True)
    monkeypatch.setattr(jpeg.Jpeg, "decode_part", lambda self, box: box.cut(whole))
    assert bench.run(CHAINS["crop"], [damaged]) == transformed(CHAINS["crop"], [damaged])
    assert not bench.totals.stored_bytes


def test_a_cut_frees_memory_at_once_and_running_tasks_stay_right():
    bench, chain = Bench(), CHAINS["decode"]
    groups = [[encoded(10 * group + row) for row in range(4)] for group in range(8)]
    for files in groups[:4]:
        bench.run(chain, files)
    full = bench.real_bytes()
    with bench.task() as late:
        bench.space.fit(-bench.space.nbytes // 3)
        assert bench.real_bytes() < 0.7 * full
        bench.space.fit(64 * MIB)
        bench.run(chain, groups[5])
        assert not bench.totals.stored_bytes  # where the late task may still write
        assert transformed(chain, groups[3] + groups[4], late) == transformed(chain, groups[3] + groups[4])
    assert bench.real_bytes() < 0.7 * full
    for _ in range(2):
        for files in reversed(groups):
            assert bench.run(chain, files) == transformed(chain, files)
    assert bench.totals.hits == 4
    assert bench.real_bytes() == pytest.approx(bench.space.nbytes, rel=0.05)
    bench.space.follow(Wish())
    assert bench.real_bytes() == bench.space.nbytes == 0


def test_the_space_of_a_task_that_never_answered_is_not_given_out_again():
    bench, chain = Bench(), CHAINS["decode"]
    bench.run(chain, FILES[:2], answers=False)
    bench.run(chain, FILES[2:])
    assert bench.run(chain, FILES) == transformed(chain, FILES)
    assert bench.totals.hits == len(FILES)


def test_the_first_pass_stores_only_while_that_costs_little():
    bench = Bench()
    bench.pool.passes.begun, bench.pool.counters = 1, Stub(cpu_s=0.0)
    for seed, cpu_s, stores in [(0, 0.0, True), (1, 0.0, False), (2, 100.0, True)]:
        bench.pool.counters.cpu_s = cpu_s
        bench.run(CHAINS["decode"], [encoded(seed)])
        assert bool(bench.totals.stored_bytes) == stores


def test_it_is_allowed_only_in_memory_and_where_the_user_asked_for_tuning():
    assert is_allowed(Settings(autotune=True))
    assert is_allowed(Settings(autotune_implied=True, autotune_cache=MIB))
    for refused in ({"autotune_cache": 0}, {"autotune_implied": True}, {"portable": True}):
        assert not is_allowed(Settings(**refused))
    with pytest.raises(ValueError, match="max_bytes"):
        ds.config.set_autotune_cache(-1)


def test_spare_memory_leaves_a_tenth_of_a_cgroup_and_counts_file_pages_as_free(tmp_path):
    group = tmp_path / "sys/fs/cgroup"
    group.mkdir(parents=True)
    (group / "memory.max").write_text(f"{100 * MIB}\n")
    (group / "memory.current").write_text(f"{95 * MIB}\n")
    assert limits.spare_bytes(str(tmp_path)) == -5 * MIB
    (group / "memory.stat").write_text(f"shmem 7\ninactive_file {4 * MIB}\nactive_file {2 * MIB}\n")
    assert limits.spare_bytes(str(tmp_path)) == MIB


def write_folder(root, count, **size):
    (root / "a").mkdir(parents=True)
    for number in range(count):
        encoded(number, **size).tofile(root / "a" / f"{number:03}.jpg")
    return root


def crops(folder, decode=False):
    crop = vision.RandomResizedCrop(32) if decode else vision.RandomCropDecodeResize(32)
    return ds.ImageFolderDataset(folder, decode=decode).map(crop, "image").batch(8)


def epoch(batches):
    return [images.tobytes() for images, _ in batches]


def uncached(data, number):
    ds.config.set_debug_mode(True)
    with data.create_tuple_iterator(output_numpy=True) as batches:
        batches.set_epoch(number)
        found = epoch(batches)
    ds.config.set_debug_mode(False)
    return found


def load_result_with_a_cache(path, names):
    tree = {"children": []}
    for name in names:
        tree = {"name": name, "num_parallel_workers": 2, "connector_queue_size": 2, "children": [tree]}
    cache = {"max_bytes": 1024 * MIB, "images": 400}
    path.write_text(json.dumps({"version": 2, "cores": 1, "image_cache": cache, "tree": tree}))
    ds.config.load_autotune(path)


NAMES = "ImageFolderOp(ID:4)", "MapOp(ID:3)", "BatchOp(ID:2)"


def read_until(batches, holds):
    """Whole epochs. Returns their number."""
    count = 0
    while not holds(batches.stats()):
        epoch(batches)
        count += 1
    return count


@pytest.mark.parametrize("decode", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_stream_is_the_same_through_a_killed_worker_and_a_changed_file(tmp_path, decode):
    ds.config.set_seed(1)
    folder = write_folder(tmp_path / "images", 64)
    data = crops(folder, decode)
    load_result_with_a_cache(tmp_path / "tuned.json", NAMES)
    with data.create_tuple_iterator(output_numpy=True) as batches:
        done = read_until(batches, lambda stats: sum(op.cache_hits for op in stats.ops) > 128)
        assert epoch(batches) == uncached(data, done)
        os.kill(batches.stats().ops[0 if decode else 1].pids[0], signal.SIGKILL)
        assert epoch(batches) == uncached(data, done + 1)
        stale = uncached(data, done + 9)
        encoded(1000).tofile(tmp_path / "new")
        (tmp_path / "new").replace(folder / "a" / "007.jpg")
        batches.set_epoch(done + 9)
        assert epoch(batches) == uncached(data, done + 9) != stale
        assert "cached images" in str(batches.stats())


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["setting", "budget", "off"])
def test_it_stays_within_its_limit(tmp_path, limit):
    data = crops(write_folder(tmp_path / "images", 96, height=1000, width=1000))  # 275 MiB of pixels
    load_result_with_a_cache(tmp_path / "tuned.json", NAMES)
    ds.config.set_autotune_cache({"setting": 30 * MIB, "budget": None, "off": 0}[limit])
    ds.config.set_memory_budget(256 * MIB)
    with data.create_tuple_iterator(num_epochs=4, output_numpy=True) as batches:
        held = max(batches.stats().cache_bytes for _ in range(4) for _ in batches)
        assert [op.num_parallel_workers for op in batches.stats().ops] == [2, 2, 2]
    low, high = {"setting": (20, 30), "budget": (30, 230), "off": (0, 0)}[limit]
    assert low * MIB <= held <= high * MIB


def test_the_tuner_starts_a_cache_by_itself_and_reports_it(tmp_path, caplog):
    data = crops(write_folder(tmp_path / "images", 48, height=500, width=500))
    ds.config.set_enable_autotune(True, tmp_path / "tuned")
    ds.config.set_cpu_budget(1)
    with ds.Profiler(tmp_path / "profile"), data.create_tuple_iterator(output_numpy=True) as batches:
        read_until(batches, lambda stats: stats.ops[1].cache_hits > 96)
        assert batches.stats().cache_bytes >= 40 * 500 * 500 * 3
    assert "all 48 images are kept decoded, in 34.3 MiB" in caplog.text
    assert json.loads((tmp_path / "tuned_0.json").read_text())["image_cache"]["images"] == 48
    (page,) = tmp_path.rglob("*.html")
    assert "Cached images" in page.read_text()
    assert "0.0 KiB → 34.3 MiB" in page.read_text()
