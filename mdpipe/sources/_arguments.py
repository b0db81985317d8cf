"""Checks of arguments that several sources share."""

from __future__ import annotations

from typing import Any

from mdpipe._util.checks import check_choice, check_names


def check_usage(usage: Any) -> str:
    return "all" if usage is None else check_choice("usage", usage, ("train", "test", "all"))


def refuse(**arguments: Any) -> None:
    """Refuse MindSpore's arguments that have no counterpart here, unless they are None."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is not supported: leave it out, or pass None")


def check_columns(name: str, columns: Any) -> tuple[str, ...] | None:
    return None if columns is None else check_names(name, columns)


def check_encoding(encoding: Any) -> str | None:
    if encoding is None:
        return None
    if not isinstance(encoding, str):
        raise TypeError(f"encoding must be a name such as 'cp1252', not {encoding!r}")
    try:
        "a".encode(encoding)
    except LookupError:
        raise ValueError(f"encoding must be a name such as 'cp1252', not {encoding!r}") from None
    return encoding
