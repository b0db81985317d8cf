"""Recording what pipelines do over time."""

from __future__ import annotations

import os
from logging import INFO, WARNING

from mdpipe import __version__
from mdpipe._metrics import recorders
from mdpipe._report import output
from mdpipe._report.recording import Recording
from mdpipe._runtime import ranks
from mdpipe._runtime.log import log

__all__ = ["Profiler"]


class Profiler:
    """Records every pipeline that is read inside its `with` block, and then writes a report.

    It writes an HTML page, the samples as JSON, and a trace for Perfetto. An `output_path` that ends in
    ".html" names the page, and one that ends in ".json" the samples; the other files go beside it. Any
    other path is a folder for all three. In a job of several ranks, each name gets "_rank<N>".

    The samples are also saved once a minute, so a job that is killed leaves them behind. Entering the
    same profiler again adds to its profile.
    """

    __module__ = "mdpipe"

    def __init__(self, output_path: str | os.PathLike[str]) -> None:
        launch = ranks.detect()
        rank = launch.rank if launch and launch.world_size > 1 else None
        self._paths = output.paths_for(output_path, rank)
        self._recording = Recording(self._paths.samples, rank, __version__)
        self._pid = os.getpid()

    @property
    def report_path(self) -> str:
        """Where the HTML page is written."""
        return self._paths.page

    @property
    def samples_path(self) -> str:
        """Where the samples are written. `python -m mdpipe report` draws the page from them."""
        return self._paths.samples

    @property
    def trace_path(self) -> str:
        """Where the trace is written, in Chrome's JSON format."""
        return self._paths.trace

    def __enter__(self) -> Profiler:
        if self._recording in recorders.active:
            raise RuntimeError("this Profiler is on already")
        output.prepare(self._paths)
        self._pid = os.getpid()
        recorders.active += (self._recording,)
        try:
            _flush()
        except BaseException:
            self._leave()
            raise
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._leave()
        if os.getpid() != self._pid:
            return
        try:
            _flush()
        finally:
            self._write(failing=kind is not None)

    def _leave(self) -> None:
        recorders.active = tuple(each for each in recorders.active if each is not self._recording)

    def _write(self, failing: bool) -> None:
        profile = self._recording.snapshot()
        try:
            output.write_samples(profile, self.samples_path)
            output.write_views(profile, self.report_path, self.trace_path)
        except OSError as error:
            if not failing:  # otherwise the block's own error is the one to raise
                raise
            log(WARNING, f"Cannot write the profile: {error}")
            return
        if profile.pipelines:
            log(INFO, f"The profiler's report is in {self.report_path}")
        elif not failing:
            log(WARNING, "The profile is empty: no pipeline was read inside the Profiler, outside debug mode")


def _flush() -> None:
    for reporter in list(recorders.reporters):
        reporter.flush_samples()
