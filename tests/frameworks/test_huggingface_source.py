"""Run by scripts/check_frameworks.py."""

import io
import json
import wave

import numpy as np
import pytest

pytest.importorskip("datasets")

import datasets
from PIL import Image
from support import first_column, plain, rows_of

import mdpipe as ds

pytestmark = pytest.mark.slow


def table(rows=24):
    columns = {
        "id": list(range(rows)),
        "text": [f"row {i}" for i in range(rows)],
        "tokens": [list(range(i + 1)) for i in range(rows)],
        "image": [Image.new("RGB", (4, 3), (i, 0, 9)) for i in range(rows)],
        "label": [i % 2 for i in range(rows)],
    }
    return datasets.Dataset.from_dict(columns).cast_column("label", datasets.ClassLabel(names=["a", "b"]))


@pytest.mark.parametrize("streams", [False, True])
def test_rows_arrive_with_their_values(backend, streams):
    source = ds.HuggingFaceDataset(table().to_iterable_dataset(4) if streams else table(), shuffle=False)
    expected = [
        [np.array(i), f"row {i}", np.arange(i + 1), np.full((3, 4, 3), (i, 0, 9), np.uint8), np.array(i % 2)]
        for i in range(24)
    ]
    assert plain(rows_of(source, 2)) == plain(expected * 2)
    assert source.get_class_indexing() == {"a": 0, "b": 1}


def test_shuffles_shards_and_transforms():
    ds.config.set_debug_mode(True)
    for dataset in (table(), table().to_iterable_dataset(8)):
        ids = first_column(ds.HuggingFaceDataset(dataset, "id"), 2)
        assert ids[:24] != ids[24:] and sorted(ids[:24]) == sorted(ids[24:]) == list(range(24))
        shards = [
            first_column(ds.HuggingFaceDataset(dataset, "id", num_shards=2, shard_id=n)) for n in (0, 1)
        ]
        assert sorted(shards[0] + shards[1]) == list(range(24))
    chosen = ds.HuggingFaceDataset(table(), "id")
    chosen.use_sampler([5, 2])
    assert first_column(chosen) == [5, 2]
    drawn = table().with_transform(lambda rows: {"draw": [np.random.rand() for _ in rows["id"]]})
    assert len(set(first_column(ds.HuggingFaceDataset(drawn), 2))) == 48


@pytest.mark.parametrize("fast", [False, True])
def test_a_stream_resumes(fast):
    ds.config.set_debug_mode(True)
    stream = table().to_iterable_dataset(4)
    source = ds.HuggingFaceDataset(
        stream if fast else stream.shuffle(1, buffer_size=5), "id", fast_resume=fast
    )
    with source.create_tuple_iterator() as rows, source.create_tuple_iterator() as resumed:
        list(rows)
        for _ in range(9):
            next(rows)
        resumed.load_state_dict(json.loads(json.dumps(rows.state_dict())))
        rest = plain([*rows, *rows])
        assert plain([*resumed, *resumed]) == rest and len(rest) == 39


def test_a_stream_shares_itself_out_in_a_dataloader():
    torch = pytest.importorskip("torch")
    from mdpipe.torch import DataLoader

    stream = table().select_columns("id").to_iterable_dataset(4)
    loader = DataLoader(stream, 4, num_workers="auto")
    ours = [batch["id"].tolist() for batch in loader]
    theirs = torch.utils.data.DataLoader(stream, 4, num_workers=len(loader.stats().ops))
    assert ours == [batch["id"].tolist() for batch in theirs]


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match=r"splits \['train'\]"):
        ds.HuggingFaceDataset(datasets.DatasetDict(train=table()))
    with pytest.raises(ValueError, match="'nope'"):
        ds.HuggingFaceDataset(table(), "nope")


def wav(samples, rate):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        sound.writeframes(samples.astype("<i2").tobytes())
    return {"bytes": file.getvalue(), "path": None}


def needs_torchcodec():
    if int(datasets.__version__.partition(".")[0]) < 4:
        pytest.skip("datasets 3 decodes audio itself")
    pytest.importorskip("torchcodec.decoders")


def test_audio_arrives_as_samples(backend):
    needs_torchcodec()
    stereo = np.arange(1600).reshape(800, 2)
    clips = [wav(stereo[:, :1], 8000), wav(stereo, 8000)]
    dataset = datasets.Dataset.from_dict({"audio": clips, "takes": [clips, []]})
    dataset = dataset.cast_column("audio", datasets.Audio()).cast_column(
        "takes", datasets.List(datasets.Audio())
    )
    for each in (dataset, dataset.to_iterable_dataset()):
        (mono, takes), (both, _) = rows_of(ds.HuggingFaceDataset(each, shuffle=False))
        assert mono.dtype == np.float32
        assert (mono * 2**15).tolist() == stereo[:, 0].tolist()
        assert (both * 2**15).tolist() == stereo.T.tolist()
        assert plain(takes) == plain([mono, both])


def test_audio_at_several_rates_is_reported(caplog):
    needs_torchcodec()
    ds.config.set_debug_mode(True)
    clips = [wav(np.zeros((80, 1)), rate) for rate in (8000, 16000, 8000, 44100)]
    dataset = datasets.Dataset.from_dict({"audio": clips}).cast_column("audio", datasets.Audio())
    rows_of(ds.HuggingFaceDataset(dataset, shuffle=False))
    assert caplog.text.count("Hz") == 1 and "both 8000 and 16000 Hz" in caplog.text


def test_video_arrives_as_frames(tmp_path):
    needs_torchcodec()
    import cv2

    ds.config.set_debug_mode(True)
    path = str(tmp_path / "a.avi")
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"MJPG"), 5, (32, 16))
    for red in (0, 100, 200):
        writer.write(np.full((16, 32, 3), (0, 0, red), np.uint8))
    writer.release()
    dataset = datasets.Dataset.from_dict({"video": [path]}).cast_column("video", datasets.Video())
    ((frames,),) = rows_of(ds.HuggingFaceDataset(dataset))
    assert (frames.shape, frames.dtype) == ((3, 16, 32, 3), np.uint8)
    np.testing.assert_allclose(frames[:, 8, 8, 0], [0, 100, 200], atol=6)
