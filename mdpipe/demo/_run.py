"""The demo from start to end: find the data, train, test, and show what AutoTune changed."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray
from tqdm import tqdm

import mdpipe as ds
from mdpipe._util.files import write_atomically
from mdpipe.demo import _download, _pipeline, _stand_in
from mdpipe.demo._mlp import Mlp

_JSON_VERSION = 1


class Model(Protocol):
    def step(self, images: NDArray[Any], labels: NDArray[Any]) -> float: ...
    def predict(self, images: NDArray[Any]) -> NDArray[Any]: ...


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(f"[{record.levelname}] {self.format(record)}", file=sys.stderr)


class _ProgressBar:
    """A bar for each epoch, which is gone by the time that the epoch's lines are printed."""

    def __init__(self, model: Model, steps: int) -> None:
        self._model, self._steps, self._done = model, steps, 0
        self._bar: Any = None

    def step(self, images: NDArray[Any], labels: NDArray[Any]) -> float:
        if self._done % self._steps == 0:
            title = f"epoch {self._done // self._steps + 1}"
            self._bar = tqdm(total=self._steps, desc=title, unit="step", leave=False, disable=None)
        loss = self._model.step(images, labels)
        self._bar.update()
        self._done += 1
        if self._done % self._steps == 0:
            self.close()
        return loss

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextlib.contextmanager
def _data(options: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    """The folder, and whether its images are generated."""
    if options.download and not _download.is_cached():
        print(f"Downloading {_download.URL}", flush=True)
        _download.download()
    if options.data is not None or _download.is_cached():
        folder = str(_download.cache_folder()) if options.data is None else options.data
        print(f"Data: CIFAR-10 from {folder}")
        yield folder, False
    else:
        print("Data: a generated stand-in for CIFAR-10. For real images, use --download or --data DIR.")
        with tempfile.TemporaryDirectory(prefix="mdpipe-demo-") as folder:
            _stand_in.write(Path(folder))
            yield folder, True


def _configure(options: argparse.Namespace) -> None:
    logger = logging.getLogger("mdpipe")
    logger.setLevel(logging.INFO)
    logger.addHandler(_AboveTheBar())
    ds.config.set_seed(0)
    ds.config.set_num_parallel_workers(1)
    ds.config.set_prefetch_size(1)
    ds.config.set_autotune_cadence("epoch")
    if options.policy:
        ds.config.set_autotune_policy(options.policy)
    ds.config.set_enable_autotune(not options.no_autotune)


def _model(name: str, total_steps: int) -> Model:
    if name == "mlp":
        return Mlp(total_steps)
    from mdpipe.demo._resnet import ResNet

    return ResNet(total_steps)


def _accuracy(model: Model, batches: Any) -> float:
    right = total = 0
    with batches.create_tuple_iterator(num_epochs=1, output_numpy=True) as epoch:
        for images, labels in epoch:
            right += int((model.predict(images) == labels).sum())
            total += len(labels)
    return right / total


def _table(result: Any) -> str:
    first, last = result.epochs[0], result.epochs[-1]
    rows = [("", "before", "after")]
    for op in result.stats.ops:
        rows.append((f"{op.name} workers, depth", "1, 1", f"{op.num_parallel_workers}, {op.prefetch_size}"))
    rows.append(("ms a step, first and last epoch", f"{first.step_ms:.2f}", f"{last.step_ms:.2f}"))
    lines = [f"{name:<34}{before:>9}{after:>9}" for name, before, after in rows]
    if len(result.epochs) > 1:
        lines.append(f"The last epoch ran at {first.step_ms / last.step_ms:.2f}x the speed of the first.")
    return "\n".join(lines)


def _train_and_test(options: argparse.Namespace, folder: str, generated: bool) -> None:
    _configure(options)
    latency_ms = options.storage_latency_ms
    training = _pipeline.for_training(folder, options.batch_size, not options.no_augment, latency_ms)
    testing = _pipeline.for_testing(folder)
    steps, _ = len(training), len(testing)  # a bad test file is better found before the training
    tuning = "off" if options.no_autotune else f"on, policy {ds.config.get_autotune_policy()}"
    print(
        f"Training the {options.model}: {steps} steps of {options.batch_size} an epoch. AutoTune is {tuning}."
    )
    if options.no_sink and not options.no_autotune:
        print("Outside sink mode, AutoTune changes nothing.")
    if latency_ms:
        print(f"Simulated storage latency: {latency_ms:g} ms a row.")

    model = _model(options.model, options.epochs * steps)
    with (
        ds.Profiler(options.report) if options.report else contextlib.nullcontext(),
        contextlib.closing(_ProgressBar(model, steps)) as progress,
    ):
        result = ds.train(options.epochs, training, progress.step, dataset_sink_mode=not options.no_sink)
    ds.config.set_enable_autotune(False)  # or the test pipeline would add its own tuning log
    accuracy = _accuracy(model, testing)

    print(f"\n{_table(result)}")
    if latency_ms:
        print(f"These times include a simulated wait of {latency_ms:g} ms a row.")
    print(f"Test accuracy{' on the generated stand-in' if generated else ''}: {accuracy:.1%} (chance is 10%)")
    if options.json:
        content = {
            "version": _JSON_VERSION,
            "epochs": [{"step_ms": epoch.step_ms, "loss": float(epoch.loss)} for epoch in result.epochs],
            "accuracy": accuracy,
            "tree": [
                {key: getattr(op, key) for key in ("name", "num_parallel_workers", "prefetch_size")}
                for op in result.stats.ops
            ],
            "generated_data": generated,
            "simulated_latency_ms": latency_ms,
        }
        write_atomically(options.json, json.dumps(content, indent=2) + "\n")
    for path in filter(None, (options.json, options.report)):
        print(f"Wrote {path}")


def run(options: argparse.Namespace) -> int:
    try:
        with _data(options) as (folder, generated):
            _train_and_test(options, folder, generated)
    except (OSError, ValueError, ds.PipelineError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
