"""Settings that Python and some libraries keep behind functions, where no module variable shows them."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple


class Switch(NamedTuple):
    """Both functions are given the module."""

    module: str
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _pair(module: str, getter: str, setter: str) -> Switch:
    return Switch(module, lambda m: getattr(m, getter)(), lambda m, value: getattr(m, setter)(value))


def _variable(module: str, name: str) -> Switch:
    return Switch(module, lambda m: getattr(m, name), lambda m, value: setattr(m, name, value))


def _update(options: dict[str, Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        if isinstance(value, dict) and isinstance(options.get(name), dict):
            _update(options[name], value)
        elif name in options:
            options[name] = value


def _decimal_context(decimal: Any) -> Any:
    context = decimal.getcontext().copy()
    context.clear_flags()  # they record past operations
    return context


SWITCHES = {
    "sys.setrecursionlimit": _pair("sys", "getrecursionlimit", "setrecursionlimit"),
    "sys.set_int_max_str_digits": _pair("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "csv.field_size_limit": _pair("csv", "field_size_limit", "field_size_limit"),
    "decimal.setcontext": Switch("decimal", _decimal_context, lambda m, value: m.setcontext(value)),
    "locale.setlocale": Switch(
        "locale", lambda m: m.setlocale(m.LC_ALL), lambda m, value: m.setlocale(m.LC_ALL, value)
    ),
    "socket.setdefaulttimeout": _pair("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "ssl._create_default_https_context": _variable("ssl", "_create_default_https_context"),
    "numpy.seterr": Switch("numpy", lambda m: m.geterr(), lambda m, value: m.seterr(**value)),
    "numpy.seterrcall": _pair("numpy", "geterrcall", "seterrcall"),
    "numpy.set_printoptions": Switch(
        "numpy", lambda m: m.get_printoptions(), lambda m, value: m.set_printoptions(**value)
    ),
    "pandas.set_option": Switch(
        "pandas",
        lambda m: dict(m._config.config._global_config),
        lambda m, value: _update(m._config.config._global_config, value),
    ),
    "sklearn.set_config": Switch("sklearn", lambda m: m.get_config(), lambda m, value: m.set_config(**value)),
    "cv2.setUseOptimized": _pair("cv2", "useOptimized", "setUseOptimized"),
    "torch.set_default_dtype": _pair("torch", "get_default_dtype", "set_default_dtype"),
    "torch.set_float32_matmul_precision": _pair(
        "torch", "get_float32_matmul_precision", "set_float32_matmul_precision"
    ),
    "torch.use_deterministic_algorithms": _pair(
        "torch", "get_deterministic_debug_mode", "set_deterministic_debug_mode"
    ),
    "torchvision.set_image_backend": _pair("torchvision", "get_image_backend", "set_image_backend"),
    "jax_enable_x64": Switch(
        "jax", lambda m: m.config.jax_enable_x64, lambda m, value: m.config.update("jax_enable_x64", value)
    ),
}


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


class _ByName(type):
    """A warning category that matches by name, so that a filter does not import the library it is for."""

    full_name: str

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any(_full_name(each) == cls.full_name for each in subclass.__mro__)


@functools.cache
def _category(name: str) -> type:
    return _ByName(name.rpartition(".")[2], (Warning,), {"full_name": name})


def warning_filters() -> list[tuple[Any, ...]]:
    return [
        (
            action,
            text,
            kind if kind.__module__ == "builtins" else vars(kind).get("full_name") or _full_name(kind),
            *rest,
        )
        for action, text, kind, *rest in warnings.filters
        if isinstance(kind, type)
    ]


def set_warning_filters(filters: list[tuple[Any, ...]]) -> None:
    warnings.resetwarnings()
    for action, text, kind, *rest in filters:
        category = _category(kind) if isinstance(kind, str) else kind
        warnings.filters.append((action, text, category, *rest))  # type: ignore[attr-defined]


def loggers() -> list[logging.Logger]:
    named = logging.root.manager.loggerDict.copy().values()
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


def handler_key(logger: logging.Logger, handler: logging.Handler) -> tuple[str, str, str]:
    """Equal for a handler of the trainer's, and the copy that a fork or the same import has made of it."""
    return logger.name, type(handler).__name__, getattr(handler, "baseFilename", "")


def handler_keys() -> set[tuple[str, str, str]]:
    return {handler_key(logger, handler) for logger in loggers() for handler in logger.handlers}
