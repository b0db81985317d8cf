"""Workers on a Ray cluster.

    supervisor -- template -- gateway (the Ray driver: a proxy thread for each worker) == actors

Only the gateway and the actors import Ray. The rest of mdpipe sees `RayCluster` alone, as a `Cluster`.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mdpipe._plan.plan import Plan
from mdpipe._runtime.cluster import Cluster, ClusterLink


@dataclass(frozen=True)
class RayCluster(Cluster):
    name = "Ray"
    workers_name = "Ray actors"

    address: str  # empty: the default cluster, which `place` finds
    runtime_env: str = "{}"  # as JSON

    @classmethod
    def at(cls, address: Any, argument: str = "address") -> RayCluster:
        if address is None or address == "auto":
            return cls("")
        if not isinstance(address, str):
            raise TypeError(f'{argument} must be a "host:port" string or None, not {address!r:.200}')
        match = re.fullmatch(r"[^\s/]+:([0-9]{1,5})", address)
        if match is None or int(match[1]) > 65535:
            hint = "; Ray Client and job addresses are not supported" if "://" in address else ""
            raise ValueError(f'{argument} must be the "host:port" of a Ray head, not {address!r:.200}{hint}')
        return cls(address)

    def place(self, plan: Plan, ops: list[Any], others: Sequence[Cluster]) -> tuple[Plan, list[Any]]:
        from mdpipe._runtime.ray.placement import fuse

        if len(clusters := {self, *others}) > 1:
            names = " and ".join(sorted(getattr(each, "address", "") or "the default" for each in clusters))
            raise ValueError(f"a pipeline can use one Ray cluster, and this one names {names}")
        if importlib.util.find_spec("ray") is None:
            raise ModuleNotFoundError('distribute() needs Ray: pip install "mdpipe[ray]"', name="ray")
        own, runtime_env = _application_cluster()
        address = self.address or own or self.at(os.environ.get("RAY_ADDRESS") or None, "RAY_ADDRESS").address
        found = RayCluster(address or "auto", json.dumps(runtime_env if address == own else {}))
        return fuse(replace(plan, cluster=found), ops)

    def connect(self, segment_fd: int) -> ClusterLink:
        from mdpipe._runtime.ray.link import GatewayLink

        return GatewayLink(segment_fd)


def _application_cluster() -> tuple[str, dict[str, Any]]:
    """The address and the runtime_env of the application's own Ray, if it has started one."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return "", {}
    context = ray.get_runtime_context()
    return context.gcs_address, dict(context.runtime_env)
