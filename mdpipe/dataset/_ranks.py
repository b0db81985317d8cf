"""Giving each rank its share of a dataset."""

from __future__ import annotations

from mdpipe._plan.graph import Node, Settings


def warn_of_unequal_steps(root: Node, settings: Settings) -> None:
    return
