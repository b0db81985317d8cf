"""The commands of `python -m mdpipe`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from mdpipe import __version__
from mdpipe._metrics.text import printable
from mdpipe._store import command as _cache_command

__all__: list[str] = []


def _report(arguments: argparse.Namespace) -> int:
    from mdpipe._report import output, saved

    source = output.paths_for(arguments.file).samples if os.path.isdir(arguments.file) else arguments.file
    profile = saved.load(source)
    beside = source if source.lower().endswith(".json") else f"{source}.json"
    paths = output.paths_for(arguments.output or beside)
    if os.path.realpath(source) in map(os.path.realpath, (paths.page, paths.trace)):
        raise ValueError(f"the report would be written over {source}; name another --output")
    output.write_views(profile, paths.page, paths.trace)
    print(printable(paths.page), printable(paths.trace), sep="\n")
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    from mdpipe import config
    from mdpipe._report import doctor

    findings = list(doctor.examine(__version__, config._snapshot().portable))
    width = max(len(finding.topic) for finding in findings)
    for topic, text, healthy in findings:
        print(f"{topic:{width}}  {'' if healthy else 'PROBLEM: '}{printable(text)}")
    return 0 if all(finding.healthy for finding in findings) else 1


def _index(arguments: argparse.Namespace) -> int:
    from mdpipe.sources._indexing import build_index

    print(printable(build_index(arguments.files, arguments.format, arguments.options, arguments.beside)))
    return 0


def _main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m mdpipe", description="Tools for mdpipe's pipelines.")
    parser.add_argument("--version", action="version", version=f"mdpipe {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    report = commands.add_parser("report", help="draw the page and the trace from a Profiler's samples")
    report.add_argument("file", metavar="FILE", help="the samples, or the folder that a Profiler was given")
    report.add_argument(
        "-o", "--output", metavar="PATH", help="a .html file or a folder (default: beside FILE)"
    )
    report.set_defaults(run=_report)
    doctor = commands.add_parser("doctor", help="print the detected budgets, shared memory and versions")
    doctor.set_defaults(run=_doctor)
    index = commands.add_parser("index", help="find the counts and offsets of data files ahead of a job")
    index.add_argument("files", nargs="+", metavar="FILES", help="paths, URLs, folders or patterns")
    index.add_argument("--format", help="tar, tfrecord, jsonl, csv, text or arrow (default: by the names)")
    index.add_argument("--options", default="{}", metavar="JSON", help="more arguments for the source")
    index.add_argument("--beside", action="store_true", help="also write each file's index next to it")
    index.set_defaults(run=_index)
    _cache_command.add_to(commands)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (OSError, ValueError) as error:
        print(f"mdpipe: {printable(str(error))}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(_main())
