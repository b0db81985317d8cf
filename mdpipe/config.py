"""Settings for the process. A pipeline takes a snapshot of them when its iterator is made."""

from __future__ import annotations

import enum
import os
import sys
from dataclasses import replace
from logging import WARNING
from typing import TYPE_CHECKING, Any

from mdpipe._plan.settings import MAX_DEPTH, MAX_WORKERS, Settings
from mdpipe._runtime import log, ranks
from mdpipe._seeding import draws
from mdpipe._shm import segment
from mdpipe._util.checks import check_bool, check_choice, check_int, check_number

if TYPE_CHECKING:
    from mdpipe._tune import saved


class ErrorSamplesMode(enum.IntEnum):
    """What happens to a row on which a source, map, filter or flat_map fails."""

    RETURN = 1
    """The caller gets a `PipelineError`, after all the good rows before it."""
    REPLACE = 2
    """The next good row of its batch takes its place, so the number of steps stays the same."""
    SKIP = 3
    """It is left out, and later rows fill the batch."""


_settings = Settings()
_autotune: bool | None = None  # None: MDPIPE_AUTOTUNE decides
_loaded: saved.Saved | None = None
_warned_of_host = False
_without_effect = {"shared_mem": True, "watchdog": True, "numa": False}


def _set(**values: Any) -> None:
    global _settings
    _settings = replace(_settings, **values)


def _switch(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", "0", "1", "false", "true", "off", "on", "no", "yes"):
        raise ValueError(f"{name} must be 1 or 0, not {value!r}")
    return value in ("1", "true", "on", "yes")


def _local_ranks() -> int:
    global _warned_of_host
    share = ranks.host_share()
    if share.assumed and None in (_settings.cpu_budget, _settings.memory_budget) and not _warned_of_host:
        _warned_of_host = True
        log.log(
            WARNING,
            f"The launcher does not say how many ranks share this host, so the budget of cores and memory "
            f"assumes {share.ranks}. Set LOCAL_WORLD_SIZE to their number",
        )
    return share.ranks


def _snapshot() -> Settings:
    log.asked_level()  # a bad MDPIPE_LOG is refused before anything starts
    local_ranks = _local_ranks()
    return replace(
        _settings,
        seed=get_seed(),
        depth=min(_settings.depth, MAX_DEPTH),
        autotune_interval_ms=_settings.autotune_interval_ms or Settings.autotune_interval_ms,
        autotune=get_enable_autotune(),
        local_ranks=local_ranks,
        host_cores=ranks.host_cores() if local_ranks > 1 else 0,
        portable=_switch("MDPIPE_PORTABLE") or not segment.HAS_MEMFD,
    )


def set_seed(seed: int | None) -> None:
    """Seed every shuffle and random draw. With None, the default, each iterator draws a seed and logs it."""
    _set(seed=None if seed is None else check_int("seed", seed, 0, 2**32 - 1))
    draws.seed_outside(_settings.seed)


def get_seed() -> int | None:
    """The seed, or None if it is not set. That of `mindspore.set_seed` counts where ours is not set."""
    theirs = getattr(sys.modules.get("mindspore"), "get_seed", None)
    if _settings.seed is not None or theirs is None or (seed := theirs()) is None:
        return _settings.seed
    return int(seed) % 2**32


def set_num_parallel_workers(num: int) -> None:
    """The pool size of ops that give none (default 2). AutoTune starts from it."""
    _set(workers=check_int("num_parallel_workers", num, 1, MAX_WORKERS))


def get_num_parallel_workers() -> int:
    """The pool size of ops that give none."""
    return _settings.workers


def set_prefetch_size(size: int) -> None:
    """How many finished chunks may wait in each ring (default 2). AutoTune starts from it.

    MindSpore's scripts count rows, so a larger number is accepted, and means 128.
    """
    _set(depth=check_int("prefetch_size", size, 1))


def get_prefetch_size() -> int:
    """How many finished chunks may wait in each ring."""
    return _settings.depth


def set_enable_autotune(enable: bool, filepath_prefix: str | os.PathLike[str] | None = None) -> None:
    """Turn AutoTune on or off. It is off by default, unless MDPIPE_AUTOTUNE=1.

    With `filepath_prefix`, the result is saved as `<filepath_prefix>_<rank>.json` when a pipeline ends.
    """
    global _autotune
    check_bool("enable", enable)
    if not isinstance(filepath_prefix, str | os.PathLike | None):
        raise TypeError(f"filepath_prefix must be a path or None, not {filepath_prefix!r}")
    prefix = None if filepath_prefix is None else os.fsdecode(filepath_prefix)
    prefix = prefix if enable else prefix or None
    if prefix is not None and not os.path.basename(prefix):
        raise ValueError(f"filepath_prefix must end in the start of a file's name, not {prefix!r}")
    _autotune = enable
    _set(autotune_prefix=prefix and os.path.abspath(prefix))


def get_enable_autotune() -> bool:
    """Whether AutoTune is on."""
    return _switch("MDPIPE_AUTOTUNE") if _autotune is None else _autotune


def set_autotune_interval(interval: int) -> None:
    """How often AutoTune samples the pipeline, in milliseconds. 0 means the default, which is 100."""
    _set(autotune_interval_ms=check_int("the interval in milliseconds", interval, 0))


def get_autotune_interval() -> int:
    """How often AutoTune samples the pipeline, in milliseconds."""
    return _settings.autotune_interval_ms


def set_autotune_policy(policy: str) -> None:
    """Size pools from measured cost ("model", the default), or by MindSpore's rules ("classic")."""
    _set(policy=check_choice("policy", policy, ("model", "classic")))


def get_autotune_policy() -> str:
    """The tuning policy."""
    return _settings.policy


def set_autotune_cadence(cadence: str) -> None:
    """Decide as soon as the evidence suffices ("auto", the default), or between epochs only ("epoch")."""
    _set(cadence=check_choice("cadence", cadence, ("auto", "epoch")))


def get_autotune_cadence() -> str:
    """When the tuner decides."""
    return _settings.cadence


def set_autotune_cache(max_bytes: int | None) -> None:
    """The most memory in which AutoTune may keep a pipeline's decoded images for the next epoch.

    None, the default, allows what the memory budget leaves, and 0 allows none.
    """
    _set(autotune_cache=None if max_bytes is None else check_int("max_bytes", max_bytes, 0, 2**62))


def get_autotune_cache() -> int | None:
    """The bytes that were set, or None."""
    return _settings.autotune_cache


def load_autotune(path: str | os.PathLike[str] | None) -> None:
    """Start pipelines from a result that AutoTune saved, fitted to this machine. None forgets it."""
    global _loaded
    if path is None:
        _loaded = None
        return
    from mdpipe._tune import saved

    with open(os.fspath(path), "rb") as file:
        _loaded = saved.parse(file.read(saved.MAX_FILE_BYTES + 1), path)


def set_cpu_budget(cores: float | None) -> None:
    """The cores that the trainer and all its pipelines may use. None, the default, detects them."""
    _set(cpu_budget=None if cores is None else check_number("cores", cores, 0.1, 65536))


def get_cpu_budget() -> float | None:
    """The cores that were set, or None."""
    return _settings.cpu_budget


def set_memory_budget(nbytes: int | None) -> None:
    """The bytes that all rings and workers may use, at least 1 MiB. None, the default, detects a share."""
    _set(memory_budget=None if nbytes is None else check_int("nbytes", nbytes, 1 << 20, 2**62))


def get_memory_budget() -> int | None:
    """The bytes that were set, or None."""
    return _settings.memory_budget


def set_shuffle_window_bytes(nbytes: int) -> None:
    """The rows that a file source shuffles together (default 96 MiB), for sources that are made later.

    The order depends on it, so every rank needs the same, and so does a resumed job.
    """
    _set(shuffle_window_bytes=check_int("nbytes", nbytes, 1, 2**40))


def get_shuffle_window_bytes() -> int:
    """The bytes of rows that a file source shuffles together."""
    return _settings.shuffle_window_bytes


def set_max_row_bytes(nbytes: int) -> None:
    """The largest value that a row may hold (default 2 GiB). A larger one is a bad row."""
    _set(max_row_bytes=check_int("nbytes", nbytes, 1, 2**62))


def get_max_row_bytes() -> int:
    """The largest value that a row may hold."""
    return _settings.max_row_bytes


def set_error_samples_mode(error_samples_mode: ErrorSamplesMode) -> None:
    """What happens to bad rows (default RETURN)."""
    if not isinstance(error_samples_mode, ErrorSamplesMode):
        raise TypeError(
            f"the mode must be ErrorSamplesMode.RETURN, REPLACE or SKIP, not {error_samples_mode!r}"
        )
    _set(error_mode=error_samples_mode.name.lower())


def get_error_samples_mode() -> ErrorSamplesMode:
    """What happens to bad rows."""
    return ErrorSamplesMode[_settings.error_mode.upper()]


def set_max_bad_row_share(share: float) -> None:
    """The share of an op's rows in one pass that may be skipped or replaced (default 0.1).

    It is judged on at least 100 rows. Beyond it, or when every row is bad, the caller gets an error.
    """
    _set(max_bad_share=check_number("share", share, 0, 1))


def get_max_bad_row_share() -> float:
    """The share of rows that may be skipped or replaced."""
    return _settings.max_bad_share


def set_multiprocessing_timeout_interval(interval: int) -> None:
    """The seconds between warnings about a row that is stuck (default 300)."""
    _set(stall_warning_s=check_int("the interval in seconds", interval, 1))


def get_multiprocessing_timeout_interval() -> int:
    """The seconds between warnings about a row that is stuck."""
    return int(_settings.stall_warning_s)


def set_row_timeout(seconds: float | None) -> None:
    """Kill the worker of a row that takes longer, and treat the row as bad. None, the default, waits."""
    _set(row_timeout_s=None if seconds is None else check_number("seconds", seconds, 0.001, 1e9))


def get_row_timeout() -> float | None:
    """The seconds that a row may take, or None."""
    return _settings.row_timeout_s


def set_multiprocessing_start_method(start_method: str = "spawn") -> None:
    """Fork workers from a fresh process ("spawn", the default), or from a copy of the trainer ("fork")."""
    _set(start_method=check_choice("start_method", start_method, ("spawn", "fork")))


def get_multiprocessing_start_method() -> str:
    """Where workers come from."""
    return _settings.start_method


def set_monitor_sampling_interval(interval: int) -> None:
    """How often a Profiler samples while AutoTune is off, in milliseconds (default 1000)."""
    _set(monitor_interval_ms=check_int("the interval in milliseconds", interval, 1))


def get_monitor_sampling_interval() -> int:
    """How often a Profiler samples while AutoTune is off, in milliseconds."""
    return _settings.monitor_interval_ms


def set_debug_mode(debug_mode_flag: bool, debug_hook_list: None = None) -> None:
    """Run every op in the calling process, a row at a time, so that breakpoints work on the same data."""
    if debug_hook_list:
        raise ValueError("debug_hook_list is not supported: put a breakpoint or a print in a map instead")
    _set(debug=check_bool("debug_mode_flag", debug_mode_flag))


def get_debug_mode() -> bool:
    """Whether ops run in the calling process."""
    return _settings.debug


def set_enable_shared_mem(enable: bool) -> None:
    """Accepted for MindSpore's scripts, with no effect: rows always travel in shared memory."""
    _without_effect["shared_mem"] = check_bool("enable", enable)


def get_enable_shared_mem() -> bool:
    """What was last set."""
    return _without_effect["shared_mem"]


def set_enable_watchdog(enable: bool) -> None:
    """Accepted for MindSpore's scripts, with no effect: workers are always watched."""
    _without_effect["watchdog"] = check_bool("enable", enable)


def get_enable_watchdog() -> bool:
    """What was last set."""
    return _without_effect["watchdog"]


def set_numa_enable(numa_enable: bool) -> None:
    """Accepted for MindSpore's scripts, with no effect: workers keep the trainer's CPU affinity."""
    _without_effect["numa"] = check_bool("numa_enable", numa_enable)


def get_numa_enable() -> bool:
    """What was last set."""
    return _without_effect["numa"]


__all__ = ["ErrorSamplesMode", "load_autotune"]
__all__ += [name for name in list(globals()) if name.startswith(("set_", "get_"))]
