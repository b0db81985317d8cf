"""Waiting on many channels at once, and sending on them without ever blocking."""

from __future__ import annotations

import selectors
from collections.abc import Callable, Sequence
from typing import Any

from mdpipe._runtime.channel import Channel, Closed

Handler = Callable[[Any], None]
"""Gets each message, then None when the other end has gone."""


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._handlers: dict[Channel, Handler] = {}
        self._on_drained: dict[Channel, Callable[[], None]] = {}
        self.backed_up: set[Channel] = set()  # their other end is not reading

    def add(self, channel: Channel, handler: Handler, on_drained: Callable[[], None] = lambda: None) -> None:
        self._handlers[channel], self._on_drained[channel] = handler, on_drained
        self._selector.register(channel.socket, selectors.EVENT_READ, channel)

    def remove(self, channel: Channel) -> None:
        if self._handlers.pop(channel, None) is not None:
            del self._on_drained[channel]
            self.backed_up.discard(channel)
            self._selector.unregister(channel.socket)
            channel.close()

    def post(self, channel: Channel | None, message: Any, fds: Sequence[int] = ()) -> None:
        if channel is not None and channel in self._handlers and not channel.post(message, fds):
            self.backed_up.add(channel)
            self._selector.modify(channel.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, channel)

    def wait(self, timeout_s: float | None) -> list[tuple[selectors.SelectorKey, int]]:
        return self._selector.select(timeout_s)

    def handle(self, events: list[tuple[selectors.SelectorKey, int]]) -> None:
        for key, mask in events:
            channel = key.data
            if mask & selectors.EVENT_WRITE and channel in self._handlers and channel.flush():
                self._selector.modify(channel.socket, selectors.EVENT_READ, channel)
                self.backed_up.discard(channel)
                self._on_drained[channel]()
            if mask & selectors.EVENT_READ:
                self.read(channel)

    def read(self, channel: Channel) -> None:
        handler = self._handlers.get(channel)
        if handler is None:
            return
        try:
            messages = channel.poll()
        except Closed:
            self.remove(channel)
            handler(None)
            return
        while messages and channel in self._handlers:
            handler(messages.popleft())
