"""Audio and video: a clip that is read by seeking equals that part of the whole file."""

import functools
import io
import sys
from fractions import Fraction

import numpy as np
import pytest
from support import rows_of

import mdpipe as ds
from mdpipe import audio, video, vision
from mdpipe._kernels import video as kernel

slow = pytest.mark.slow
FRAMES, FPS, RATE = 60, 10, 16_000


@pytest.fixture
def av():
    return pytest.importorskip("av")


@pytest.fixture
def soundfile():
    pytest.importorskip("soxr")
    return pytest.importorskip("soundfile")


@functools.cache
def movie(form="mp4", codec="libx264", settings="", uneven=False, shift=0, rotation=0, movflags=""):
    """A drifting pattern, with a keyframe each second. With `shift`, an edit list hides the first frames."""
    import av

    file, pattern = io.BytesIO(), np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    pattern = pattern.repeat(8, 0).repeat(8, 1)
    with av.open(file, "w", form, options={"movflags": movflags} if movflags else {}) as container:
        stream = container.add_stream(
            codec, FPS, {"x264-params": f"scenecut=0:{settings}"} if "264" in codec else {}
        )
        stream.width, stream.height, stream.gop_size = 64, 48, FPS
        stream.pix_fmt = {"mjpeg": "yuvj420p", "gif": "rgb8"}.get(codec, "yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(FRAMES):
            frame = av.VideoFrame.from_ndarray(np.roll(pattern, number, axis=1), "rgb24")
            frame.pts, frame.time_base = number + uneven * number**2 // 50 - shift, Fraction(1, FPS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def all_frames(av, data):
    with av.open(io.BytesIO(data)) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def drawn(transform, data, u):
    return transform._step.run_row([data], np.array([[u]]), np.empty)[0][0]


@slow
@pytest.mark.parametrize(
    ("kind", "seeks"),
    [
        ({}, True),
        ({"settings": "open-gop=1:bframes=3:b-adapt=0"}, True),
        ({"uneven": True}, True),
        ({"shift": 4}, True),
        ({"movflags": "frag_keyframe+empty_moov"}, True),
        ({"form": "matroska"}, True),
        ({"codec": "libx265"}, True),
        ({"form": "webm", "codec": "libvpx"}, True),
        ({"form": "mov", "codec": "mjpeg"}, True),
        ({"form": "mpegts"}, True),
        ({"form": "avi", "codec": "mpeg4"}, True),
        ({"form": "avi"}, False),
        ({"form": "h264"}, False),
        ({"form": "gif", "codec": "gif"}, False),
    ],
    ids=str,
)
def test_a_clip_has_the_frames_of_a_whole_decode(av, monkeypatch, kind, seeks):
    data = movie(**kind)
    whole = all_frames(av, data)
    np.testing.assert_array_equal(video.Decode()(data), whole)
    np.testing.assert_array_equal(video.Decode(stride=7)(data), whole[::7])
    starts, sought, real = len(whole) - 6, [], kernel._sought
    monkeypatch.setattr(kernel, "_sought", lambda *given: (sought.append(1) or f for f in real(*given)))
    for first in [*range(0, starts, 3), starts - 1]:
        sought.clear()
        clip = drawn(video.Decode(4, 2), data, (first + 0.5) / starts)
        np.testing.assert_array_equal(clip, whole[first : first + 7 : 2])
        assert len(sought) == 4 or not seeks or first < 2 * FPS


@slow
def test_a_clip_starts_where_it_is_told_and_is_padded_on_request(av, tmp_path):
    whole = all_frames(av, movie())
    (path := tmp_path / "a:b é.mp4").write_bytes(movie())
    for given in (path, str(path), np.frombuffer(movie(), np.uint8), {"bytes": None, "path": str(path)}):
        np.testing.assert_array_equal(video.Decode(2, start="center")(given), whole[29:31])
    np.testing.assert_array_equal(video.Decode(start=4.2)(path), whole[42:])
    np.testing.assert_array_equal(
        video.Decode(4, 3, start=5.5, pad_if_needed=True)(path), whole[[55, 58, 58, 58]]
    )
    with pytest.raises(ValueError, match=r"has 60 frames, and the clip needs 61; pad_if_needed"):
        video.Decode(31, 2)(path)
    with pytest.raises(ValueError, match="none at the clip's start"):
        video.Decode(1, start=6, pad_if_needed=True)(path)
    with pytest.raises(ValueError, match="GiB, and the limit is 2"):
        video.Decode(10**6, pad_if_needed=True)(path)


@slow
def test_a_phones_video_is_turned_upright(av):
    np.testing.assert_array_equal(
        video.Decode()(movie(rotation=90)), np.rot90(all_frames(av, movie(rotation=90)), axes=(1, 2))
    )


@slow
def test_a_bad_video_is_an_error_that_says_why(av, soundfile, tmp_path):
    (tmp_path / "other.ts").write_bytes(movie("mpegts"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{tmp_path}/other.ts\n#EXT-X-ENDLIST\n"
    (tmp_path / "list.m3u8").write_text(playlist)
    fragments = movie(movflags="frag_keyframe+empty_moov")
    for given, message in [
        (b"", "is empty"),
        (b"not a video" * 99, "damaged, or of a kind"),
        (movie()[:-900], "damaged|truncated"),
        (fragments[: fragments.rindex(b"mdat") + 200], "damaged|truncated"),
        (recording(), "no video stream"),
        (tmp_path / "list.m3u8", "damaged, or of a kind"),
    ]:
        with pytest.raises(ValueError, match=message):
            video.Decode()(given)


@functools.cache
def recording(form="WAV", subtype=None, rate=RATE, seconds=3, tones=(900, 1500)):
    import soundfile

    times = np.arange(seconds * rate)[:, None] / rate
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", rate, len(tones), subtype, format=form) as sound:
        for second in np.split(times, seconds):
            sound.write(0.5 * np.sin(tones * second * (1 + second / seconds)))
    return file.getvalue()


@slow
@pytest.mark.parametrize(
    ("form", "subtype", "error"),
    [
        ("WAV", "PCM_16", 0),
        ("WAV", "FLOAT", 0),
        ("FLAC", "PCM_24", 0),
        ("OGG", "VORBIS", 0),
        ("OGG", "OPUS", 1e-3),
        ("MP3", "MPEG_LAYER_III", 1e-6),
    ],
)
def test_a_clip_has_the_samples_of_a_whole_decode(soundfile, form, subtype, error, capfd):
    data = recording(form, subtype)
    whole = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].T
    np.testing.assert_allclose(audio.Decode()(data), whole, rtol=0, atol=error)
    starts = whole.shape[1] - RATE // 4 + 1
    for first in (0, 1, 12_345, 30_001, starts - 1):
        clip = drawn(audio.Decode(duration=0.25), data, (first + 0.5) / starts)
        assert clip.dtype == np.float32
        np.testing.assert_allclose(clip, whole[:, first : first + RATE // 4], rtol=0, atol=error)
    assert not capfd.readouterr().err


@slow
@pytest.mark.parametrize(
    ("form", "subtype"), [("OGG", "VORBIS"), ("MP3", "MPEG_LAYER_III"), ("WAV", "GSM610")]
)
def test_clips_far_into_a_long_recording(soundfile, form, subtype):
    data = recording(form, subtype, seconds=90, tones=(900,))
    whole = audio.Decode(mono=True)(data)
    for second in (7.3, 24, 40.01, 88, 89.8):
        first = round(second * RATE)
        clip = audio.Decode(mono=True, duration=0.1, start=second)(data)
        np.testing.assert_allclose(clip, whole[first : first + 1600], rtol=0, atol=1e-6)


@slow
def test_an_mp3_that_does_not_state_its_length_is_read_whole_or_refused(av, soundfile):
    def encode(**options):
        file, noise = (
            io.BytesIO(),
            np.random.default_rng(0).normal(0, 0.1, (1, 3 * 44_100)).astype(np.float32),
        )
        noise[:, 4000:] *= np.arange(4000, noise.size) > 60_000  # a loud start overstates the bit rate
        with av.open(file, "w", "mp3", options={"write_xing": "0"}) as container:
            stream = container.add_stream("libmp3lame", 44_100, options, layout="mono", bit_rate=96_000)
            frame = av.AudioFrame.from_ndarray(noise, "fltp", "mono")
            frame.sample_rate = 44_100
            container.mux(stream.encode(frame) + stream.encode())
        return file.getvalue()

    assert 3 <= audio.Decode()(encode()).size / 44_100 < 3.1
    with pytest.raises(ValueError, match="does not state its length"):
        audio.Decode()(encode(abr="1"))


@slow
def test_resampling_gives_the_same_sound_whole_or_as_a_clip(soundfile):
    data, expected = recording(rate=44_100), audio.Decode()(recording()).mean(axis=0)
    whole, rate = audio.Decode(RATE, mono=True, return_rate=True)(data)
    assert rate == RATE
    np.testing.assert_allclose(whole[99:-99], expected[99:-99], atol=1e-3)
    clip = audio.Decode(RATE, mono=True, duration=0.5, start=20_001 / RATE)(data)
    np.testing.assert_allclose(clip, whole[20_001:28_001], atol=1e-5)


@slow
def test_short_bad_and_mixed_audio(soundfile, caplog):
    padded = audio.Decode(duration=4, pad_if_needed=True)(recording())
    np.testing.assert_array_equal(padded, np.pad(audio.Decode()(recording()), ((0, 0), (0, RATE))))
    for transform, given, message in [
        (audio.Decode(duration=4), recording(), "lasts 3 s, and the clip ends at 4 s; pad_if_needed"),
        (audio.Decode(start=5), recording(), "lasts 3 s"),
        (audio.Decode(duration=1e6, pad_if_needed=True), recording(), "GiB, and the limit is 2"),
        (audio.Decode(), b"not audio" * 99, "damaged, or of a kind"),
        (audio.Decode(), recording("FLAC")[:9000], "damaged|truncated"),
        (audio.Decode(), recording("MP3")[:4000], "damaged|truncated"),
    ]:
        with pytest.raises(ValueError, match=message):
            transform(given)
    decode = audio.Decode()
    for rate in (RATE, RATE, 8000, 8000):
        decode(recording(rate=rate))
    assert caplog.text.count("both 16000 and 8000 Hz") == 1


@slow
def test_clips_are_drawn_by_row_key_and_serialise(av, soundfile, tmp_path):
    ds.config.set_seed(0)
    (tmp_path / "a").mkdir()
    (tmp_path / "a/0.mp4").write_bytes(movie())
    (tmp_path / "a/0.flac").write_bytes(recording("FLAC"))
    films = ds.ImageFolderDataset(tmp_path, extensions=[".mp4"]).repeat(12)
    films = films.map([video.Decode(4, 2), vision.CenterCrop(32)], num_parallel_workers=2).project("image")
    sounds = ds.ImageFolderDataset(tmp_path, extensions=[".flac"]).repeat(12).project("image")
    sounds = sounds.map(audio.Decode(8000, duration=0.1, return_rate=True), "image", ["sound", "rate"])
    data = films.zip(sounds).batch(12)
    pooled = rows_of(data, epochs=2)
    assert [column.shape for column in pooled[0]] == [(12, 4, 32, 32, 3), (12, 2, 800), (12,)]
    for column in (0, 1):
        assert len({clip.tobytes() for batch in pooled for clip in batch[column]}) > 12
    ds.config.set_debug_mode(True)
    np.testing.assert_equal(rows_of(ds.deserialize(ds.serialize(data)), epochs=2), pooled)


@pytest.mark.parametrize(("module", "library"), [(audio, "soundfile"), (video, "av")])
def test_a_missing_library_names_the_extra(monkeypatch, module, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf"mdpipe\[{module.__name__.removeprefix('mdpipe.')}\]"):
        module.Decode()(b"data")


@pytest.mark.parametrize(
    "case",
    [
        "video.Decode(0)",
        "video.Decode(4, 0)",
        "video.Decode(4, start='first')",
        "video.Decode()(np.zeros((2, 4, 4, 3)))",
        "audio.Decode(0)",
        "audio.Decode(duration=0)",
        "audio.Decode(start=-1)",
        "audio.Decode(mono=1)",
        "audio.Decode()(None)",
    ],
)
def test_wrong_arguments_are_refused(case):
    with pytest.raises((TypeError, ValueError), match=r"must be|needs a file's bytes"):
        eval(case)
