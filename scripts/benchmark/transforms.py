"""CPU time of single transforms beside MindSpore's, and of a video clip beside the whole file.

    python scripts/bench.py transforms [images] [video] [--rounds 3]

The libraries take turns, each in a process of its own on one core. The tables go into docs/transforms.md
and docs/audio-video.md. The video needs PyAV.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

from . import environments, options, pages
from .transform_timer import cpu_s, photo

DOCS = environments.REPOSITORY / "docs"
SUBPOLICIES = (
    "[(v.Posterize(4), 0.4), (v.Rotate(30), 0.6)], [(v.Solarize(142), 0.6), (v.AutoContrast(), 0.6)]"
)
CASES = [
    "AdjustBrightness(1.1)",
    "AdjustContrast(1.1)",
    "AdjustHue(0.1)",
    "AdjustSaturation(1.1)",
    "AdjustSharpness(1.1)",
    "Affine(15, (0.02, 0), 1.05, 5)",
    "AutoAugment()",
    "AutoContrast()",
    "AutoContrast(2)",
    "Equalize()",
    "Invert()",
    "NormalizePad([124, 116, 104], [58, 57, 57])",
    "Posterize(4)",
    "RandomColor()",
    "RandomPosterize((4, 8))",
    f"RandomSelectSubpolicy([{SUBPOLICIES}])",
    "RandomSharpness()",
    "RandomSolarize()",
    "Rotate(15)",
    "Solarize(128)",
    "TrivialAugmentWide()",
]
COLUMNS = {  # the image's side, calls, and whether they are made by a map
    "In `map`, 224²": (224, 256, True),
    "In `map`, 32²": (32, 2048, True),
    "Called, 224²": (224, 96, False),
    "Called, 32²": (32, 256, False),
}
FPS, SECONDS, HEIGHT, WIDTH, CLIPS = 30, 10, 360, 640, 12


def images(envs: Path, rounds: int, only: str) -> str:
    pythons = {"mdpipe": sys.executable, "mindspore.dataset": environments.ensure(envs, "mindspore")}
    with contextlib.ExitStack() as stack:
        timers = [
            stack.enter_context(
                subprocess.Popen(
                    [python, "-m", "benchmark.transform_timer", library],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for library, python in pythons.items()
        ]

        def ask(timer: subprocess.Popen[str], *request: object) -> float:
            print(json.dumps(request), file=timer.stdin, flush=True)
            return float(timer.stdout.readline())

        for timer in timers:  # the first pipeline pays for imports
            ask(timer, "v.Invert()", 32, 16, True)
        rows = []
        for case in (each for each in CASES if only in each):
            row = [f"`{case.replace(SUBPOLICIES, '...')}`"]
            for column in COLUMNS.values():
                taken = [[ask(timer, f"v.{case}", *column) for timer in timers] for _ in range(rounds)]
                ours, theirs = np.median(taken, axis=0)
                row.append(f"{ours * 1e6:.0f} µs, {theirs / ours:.1f}×")
            print(*row, sep=" | ", flush=True)
            rows.append(row)
    return pages.table(["Transform", *COLUMNS], rows)


def movie() -> bytes:
    """A pan over a noisy picture, in H.264 with B-frames, and a keyframe each second."""
    import av

    file, scene = io.BytesIO(), photo(WIDTH + 2 * FPS * SECONDS)
    with av.open(file, "w", "mp4") as container:
        settings = {"preset": "veryfast", "x264-params": f"keyint={FPS}:scenecut=0"}
        stream = container.add_stream("libx264", FPS, settings, width=WIDTH, height=HEIGHT)
        for number in range(FPS * SECONDS):
            view = np.ascontiguousarray(scene[number:, 2 * number :][:HEIGHT, :WIDTH])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def video(rounds: int) -> str:
    import av

    import mdpipe as ds

    data, starts = movie(), np.linspace(0, FPS * SECONDS - 31, CLIPS).round().astype(int).tolist()

    def whole(rgb: bool) -> list[object]:
        reformat = av.video.reformatter.VideoReformatter().reformat
        with av.open(io.BytesIO(data)) as container:
            container.streams.video[0].thread_count = 1
            frames = container.decode(video=0)
            return [reformat(f, format="rgb24", threads=1).to_ndarray() if rgb else None for f in frames]

    def clips() -> list[np.ndarray]:
        return [ds.video.Decode(16, 2, start=first / FPS)(data) for first in starts]

    frames = whole(rgb=True)
    if not all(np.array_equal(clip, frames[at : at + 31 : 2]) for clip, at in zip(clips(), starts)):
        raise SystemExit("a clip's frames differ from those of the whole file")
    del frames
    taken = [
        (cpu_s(clips) / CLIPS, cpu_s(lambda: whole(rgb=True)), cpu_s(lambda: whole(rgb=False)))
        for _ in range(rounds)
    ]
    clip_s, *whole_s = map(statistics.median, zip(*taken))
    rows = [["`video.Decode(16, stride=2)`", f"{clip_s * 1e3:.0f} ms", ""]]
    for name, each in zip(("as RGB", "decoded and not converted"), whole_s):
        rows.append([f"The whole file with PyAV, {name}", f"{each * 1e3:.0f} ms", f"{clip_s / each:.2f}"])
    return pages.table(["Read", "CPU time", "The clip's share of it"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="bench.py transforms", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="images, video or, by default, both")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="transforms with this in their name; no page is written")
    parser.add_argument("--envs", type=Path, default=options.default_envs())
    chosen = parser.parse_args()
    parts = set(chosen.parts or ("images", "video"))
    if chosen.rounds < 1 or parts - {"images", "video"}:
        parser.error("the parts are images and video, and --rounds must be at least 1")
    if "images" in parts:
        table = images(chosen.envs, chosen.rounds, chosen.only)
        if not chosen.only:
            pages.rewrite(DOCS / "transforms.md", "transforms", table)
    if "video" in parts:
        print(table := video(chosen.rounds))
        pages.rewrite(DOCS / "audio-video.md", "video", table)


if __name__ == "__main__":
    main()
