"""A bound on the pixels that threads hold decoded at once."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_SMALL = 2_000_000
"""The number of threads bounds such images well enough, so they never wait behind large ones."""


class PixelBudget:
    """Large images take turns in the order of their arrival. One that exceeds the whole budget has it alone."""

    def __init__(self, pixels: int) -> None:
        self._total = self._free = pixels
        self._queue: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def room_for(self, pixels: int) -> Iterator[None]:
        if pixels <= _SMALL:
            yield
            return
        share = min(pixels, self._total)
        self._take(share)
        try:
            yield
        finally:
            with self._changed:
                self._free += share
                self._changed.notify_all()

    def _take(self, share: int) -> None:
        with self._changed:
            self._queue.append(ticket := object())
            try:
                self._changed.wait_for(lambda: self._queue[0] is ticket and share <= self._free)
                self._free -= share
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()
