"""Sending what a worker or a template logs to the trainer, whose handlers then write it."""

from __future__ import annotations

import logging
import os
import pickle
import threading
from collections.abc import Callable
from typing import Any

from mdpipe._runtime import messages
from mdpipe._runtime.channel import Channel
from mdpipe._runtime.shipping import switches

_PLAIN = (type(None), bool, int, float, str, bytes)
_call_handlers = logging.Logger.callHandlers


def _portable(value: Any, depth: int = 4) -> Any:
    """An `extra` that the trainer can load without importing anything."""
    if type(value) in _PLAIN:
        return value
    if depth and type(value) in (list, tuple):
        return type(value)(_portable(each, depth - 1) for each in value)
    if depth and type(value) is dict:
        return {_portable(key, 0): _portable(each, depth - 1) for key, each in value.items()}
    return (
        value.item() if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0 else str(value)
    )


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    trace = record.exc_text or (record.exc_info and logging.Formatter().formatException(record.exc_info))
    fields = vars(record) | {
        "msg": record.getMessage(),
        "args": None,
        "exc_info": None,
        "exc_text": trace or None,
    }
    return {name: _portable(value) for name, value in fields.items()}


class Relay:
    """One a process. All sends on the channel go through it, since any thread may log."""

    def __init__(self, channel: Channel) -> None:
        self.is_muted: Callable[[], bool] = lambda: False
        self._trainers: set[tuple[str, str, str]] = set()
        self.attach(channel)
        logging.Logger.callHandlers = lambda logger, record: self._emit(logger, record)  # type: ignore[method-assign,assignment]

    def attach(self, channel: Channel) -> None:
        self._channel, self._pid, self._lock = channel, os.getpid(), threading.RLock()

    def switch(self, channel: Channel) -> None:
        """In a shared process: to the channel of the worker whose turn it is."""
        with self._lock:
            self._channel = channel

    def follow(self, handlers: set[tuple[str, str, str]]) -> None:
        """The trainer has these handlers, so their copies here stay silent."""
        self._trainers = handlers
        if not logging.root.handlers and any(name == "root" for name, _, _ in handlers):
            logging.root.addHandler(logging.NullHandler())  # or `logging.info` would add one for stderr

    def send(self, message: Any) -> None:
        with self._lock:
            self._channel.send(message)

    def warn(self, text: str) -> None:
        """The trainer logs it once, however many workers say it."""
        if os.getpid() == self._pid:
            self.send(messages.Relayed(pickle.dumps(text)))

    def _emit(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        if os.getpid() != self._pid:  # a process that user code has started
            _call_handlers(logger, record)
            return
        written = False
        each: logging.Logger | None = logger
        while each is not None:
            for handler in each.handlers:
                own = type(handler) is not logging.NullHandler
                if own and switches.handler_key(each, handler) not in self._trainers:
                    written = True
                    if record.levelno >= handler.level:
                        handler.handle(record)
            each = each.parent if each.propagate else None
        if not self.is_muted():
            try:
                self.send(messages.Relayed(pickle.dumps((_fields(record), written))))
            except Exception:
                logging.Handler().handleError(record)  # as logging does: a bad message fails no row
