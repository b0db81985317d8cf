"""What a pass takes over from the ranks of an earlier job. `dataset/_reshard.py` works that out.

It is kept in each op's standing record, under "handed", until the pass is over. A source is handed the rows
that the old ranks left unused, and the ops after it number those from 0 as if they were a whole pass.
"""

from __future__ import annotations

from typing import Any, TypedDict

from mdpipe._schedule.resume import STANDING, Records, ResumeRequest, RunId
from mdpipe._schedule.task import PassId


class Numbering(TypedDict):
    """Which of an op's own rows the next op sees as 0, 1, 2 and so on."""

    count: int  # of the first ones, which need not be consecutive
    rows: list[int]  # the last of those: as many as may still be wanted
    start: int  # the row that follows them
    stop: int | None


class Handed(TypedDict, total=False):
    numbering: Numbering
    record: dict[str, Any]  # to begin the pass with
    last_part: int  # of a repeat: the last round from which rows are missing, so that it may be empty
    drawn: int  # by a mix, on all the earlier ranks
    spans: list[tuple[int, list[tuple[int, int | None]]]]  # for a pack, by a document's key: what is left
    cut: list[int]  # for a source: its rows that have such spans


def name_of(pass_id: PassId) -> str:
    return ",".join(map(str, pass_id))


def pass_of(name: str) -> PassId:
    return tuple(map(int, name.split(",")))


def handed_to(records: Records, run: RunId) -> Handed:
    number, pass_id = run
    passes = records.get((number, STANDING), {}).get("handed")
    handed: Handed = passes.get(name_of(pass_id), {}) if passes else {}
    return handed


def is_pending(records: Records) -> bool:
    return any("handed" in record for (_, pass_id), record in records.items() if pass_id == STANDING)


def record_of(records: Records, run: RunId) -> dict[str, Any]:
    return records.get(run) or handed_to(records, run).get("record", {})


def own_request(handed: Handed, request: ResumeRequest) -> ResumeRequest:
    """A request of the next op, in this op's own numbers."""
    if (numbering := handed.get("numbering")) is None:
        return request
    count, rows, shift = numbering["count"], numbering["rows"], numbering["start"] - numbering["count"]
    first = count - len(rows)
    again = [rows[row - first] if row < count else row + shift for row in request.again]
    if request.start is None:
        return ResumeRequest(again, None)
    stops = [numbering["stop"], None if request.stop is None else max(request.stop, count) + shift]
    stop = min((each for each in stops if each is not None), default=None)
    return ResumeRequest([*again, *rows[request.start - first :]], max(request.start, count) + shift, stop)


def still_needed(standing: dict[str, Any], epoch: int, asked: dict[PassId, ResumeRequest]) -> dict[str, Any]:
    """A standing record without what is used up. `asked` has the requests to the op's open passes."""
    if "handed" not in standing:
        return standing
    oldest, passes = min(asked, default=(epoch,)), {}
    for name, handed in standing["handed"].items():
        if (pass_id := pass_of(name)) < oldest:
            continue
        numbering, request = handed.get("numbering"), asked.get(pass_id)
        if numbering and numbering["rows"] and request is not None:
            count, rows = numbering["count"], numbering["rows"]
            lowest = min(*request.again[:1], count, count if request.start is None else request.start)
            handed = handed | {"numbering": numbering | {"rows": rows[len(rows) - count + lowest :]}}
        passes[name] = handed
    rest = {key: value for key, value in standing.items() if key != "handed"}
    return rest | {"handed": passes} if passes else rest
