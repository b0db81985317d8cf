"""Finding the Ray cluster that a dataset names. The trainer never imports Ray for it."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import sys
from dataclasses import replace
from typing import Any

from mdpipe._plan.graph import Plan
from mdpipe._plan.placement import place


def check_address(address: Any, name: str = "address") -> str:
    """Empty for the default cluster."""
    if address is None or address == "auto":
        return ""
    if not isinstance(address, str):
        raise TypeError(f'{name} must be a "host:port" string or None, not {address!r:.200}')
    match = re.fullmatch(r"[^\s/]+:([0-9]{1,5})", address)
    if match is None or int(match[1]) > 65535:
        hint = "; Ray Client and job addresses are not supported" if "://" in address else ""
        raise ValueError(f'{name} must be the "host:port" of a Ray head, not {address!r:.200}{hint}')
    return address


def _joined() -> tuple[str, dict[str, Any]]:
    """The address and the runtime_env of the application's own Ray, if it has started one."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return "", {}
    context = ray.get_runtime_context()
    return context.gcs_address, dict(context.runtime_env)


def placed(plan: Plan, ops: list[Any]) -> tuple[Plan, list[Any]]:
    addresses = {node.cluster for node in plan.root.walk() if node.cluster is not None}
    if not addresses:
        return plan, ops
    if len(addresses) > 1:
        names = sorted(address or "the default" for address in addresses)
        raise ValueError(f"a pipeline can use one Ray cluster, and this one names {' and '.join(names)}")
    if importlib.util.find_spec("ray") is None:
        raise ModuleNotFoundError('distribute() needs Ray: pip install "mdpipe[ray]"', name="ray")
    own, runtime_env = _joined()
    address = addresses.pop() or own or check_address(os.environ.get("RAY_ADDRESS") or None, "RAY_ADDRESS")
    cluster = address or "auto", json.dumps(runtime_env if address == own else {})
    return place(replace(plan, settings=replace(plan.settings, cluster=cluster)), ops)
