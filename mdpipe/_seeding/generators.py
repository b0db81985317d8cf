"""One interface to the random generators of Python, NumPy and torch, and the libraries' global ones."""

from __future__ import annotations

import importlib.machinery
import random
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from mdpipe._seeding.draws import combine, current
from mdpipe._util.introspect import spec_from_later_finders

# torch reports its seed as a Python int, which must fit in an int64. On the CPU it uses only the low 32 bits.
_TORCH_SEED_MASK = 2**63 - 1


def generator_types() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    own = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
    return (*own, torch.Generator) if torch else own


def engine(generator: Any) -> Any:
    """The object that holds the state. Several NumPy generators may share one."""
    wraps = isinstance(generator, np.random.Generator | np.random.RandomState)
    return generator._bit_generator if wraps else generator


def global_generators() -> dict[str, Any]:
    """By the names that saved states give them. torch's is left out until torch is imported."""
    own = {"random": random._inst, "numpy": np.random.mtrand._rand}
    torch = sys.modules.get("torch")
    return {"torch": torch.default_generator, **own} if torch else own


def global_engines() -> list[Any]:
    return [engine(generator) for generator in global_generators().values()]


def seed_generator(generator: Any, key: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(key)
    elif isinstance(generator, np.random.RandomState):
        if isinstance(bits := engine(generator), np.random.MT19937):
            generator.seed(key >> 32)
        else:
            generator.set_state({**type(bits)(key).state, "has_gauss": 0, "gauss": 0.0})
    elif isinstance(bits := engine(generator), np.random.BitGenerator):
        bits.state = type(bits)(key).state
    else:
        generator.manual_seed(key & _TORCH_SEED_MASK if generator.device.type == "cpu" else key)


def get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    bits = engine(generator)
    return bits.state if isinstance(bits, np.random.BitGenerator) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        if state is not None:
            generator.setstate(state)
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        engine(generator).state = state
    else:
        generator.set_state(state)


def set_state_from_json(generator: Any, state: Any) -> None:
    """For a state that JSON has turned into lists."""
    if isinstance(generator, random.Random):
        version, words, spare_normal = state
        state = version, tuple(words), spare_normal
    elif isinstance(state, list):
        state = sys.modules["torch"].ByteTensor(state)
    set_state(generator, state)


def global_states() -> dict[str, Any]:
    return {name: get_state(generator) for name, generator in global_generators().items()}


def set_global_states(states: Mapping[str, Any]) -> None:
    generators = global_generators()
    for name, state in states.items():
        set_state(generators[name], state)


def state_hash(state: Any) -> int:
    if isinstance(state, dict):
        return hash(tuple(map(state_hash, state.values())))
    array = state.numpy() if hasattr(state, "numpy") else state
    return hash(array.tobytes() if isinstance(array, np.ndarray) else state)


def seed_torch(key: int) -> None:
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.manual_seed(combine(key) & _TORCH_SEED_MASK)


def seed_opencv(key: int) -> None:
    if (cv2 := sys.modules.get("cv2")) is not None:
        cv2.setRNGSeed((key >> 16 & 0xFFFFFFFF) - 2**31)


def draw_from_opencv() -> int | None:
    """OpenCV cannot report its generator's state, so a draw stands in for it."""
    if (cv2 := sys.modules.get("cv2")) is None:
        return None
    return int.from_bytes(cv2.randu(np.zeros(4, np.int32), 0, 2**30).tobytes(), "little")


class SeedOnImport:
    """An import hook, for a function that imports torch or OpenCV in the middle of a row and then draws."""

    key = 0  # the last one that the global generators were seeded with

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in ("torch", "cv2") or current.row[0] is None:
            return None
        spec: Any = spec_from_later_finders(self, name, path, target)
        if spec is not None and type(spec.loader) is importlib.machinery.SourceFileLoader:
            execute = spec.loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                del spec.loader.exec_module
                execute(module)
                (seed_torch if name == "torch" else seed_opencv)(self.key)

            spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec  # type: ignore[no-any-return]


seed_on_import = SeedOnImport()
