"""Finding a peer's best setting."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

_LEAST_GAIN = 1.03
_HOPELESS = 0.5  # of the peer's best so far: more workers of this kind will not make that up


@dataclass
class Sweep:
    rates: dict[str, float] = field(default_factory=dict)  # rows a second; zero where the setting failed
    still_gaining: bool = False  # the best setting is the last of its ladder

    @property
    def best(self) -> str:
        return max(self.rates, key=self.rates.__getitem__)


def climb(ladders: list[list[str]], rate: Callable[[str], float]) -> Sweep:
    sweep, exhausted = Sweep(), []
    for ladder in ladders:
        last = 0.0
        for setting in ladder:
            sweep.rates[setting] = found = rate(setting)
            if found <= _LEAST_GAIN * last or found < _HOPELESS * sweep.rates[sweep.best]:
                break
            last = found
        else:
            exhausted += ladder[1:][-1:]
    sweep.still_gaining = sweep.best in exhausted
    return sweep
