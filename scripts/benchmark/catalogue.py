"""What is compared: workloads, loaders, the settings swept for each peer, and the targets."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

BATCH_SIZE = 32
FASTEST = "fastest peer"
PEERS = ("mindspore", "torch", "spdl", "grain", "tfdata", "dali")
_RUN_PYTHON = PEERS[:-1]  # DALI is compared on images alone
VARIANTS = ("drop-in", "regions", "no-c", "built-in")  # of mdpipe, each compared with the fastest peer too
COPIES = ("control", "baseline")  # of mdpipe, which give a rate and little else
WAITING = ("remote", "async")  # the pipelines whose rows wait
BUILT_IN = ", built-in ops"
LARGE_POOL = 32  # workers, from which a pool of processes takes seconds to start


@dataclass(frozen=True)
class Job:
    """All that a loader's module is told."""

    pipeline: str
    folder: str
    setting: str  # "3 processes", "2 threads", "auto" (its own tuner) or "default"; BUILT_IN may follow

    @property
    def workers(self) -> int:
        """Zero where the loader chooses."""
        count = self.setting.split()[0]
        return int(count) if count.isdigit() else 0

    @property
    def processes(self) -> bool:
        return "processes" in self.setting

    @property
    def tunes_itself(self) -> bool:
        return self.setting.startswith("auto")

    @property
    def built_in(self) -> bool:
        """Whether the loader's own image ops stand in for the shared per-row code."""
        return self.setting.endswith(BUILT_IN)


@dataclass(frozen=True)
class Loader:
    title: str
    module: str
    environment: str
    setting: str = ""  # where it is fixed, and so is not swept


LOADERS = {
    "mdpipe": Loader("mdpipe", "with_mdpipe", "mdpipe", "auto"),
    "drop-in": Loader("mdpipe.torch.DataLoader", "drop_in", "torch", "auto"),
    "mindspore": Loader("MindSpore", "with_mindspore", "mindspore"),
    "torch": Loader("DataLoader", "with_torch", "torch"),
    "spdl": Loader("SPDL", "with_spdl", "spdl"),
    "grain": Loader("Grain", "with_grain", "grain"),
    "tfdata": Loader("tf.data", "with_tfdata", "tfdata"),
    "dali": Loader("DALI on the CPU", "with_dali", "dali"),
    "regions": Loader("mdpipe with libjpeg-turbo 3.1", "with_mdpipe", "mdpipe", "auto"),
    "no-c": Loader("mdpipe without its C kernels", "with_mdpipe", "mdpipe", "auto"),
    "built-in": Loader("mdpipe's own pipeline", "with_mdpipe", "mdpipe", "auto" + BUILT_IN),
    "memset": Loader("memset", "memset", "mdpipe"),
    "transforms": Loader("SPDL calling mdpipe's transforms", "with_spdl_and_our_transforms", "spdl"),
    "grain-untuned": Loader("Grain, untuned", "with_grain", "grain", "default"),
    "tfdata-untuned": Loader("tf.data, untuned", "with_tfdata", "tfdata", "auto"),
    "loop": Loader("plain loop", "plain_loop", "mdpipe", "default"),
    "bare": Loader("bare processes", "bare_processes", "mdpipe"),
    "control": Loader("mdpipe again (control)", "with_mdpipe", "mdpipe", "auto"),
    "baseline": Loader("mdpipe from --baseline", "with_mdpipe", "mdpipe", "auto"),
}


@dataclass(frozen=True)
class Workload:
    title: str
    pipeline: str
    rivals: tuple[str, ...]
    targets: dict[str, float] = field(default_factory=dict)  # mdpipe's rate over a rival's, at least
    variants: dict[str, float] = field(default_factory=dict)  # a variant's rate over the fastest peer's
    built_ins: bool = False  # mdpipe runs its own ops, and not the Python that the peers run
    also_read: bool = False  # measured a second time, with a consumer that reads every byte
    warm_s: float = 1.5  # given to a loader that tunes itself, before the first round
    ready_samples: int = 5  # at least; a 99th percentile needs 100
    length: float = 1  # how long it takes beside the others, for sharing out --minutes
    copies: tuple[str, ...] = COPIES
    module: str = ""  # where one module, in torch's environment, serves every contestant
    busy: bool = False  # a program for each core spins meanwhile
    turn_s: float = 0  # at least

    @property
    def loaders(self) -> tuple[str, ...]:
        return ("mdpipe", *self.variants, *self.rivals, *self.copies)

    def loader(self, name: str) -> Loader:
        return (
            replace(LOADERS[name], module=self.module, environment="torch") if self.module else LOADERS[name]
        )


_TORCHVISION = Workload(
    "A torchvision data set, through `mdpipe.torch.DataLoader`",
    "cifar224",
    ("torch",),
    {FASTEST: 1.5},
    warm_s=3,
    length=0.7,
    module="drop_in",
)
_TRAINING = Workload(
    "Training a small ResNet on the same cores, through `mdpipe.torch.DataLoader`",
    "cifar224",
    ("torch",),
    {FASTEST: 1},
    {"built-in": 1},
    warm_s=2,
    module="training",
    turn_s=1,
)

WORKLOADS = {
    "cifar224": Workload(
        "CIFAR-10 at 224×224",
        "cifar224",
        (*PEERS, "transforms", "memset", "loop"),
        {FASTEST: 2, "transforms": 1, "memset": 0},
        {"no-c": 0},
        built_ins=True,
        also_read=True,
        ready_samples=100,
        length=1.7,
    ),
    "offload": Workload(
        "The same as bytes, with `offload=True`",
        "offload",
        ("torch", "spdl", "grain", "tfdata", "dali", "loop"),
        {FASTEST: 2},
        built_ins=True,
        length=0.8,
        copies=("control",),
    ),
    "cifar32": Workload("CIFAR-10 at 32×32", "cifar32", (*PEERS, "loop"), {FASTEST: 8}, built_ins=True),
    "jpeg": Workload("JPEG", "jpeg", (*PEERS, "loop"), {FASTEST: 1.05}, {"regions": 1.2}, True, length=1.2),
    "python": Workload(
        "Heavy Python map", "python", (*_RUN_PYTHON, "loop", "bare"), {FASTEST: 1.05, "bare": 0.95}
    ),
    "tiny": Workload("Trivial Python map", "tiny", (*_RUN_PYTHON, "loop"), {FASTEST: 3}),
    "text": Workload(
        "Text", "text", ("torch", "spdl", "grain", "loop", "bare"), {FASTEST: 1.6, "bare": 0.95}, length=0.8
    ),
    "torchvision": _TORCHVISION,
    "torchvision-busy": replace(
        _TORCHVISION, title="The same, beside other programs", targets={FASTEST: 1}, busy=True, turn_s=1
    ),
    "training": _TRAINING,
    "training-busy": replace(_TRAINING, title="The same, beside other programs", busy=True, turn_s=2),
    "remote": Workload(
        "10 ms of waiting a row (simulated)",
        "remote",
        (*_RUN_PYTHON, "grain-untuned", "tfdata-untuned"),
        {FASTEST: 1.25},
        {"drop-in": 1.25},
        warm_s=5,
        length=2.4,
    ),
    "async": Workload(
        "The same wait in an `async def` (simulated)",
        "async",
        ("spdl",),
        {FASTEST: 1.25},
        {"drop-in": 1.25},
        warm_s=5,
        length=0.9,
        copies=("control",),
    ),
}


def ladders(loader: str, workload: str, cores: int) -> list[list[str]]:
    """A sweep climbs each list of settings until it stops gaining. With no sweep, the very first is taken."""
    if LOADERS[loader].setting:
        return [[LOADERS[loader].setting]]
    if loader == "bare":
        return [[f"{cores} processes"]]
    if loader == "memset":
        return [[f"{cores} threads"]]
    if workload == "async":
        tasks = [f"{count} tasks" for count in (256, 512, 1024, 2048, 4096, 8192)]
        return [tasks, [f"{count} batches at once" for count in (16, 32, 64, 128, 256)]]
    if workload == "remote":
        if loader == "mindspore":  # it refuses more workers than cores
            return [[f"{cores} threads"]]
        if loader == "torch":  # a process takes over 10 MB, so memory ends this ladder
            return [[f"{count} processes" for count in (256, 512)]]
        return [[f"{count} threads" for count in (256, 512, 1024, 2048, 4096)]]
    counts = sorted({cores, cores + max(1, cores // 2), 2 * cores, 3 * cores, 4 * cores, 8 * cores})
    processes, threads = ([f"{count} {kind}" for count in counts] for kind in ("processes", "threads"))
    large_batches = workload in ("cifar224", "offload", "jpeg")
    if WORKLOADS[workload].module == "training":  # the trainer wants cores too
        return [processes, ["1 processes"], ["0 processes"]]
    # Pools of processes come first, so that they fork before the sweep has started any threads.
    found = {
        "mindspore": [processes[:1], threads[:1], ["1 threads"]],
        "torch": [processes, ["0 processes"]],
        "spdl": [threads, ["1 threads"]] if large_batches else [processes, threads, ["1 threads"]],
        "transforms": [threads, ["1 threads"]],
        "dali": [[setting + BUILT_IN for setting in threads], ["1 threads" + BUILT_IN]],
        "grain": [processes, threads, ["0 threads"]],
        "tfdata": [["auto"], threads, ["1 threads"]],
    }[loader]
    if WORKLOADS[workload].built_ins and workload != "offload" and loader in ("mindspore", "tfdata"):
        found.append([("auto" if loader == "tfdata" else threads[0]) + BUILT_IN])
    return found
