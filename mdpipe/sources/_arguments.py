"""Checks of arguments that several sources share."""

from __future__ import annotations

from typing import Any

from mdpipe._plan.checks import check_choice


def check_usage(usage: Any) -> str:
    return "all" if usage is None else check_choice("usage", usage, ("train", "test", "all"))


def refuse(**arguments: Any) -> None:
    """Refuse MindSpore's arguments that have no counterpart here, unless they are None."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is not supported: leave it out, or pass None")
