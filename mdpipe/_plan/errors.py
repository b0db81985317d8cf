"""What went wrong with a row, as a record that travels and as the exception that the caller sees."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Failure:
    op: str
    cause: str  # "ValueError: ..."
    row: int | None = None  # the index in its source
    path: str | None = None
    epoch: int | None = None
    traceback: str = ""
    exception: bytes | None = field(default=None, repr=False)  # pickled, where that is possible

    def where(self) -> str:
        row = "" if self.row is None else f" on row {self.row}"
        path = "" if self.path is None else f" of {self.path}"
        epoch = "" if self.epoch is None else f" in epoch {self.epoch + 1}"
        return row + path + epoch

    def error(self) -> PipelineError:
        message = f"{self.op} failed{self.where()}: {self.cause}"
        if self.traceback:
            message += f"\n\nThe original error:\n{self.traceback.rstrip()}"
        return PipelineError(message, self.op, self.row, self.traceback, self.path)


class Fatal(Exception):
    """Ends the run whatever the error mode. Its text is the whole cause."""


class Poisoned(Exception):
    """Stands in for a row that killed its workers or ran out of time: the cause, then any stack."""


class Overdue(Exception):
    """Nothing came before the caller's deadline."""


class PipelineError(RuntimeError):
    """A fault in a running pipeline.

    `op` names the op, `row` is the row's index in its source, `path` is its file, and `traceback`
    is the original traceback as text. Each is None or empty where it does not apply. The original
    exception is `__cause__`, if it can be pickled.
    """

    __module__ = "mdpipe"

    def __init__(
        self,
        message: str,
        op: str | None = None,
        row: int | None = None,
        traceback: str = "",
        path: str | None = None,
    ) -> None:
        super().__init__(message)
        self.op = op
        self.row = row
        self.traceback = traceback
        self.path = path
