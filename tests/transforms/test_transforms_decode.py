"""Image files as people have them, against Pillow."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

from mdpipe import vision as v
from mdpipe._kernels import compile_chain, decode_image, turbojpeg
from mdpipe._kernels.jpeg import Jpeg
from mdpipe._kernels.libraries import opencv
from mdpipe._kernels.resize import Box
from mdpipe._readers.folder import IMAGE_SUFFIXES
from mdpipe._seeding.draws import Draws, keyed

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
    ("gif", "RGBA", {"transparency": 3, "comment": b"x" * 300}),
    *(("tiff", mode, {}) for mode in ("RGBA", "LA", "P", "1", "CMYK")),
    ("tiff", "RGBA", {"compression": "tiff_adobe_deflate"}),
    ("tiff", "RGBA", {"big_tiff": True}),
    *((kind, "RGBA", {}) for kind in ("bmp", "webp", "avif", "jpeg2000")),
    *((kind, mode, {}) for kind in ("avif", "jpeg2000") for mode in ("RGB", "L")),
]


def saved(kind="jpeg", mode="RGB", image=PHOTO, **options):
    file, image = io.BytesIO(), image.convert(mode)
    if mode in ("RGBA", "LA"):
        image.putalpha(image.convert("L").rotate(180))
    image.save(file, kind, **options)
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
    if kind in ("gif", "avif") and not opencv().haveImageWriter(f".{kind}"):
        pytest.skip("this OpenCV is too old for the format")
    if kind == "avif" and ".avif" not in Image.registered_extensions():
        pytest.skip("this Pillow is too old for the format")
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


def test_alpha_does_not_darken_a_tiff():
    file = io.BytesIO()
    Image.new("RGBA", (3, 2), (200, 100, 50, 128)).save(file, "tiff")
    assert decode_image(file.getvalue())[0, 0].tolist() == [200, 100, 50]


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".ppm", ".jp2"])
def test_sixteen_bit_colour_is_scaled_to_eight(suffix):
    deep = np.asarray(PHOTO).astype(np.uint16) * 257
    lossless = [opencv().IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == ".jp2" else []
    data = opencv().imencode(suffix, deep[..., ::-1], lossless)[1]
    np.testing.assert_array_equal(decode_image(data), np.asarray(PHOTO))


@pytest.mark.parametrize(
    "data",
    [b"P5\n2 1\n15\n\x07\x0f", b"P2\n2 1\n15\n7 15\n", b"P3 1 1 1023 1023 256 16\n", b"P1\n2 1\n0 1\n",
     b"P6\n1 1\n1023\n\x03\xff\x01\x00\x00\x10"],
)  # fmt: skip
def test_a_pnm_is_scaled_by_its_value_of_white(data):
    assert distance(decode_image(data), data) == 0


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int16"])
def test_a_tiff_with_no_scale_names_its_sample_type(dtype):
    data = opencv().imencode(".tiff", NOISE[..., 0].astype(dtype) - 100)[1]
    with pytest.raises(ValueError, match=f"{dtype} samples.*tifffile"):
        decode_image(data)


def test_every_listed_extension_decodes_or_names_the_package(monkeypatch):
    kinds = Image.registered_extensions()
    for suffix in filter(kinds.get, IMAGE_SUFFIXES):
        data = saved(kinds[suffix])
        if suffix not in (".gif", ".avif") or opencv().haveImageWriter(suffix):
            assert distance(decode_image(data), data) <= 1
    monkeypatch.setattr(opencv(), "haveImageWriter", lambda suffix: False)
    with pytest.raises(ValueError, match="cannot read GIF; upgrade opencv-python-headless"):
        decode_image(saved("gif"))


def test_black_ink_darkens():
    inked = Image.merge("CMYK", [*PHOTO.split(), PHOTO.convert("L")])
    data = saved("jpeg", "CMYK", inked)
    assert distance(decode_image(data), data) <= 1


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_exif_orientation_is_ignored(kind):
    exif = Image.Exif()
    exif[274] = 6
    np.testing.assert_array_equal(decode_image(saved(kind, exif=exif)), decode_image(saved(kind)))


@pytest.mark.parametrize(("mode", "options"), JPEGS)
def test_harmless_faults_of_a_jpeg_change_nothing(mode, options):
    data = saved("jpeg", mode, **options)
    scan, last = data.index(b"\xff\xda"), data.rindex(b"\xff\xda")
    faulty = [
        data[:scan] + b"junk" + data[scan:],
        data[:last] + b"junk" * 9 + data[last:],
        data + b"trailer",
        *(data[:-2] + b"\0" * count + data[-2:] for count in (*range(1, 12), 40)),
        data.replace(b"JFIF\0\1", b"JFIF\0\7"),
    ]
    if "progressive" not in options:
        end = scan + 2 + data[scan + 3]
        faulty += [data[:-2], data[: end - 3] + b"\0\0\0" + data[end:]]
    for each in faulty:
        np.testing.assert_array_equal(decode_image(each), decode_image(data))
    with pytest.raises(ValueError, match="truncated"):
        decode_image(faulty[0][:-900])


@pytest.mark.parametrize(("mode", "options"), JPEGS)
def test_a_jpeg_that_lacks_data_is_damaged_though_it_has_its_end_marker(mode, options):
    data = saved("jpeg", mode, **options)
    for missing in (8, 30, 200, 900):
        with pytest.raises(ValueError, match="damaged"):
            decode_image(data[:-missing] + data[-2:])


def test_a_jpeg_that_lacks_all_or_part_of_a_restart_interval_is_damaged():
    data = saved(restart_marker_rows=1)
    start, end = data.index(b"\xff\xd3"), data.index(b"\xff\xd4")
    for damaged in (data[:start] + data[end:], data[:end] + data[-2:], data[: end - 50] + data[end:]):
        with pytest.raises(ValueError, match="damaged"):
            decode_image(damaged)


def test_stray_bytes_before_a_restart_marker_are_damage():
    data = saved(restart_marker_rows=1)
    with pytest.raises(ValueError, match="damaged"):
        decode_image(data.replace(b"\xff\xd3", b"junk" * 9 + b"\xff\xd3"))


def test_a_jpeg_with_unusual_subsampling_is_read():
    grey = Image.new("RGB", (24, 8), (128, 128, 128))
    data = bytearray(saved(image=grey, subsampling=0))
    scan = data.index(b"\xff\xda") + 14
    data[data.index(b"\xff\xc0") + 11] = 0x31  # three blocks of brightness across, for one of each colour
    data[scan:-2] = int("001010" * 3 + "0000" * 2 + "111111", 2).to_bytes(4, "big")  # five empty blocks
    np.testing.assert_array_equal(decode_image(data), np.asarray(grey))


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


def test_a_cut_jpeg_is_refused_wherever_the_crop_lies():
    with pytest.raises(ValueError, match="truncated"):
        Jpeg(memoryview(saved()[:-900])).decode_part(Box(0, 0, 20, 20))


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
