"""The settings that a pipeline runs under, and their limits."""

from __future__ import annotations

from dataclasses import dataclass

MAX_WORKERS = 2048
MAX_DEPTH = 128
MAX_CONCURRENCY = 4096


@dataclass(frozen=True)
class Settings:
    """A snapshot of `config`."""

    seed: int | None = None
    workers: int = 2
    depth: int = 2
    debug: bool = False
    error_mode: str = "return"
    max_bad_share: float = 0.1
    max_row_bytes: int = 2**31
    shuffle_window_bytes: int = 96 << 20
    stall_warning_s: float = 300
    row_timeout_s: float | None = None
    start_method: str = "spawn"
    autotune: bool = False
    autotune_implied: bool = False  # it is on only because some argument is "auto"
    from_loader: bool = False  # it serves a DataLoader, whose user knows other names for things
    autotune_prefix: str | None = None
    autotune_cache: int | None = None  # bytes; None: whatever the memory budget leaves
    autotune_interval_ms: int = 100
    monitor_interval_ms: int = 1000
    policy: str = "model"
    cadence: str = "auto"
    cpu_budget: float | None = None
    memory_budget: int | None = None
    ordered: bool = True
    local_ranks: int = 1
    host_cores: int = 0  # of all local ranks, which only the trainer can find out; 0: not known
    portable: bool = False
    chunk_units: int | None = None  # fixed, for tests and benchmarks; None follows the cost of a row
