"""Image files as people have them, against Pillow."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

from mdpipe import vision as v
from mdpipe._ops.draws import Draws, keyed
from mdpipe._ops.kernels import compile_chain, decode_image, turbojpeg
from mdpipe._ops.kernels.jpeg import Jpeg
from mdpipe._ops.kernels.libraries import opencv
from mdpipe._ops.kernels.resize import Box

NOISE = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
PHOTO = Image.fromarray(NOISE).resize((203, 149), Image.BICUBIC)

JPEGS = [
    ("RGB", {}),
    ("RGB", {"subsampling": 0, "optimize": True}),
    ("RGB", {"subsampling": 1}),
    ("RGB", {"progressive": True}),
    ("RGB", {"restart_marker_rows": 1}),
    ("RGB", {"keep_rgb": True}),
    ("L", {}),
    ("CMYK", {}),
]
FILES = [
    *(("jpeg", mode, options) for mode, options in JPEGS),
    *(("png", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
    ("png", "RGB", {"icc_profile": b"not a profile" * 20}),
    ("png", "P", {"transparency": 3}),
    ("bmp", "RGB", {}),
    ("ppm", "RGB", {}),
    ("tiff", "RGB", {"compression": "tiff_lzw"}),
    ("tiff", "L", {"big_tiff": True}),
    ("webp", "RGB", {}),
    ("webp", "RGB", {"lossless": True}),
    ("webp", "RGB", {"xmp": b"<x/>"}),
    ("gif", "P", {}),
]


def saved(kind="jpeg", mode="RGB", image=PHOTO, **options):
    file = io.BytesIO()
    image.convert(mode).save(file, kind, **options)
    return file.getvalue()


def distance(pixels, data):
    return np.abs(pixels.astype(int) - np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))).max()


def run(ops, files):
    return compile_chain(ops).run([files], Draws(keyed(3, np.arange(len(files)))), np.empty)[0]


@pytest.fixture(autouse=True)
def quiet(capfd):
    yield
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("kind", "mode", "options"), FILES)
def test_whole_files_decode_and_cut_ones_do_not(kind, mode, options):
    if kind == "gif" and "GIF:" not in opencv().getBuildInformation():
        pytest.skip("OpenCV reads GIF from 4.11 on")
    data = saved(kind, mode, **options)
    pixels = decode_image(data)
    assert pixels.dtype == np.uint8 and pixels.flags.writeable and distance(pixels, data) <= 1
    for length in (9, 20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(ValueError, match=r"truncated|is not a"):
            decode_image(data[:length])


def test_sixteen_bits_keep_their_upper_byte():
    deep = NOISE[..., 0].astype(np.uint16) * 256 + 17
    np.testing.assert_array_equal(
        decode_image(saved("png", "I;16", Image.fromarray(deep)))[..., 1], NOISE[..., 0]
    )


def test_black_ink_darkens():
    inked = Image.merge("CMYK", [*PHOTO.split(), PHOTO.convert("L")])
    data = saved("jpeg", "CMYK", inked)
    assert distance(decode_image(data), data) <= 1


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_exif_orientation_is_ignored(kind):
    exif = Image.Exif()
    exif[274] = 6
    np.testing.assert_array_equal(decode_image(saved(kind, exif=exif)), decode_image(saved(kind)))


def test_harmless_faults_of_a_jpeg_change_nothing():
    data = saved()
    scan = data.index(b"\xff\xda")
    faulty = [
        data + b"trailer",
        data[:-2],
        data[:-2] + b"\0" * 40 + data[-2:],
        data[:scan] + b"junk" + data[scan:],
        data.replace(b"JFIF\0\1", b"JFIF\0\7"),
    ]
    for each in faulty:
        np.testing.assert_array_equal(decode_image(each), decode_image(data))
        np.testing.assert_array_equal(Jpeg(memoryview(each)).decode_top(20)[:20], decode_image(data)[:20])
    with pytest.raises(ValueError, match="truncated"):
        decode_image(faulty[3][:-900])


def test_bad_data_is_named():
    png, jpeg = saved("png"), saved()
    for data, message in [
        (b"", "empty"),
        (b"<html>404</html>", "not a JPEG.*<html>"),
        (png[:900] + bytes([png[900] ^ 1]) + png[901:], "checksum"),
        (jpeg[:2000] + jpeg[-2:], "damaged"),
        (NOISE, "decoded already"),
        ("cat.jpg", "not str"),
    ]:
        for op in (v.Decode(), v.RandomCropDecodeResize(8, (0.9, 1))):
            with pytest.raises((ValueError, TypeError), match=message):
                op(data)


def test_the_pixel_limit_is_read_from_the_header():
    jpeg, png, bmp = saved(), saved("png"), saved("bmp")
    frame = jpeg.index(b"\xff\xc0") + 5
    for data in [
        jpeg[:frame] + struct.pack(">HH", 20000, 20000) + jpeg[frame + 4 :],
        png[:16] + struct.pack(">II", 20000, 20000) + png[24:],
        bmp[:18] + struct.pack("<ii", 20000, -20000) + bmp[26:],
        b"P6\n# 1 1\n20000 20000\n255\n",
    ]:
        with pytest.raises(ValueError, match="20000x20000, over the limit of 268,435,456"):
            decode_image(data)


@pytest.mark.parametrize(("mode", "options"), JPEGS)
def test_the_top_of_a_jpeg_is_exact(mode, options):
    file = Jpeg(memoryview(saved("jpeg", mode, **options)))
    whole = file.decode()
    for lines in range(1, 150):
        np.testing.assert_array_equal(file.decode_top(lines)[:lines], whole[:lines])


@pytest.mark.slow  # CI installs the library with the frameworks
@pytest.mark.skipif(turbojpeg.library() is None, reason="TurboJPEG 3.1 is not installed")
@pytest.mark.parametrize(("mode", "options"), JPEGS)
def test_a_region_of_a_jpeg_is_exact(mode, options):
    chance = np.random.default_rng(0)
    for height, width in [(1, 1), (3, 5), (17, 19), (33, 18), (149, 203)]:
        noise = Image.fromarray(chance.integers(0, 256, (height, width, 3), np.uint8))
        file = Jpeg(memoryview(saved("jpeg", mode, noise, **options)))
        whole = file.decode()
        for top, left in chance.integers(0, (height, width), (100, 2)).tolist():
            box = Box(top, left, *chance.integers(1, (height - top + 1, width - left + 1)).tolist())
            np.testing.assert_array_equal(file.decode_part(box), box.cut(whole))


@pytest.mark.slow
@pytest.mark.skipif(turbojpeg.library() is None, reason="TurboJPEG 3.1 is not installed")
def test_a_region_is_decoded_alone_unless_the_file_is_damaged():
    data, box = saved(), Box(100, 100, 20, 20)
    assert Jpeg(memoryview(data)).decode_part(box).base.shape == (24, 28, 3)
    for damaged in (data[:-900], data[: len(data) // 3] + data[-2:]):
        with pytest.raises(ValueError, match=r"truncated|damaged"):
            Jpeg(memoryview(damaged)).decode_part(box)


def test_the_rest_of_a_plain_jpeg_is_skipped_but_must_be_there():
    assert len(Jpeg(memoryview(saved())).decode_top(20)) == 32
    with pytest.raises(ValueError, match="truncated"):
        Jpeg(memoryview(saved()[:-900])).decode_top(20)


def test_fused_decoding_equals_decoding_and_then_cropping():
    files = [saved(), saved("png"), saved(mode="L"), np.frombuffer(saved(quality=30), np.uint8)] * 8
    crop = v.RandomResizedCrop(24)
    fused = run([v.Pad(0), crop], run([v.Decode()], files))
    np.testing.assert_array_equal(run([v.Decode(), crop], files), fused)
    np.testing.assert_array_equal(
        run([v.RandomCropDecodeResize(24)], files), run([crop], run([v.Decode()], files))
    )


def test_files_of_one_length_may_come_as_one_array():
    files = np.stack([np.frombuffer(saved(), np.uint8)] * 3)
    assert [distance(row, saved()) <= 1 for row in run([v.Decode()], files)] == [True] * 3


def test_reduced_decoding_is_close_and_not_the_same():
    files = [saved(image=PHOTO.resize((900, 700)))] * 12
    full, reduced = (run([v.RandomCropDecodeResize(96, reduced=flag)], files) for flag in (False, True))
    assert 0 < np.abs(full.astype(int) - reduced).mean() < 10
