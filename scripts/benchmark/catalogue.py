"""What is compared: workloads, loaders, the settings swept for each peer, and the targets."""

from __future__ import annotations

from dataclasses import dataclass, field

BATCH_SIZE = 32
REMOTE_WORKERS = 64
FASTEST = "fastest peer"
PEERS = ("mindspore", "torch", "spdl", "grain", "tfdata")


@dataclass(frozen=True)
class Job:
    """All that a loader's module is told."""

    pipeline: str
    folder: str
    setting: str  # "3 processes", "2 threads", "auto" (its own tuner) or "default"

    @property
    def workers(self) -> int:
        return int(self.setting.split()[0])

    @property
    def processes(self) -> bool:
        return self.setting.endswith("processes")


@dataclass(frozen=True)
class Loader:
    title: str
    module: str
    environment: str


LOADERS = {
    "mdpipe": Loader("mdpipe", "with_mdpipe", "mdpipe"),
    "mindspore": Loader("MindSpore", "with_mindspore", "mindspore"),
    "torch": Loader("DataLoader", "with_torch", "torch"),
    "spdl": Loader("SPDL", "with_spdl", "spdl"),
    "grain": Loader("Grain", "with_grain", "grain"),
    "tfdata": Loader("tf.data", "with_tfdata", "tfdata"),
    "loop": Loader("plain loop", "plain_loop", "mdpipe"),
    "bare": Loader("bare processes", "bare_processes", "mdpipe"),
    "control": Loader("mdpipe again (control)", "with_mdpipe", "mdpipe"),
}


@dataclass(frozen=True)
class Workload:
    pipeline: str
    rivals: tuple[str, ...]
    targets: dict[str, float] = field(default_factory=dict)  # mdpipe's rate over a rival's, at least
    also_read: bool = False  # measured a second time, with a consumer that reads every byte
    warm_s: float = 1.5  # given to a loader that tunes itself, before the first round
    ready_samples: int = 10  # at least; a 99th percentile needs 100

    @property
    def loaders(self) -> tuple[str, ...]:
        return ("mdpipe", *self.rivals, "control")


WORKLOADS = {
    "cifar224": Workload(
        "cifar224",
        (*PEERS, "loop"),
        {FASTEST: 2.5, "mindspore": 4, "loop": 1.8},
        also_read=True,
        ready_samples=100,
    ),
    "cifar32": Workload("cifar32", (*PEERS, "loop"), {FASTEST: 6}),
    "jpeg": Workload("jpeg", (*PEERS, "loop"), {FASTEST: 1.25}),
    "python": Workload("python", (*PEERS, "loop", "bare"), {FASTEST: 1, "bare": 0.9}),
    "tiny": Workload("tiny", (*PEERS, "loop"), {FASTEST: 2}),
    "text": Workload("text", ("torch", "loop"), {FASTEST: 1.5}),
    "remote": Workload("remote", PEERS, {FASTEST: 1}, warm_s=5),
    "remote-untuned": Workload("remote", ("mindspore", "grain", "tfdata"), warm_s=5, ready_samples=0),
}


def settings(loader: str, workload: str, cores: int) -> list[str]:
    """The candidates of a sweep. The first is taken when there is no sweep."""
    if loader in ("mdpipe", "control"):
        return ["auto"]
    if loader in ("loop", "bare"):
        return ["default" if loader == "loop" else f"{cores} processes"]
    if workload == "remote-untuned":
        return ["default" if loader == "grain" else "auto"]
    if workload == "remote":
        workers = cores if loader == "mindspore" else REMOTE_WORKERS  # it refuses more than the cores
        return [f"{workers} {'processes' if loader == 'torch' else 'threads'}"]
    processes, threads = f"{cores} processes", f"{cores} threads"
    python_map = workload in ("python", "tiny")
    gil_bound = python_map or workload == "cifar32"
    # Pools of processes come first, so that they fork before the sweep has started any threads.
    candidates = {
        "mindspore": [processes] * python_map + [threads, "1 threads"],
        "torch": [processes, f"{2 * cores} processes", "0 processes"],
        "spdl": [processes] * gil_bound + [threads, "1 threads" if gil_bound else f"{cores + 1} threads"],
        "grain": [processes, threads, "0 threads"],
        "tfdata": ["auto", threads, "1 threads"],
    }
    return list(dict.fromkeys(candidates[loader]))
