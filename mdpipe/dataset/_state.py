"""A cursor as the JSON that users store, and the checks that it is whole and belongs to this pipeline."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any, cast

from mdpipe._plan.plan import Plan
from mdpipe._runtime.trainer.run import Position
from mdpipe._schedule.resume import Cursor
from mdpipe.dataset import _elastic, _mixing, _old_order, _tree
from mdpipe.dataset._graph import Node

VERSION = 2  # version 1 is a subset of it


def checksum(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _op_checksums(root: Node) -> list[str]:
    return [checksum([*node.traits.fingerprint(), node.op.fingerprint()]) for node in root.walk()]


def graph_of(state: Any, root: Node) -> Node:
    """`root`, or the graph that an earlier version made of it, if the state is from that."""
    try:
        first = state if isinstance(state, Mapping) else state[0]
        theirs = [each for _, each in first["pipeline"]["ops"]]
    except (TypeError, ValueError, LookupError):
        return root  # reading it will say what is wrong
    graphs = chain([root], _old_order.graphs(root))
    return next((graph for graph in graphs if _matches(graph, theirs)), root)


def _matches(graph: Node, checksums: list[str]) -> bool:
    """But for the weights of its mixes."""
    ops = list(zip(graph.walk(), _op_checksums(graph)))
    return len(ops) == len(checksums) and all(
        own == saved or node.traits.mixes for (node, own), saved in zip(ops, checksums)
    )


class StateFormat:
    def __init__(self, root: Node, plan: Plan) -> None:
        self._root = root
        self._plan = plan

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """Shards and batch sizes stand apart from the ops, since a job may resume on other ranks."""
        ops = [[placed.name, own] for placed, own in zip(self._plan.root.walk(), _op_checksums(self._root))]
        return {
            "ops": ops,
            "batch_sizes": [node.traits.group for node in self._root.walk() if node.traits.batches],
            "shards": [list(shard) for shard in _tree.shards(self._root)],
            "skips_bad_rows": self._plan.settings.error_mode == "skip",
        }

    def write(self, position: Position) -> dict[str, Any]:
        cursor = position.cursor()
        state = {
            "version": VERSION,
            "seed": cursor.seed,
            "epoch": cursor.epoch,
            "step": cursor.step,
            "first_epoch": position.origin,
            "pipeline": self._identity,
            "buffers": [
                [number, pass_id, saved] for (number, pass_id), saved in sorted(cursor.records.items())
            ],
        }
        own: dict[str, Any] = json.loads(json.dumps(state))
        return own | {"checksum": checksum(own)}

    def read(self, state: Any) -> tuple[Cursor, int]:
        """From one state, or from those of all the ranks of a job."""
        if isinstance(state, list | tuple):
            return self._read_all(list(map(self._checked, state)))
        own = self._checked(state)
        cursor, theirs, ours = self._cursor(own), own["pipeline"], self._identity
        if any(theirs[key] != ours[key] for key in ("shards", "batch_sizes")):
            cursor = replace(cursor, records=_elastic.translate(self._root, self._plan, theirs, ours, cursor))
        return self._reweighted(cursor, theirs), own["first_epoch"]

    def _read_all(self, states: list[dict[str, Any]]) -> tuple[Cursor, int]:
        states, ours = _elastic.in_rank_order(states), self._identity
        theirs = states[0]["pipeline"]
        for own in states:
            if all(own["pipeline"][key] == ours[key] for key in ("shards", "batch_sizes")):
                return self._reweighted(self._cursor(own), theirs), own["first_epoch"]
        cursors = list(map(self._cursor, states))
        cursor = _elastic.translate_all(self._root, self._plan, theirs, ours, cursors)
        return self._reweighted(cursor, theirs), states[0]["first_epoch"]

    def _cursor(self, own: dict[str, Any]) -> Cursor:
        saved = {(number, tuple(pass_id)): record for number, pass_id, record in own["buffers"]}
        return Cursor(own["seed"], own["epoch"], own["step"], saved)

    def _reweighted(self, cursor: Cursor, theirs: dict[str, Any]) -> Cursor:
        for node, saved, own in zip(self._plan.root.walk(), theirs["ops"], self._identity["ops"]):
            if node.traits.mixes and saved != own:
                records = _mixing.with_own_weights(self._root, self._plan, node, cursor.records)
                cursor = replace(cursor, records=records)
        return cursor

    def _checked(self, state: Any) -> dict[str, Any]:
        if not isinstance(state, Mapping):
            raise TypeError(f"the state must be a dict from state_dict(), not {type(state).__name__}")
        if "version" not in state:
            raise ValueError('the state has no "version", so it is not from state_dict(), or is damaged')
        if state["version"] not in range(1, VERSION + 1):
            raise ValueError(
                f"the state's version is {state['version']!r:.40}, and this mdpipe reads 1 to {VERSION}"
            )
        try:
            own = json.loads(json.dumps(dict(state)))
            whole = own.pop("checksum") == checksum(own)
        except (TypeError, ValueError, KeyError, RecursionError):
            whole = False
        if not whole:
            raise ValueError("the state is damaged: it does not match its checksum")
        self._check_pipeline(own["pipeline"], bool(own["step"]))
        return cast("dict[str, Any]", own)

    def _check_pipeline(self, theirs: dict[str, Any], mid_epoch: bool) -> None:
        ours = self._identity
        mixes = {node.name for node in self._plan.stages if node.traits.mixes}  # whose weights may differ
        for saved, own in zip_longest(theirs["ops"], ours["ops"]):
            if saved != own and not (saved and own and saved[0] == own[0] in mixes):
                names = [" > ".join(name for name, _ in each["ops"]) for each in (theirs, ours)]
                how = (
                    f"{own[0]} has other data or arguments" if names[0] == names[1] else f"it has {names[0]}"
                )
                raise ValueError(f"the state is from another pipeline than {names[1]}: {how}")
        if mid_epoch and theirs["skips_bad_rows"] != ours["skips_bad_rows"]:
            raise ValueError("the state was saved under another error_samples_mode, which gives other rows")
