#!/usr/bin/env python3
"""mdpipe's benchmarks. Each command has its own --help.

bench.py [peers]     beside other loaders (docs/benchmarks.md, and the README's table)
bench.py loader      the part of that which has mdpipe.torch.DataLoader
bench.py machine     a large machine: the CUDA tests, a ResNet-50, and scaling with cores (one JSON file)
bench.py hop         what the runtime itself costs (docs/costs.md)
bench.py tuner       AutoTune beside the defaults and a sweep (docs/autotune.md)
bench.py autocache   AutoTune's cache of decoded images (docs/cache.md)
bench.py cache       a folder cache across jobs, and explain's predictions (docs/cache.md)
bench.py shards      tar shards beside webdataset and LitData, and resuming them (docs/shards.md)
bench.py shuffle     how well sharded files are mixed, and what that fetches and costs (docs/shuffling.md)
bench.py records     MindRecord and TFRecord files beside MindSpore's own readers (docs/records.md)
bench.py transforms  beside MindSpore's, and a video clip (docs/transforms.md, docs/audio-video.md)
bench.py pack        best-fit packing beside Grain's (docs/language-models.md)
bench.py stream      memory and time of a long text stream (docs/jobs.md)
bench.py ray         the Ray back end beside Ray Data (docs/ray.md)
"""

from __future__ import annotations

import os
import sys

from benchmark import environments, options

_SAME = "loader machine hop tuner autocache cache shards shuffle records transforms stream"
COMMANDS = {name: name for name in _SAME.split()} | {"pack": "packing", "ray": "on_ray"}  # and their modules


def main(arguments: list[str]) -> None:
    command = arguments.pop(0) if arguments and arguments[0] in ("peers", *COMMANDS) else "peers"
    if command == "peers":
        python, module = environments.ensure(options.parse(arguments).envs, "mdpipe"), "runner"
    else:
        python, module = sys.executable, COMMANDS[command]
    os.execve(python, [python, "-m", f"benchmark.{module}", *arguments], environments.variables())


if __name__ == "__main__":
    main(sys.argv[1:])
