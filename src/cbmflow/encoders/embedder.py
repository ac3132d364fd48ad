"""From image files to features, whatever runs the network."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from typing import Protocol

import numpy as np
from PIL import Image

from cbmflow import limits
from cbmflow.data.budget import PixelBudget
from cbmflow.data.decode import ImageSource, decode
from cbmflow.encoders.spec import EncoderSpec

FEW = 4
_QUEUED_PIXELS = 4_000_000
"""Larger images do not wait their turn decoded, as two batches of them could fill the memory."""
_DECODERS = min(8, os.cpu_count() or 1)
_in_flight = PixelBudget(limits.PIXELS_IN_FLIGHT)


class Runtime(Protocol):
    precision: str
    batch_size: int
    full_load: int
    """A multiple of this many views leaves no core idle, and needs no padding."""

    def __call__(self, views: Sequence[np.ndarray], /) -> np.ndarray: ...


class Embedder:
    """A view is the pixels that the network sees, which explanations perturb and show."""

    spec: EncoderSpec
    _side: int
    """The longer one of a view."""

    def runtime(self) -> Runtime:
        raise NotImplementedError

    def _crop(self, image: Image.Image) -> np.ndarray:
        raise NotImplementedError

    def expect(self, images: int) -> None:
        """Get ready for this many images."""

    def _note_lone_call(self) -> None:
        """It has been asked about only a few images."""

    def _run(self, views: Sequence[np.ndarray]) -> np.ndarray:
        return self.runtime()(views)

    def open(self, source: ImageSource) -> Image.Image:
        """Decode an image, a large JPEG only as far as the network needs."""
        return decode(source, self.spec.jpeg_headroom * self._side, bit_depth=self.spec.bit_depth)

    def view(self, source: ImageSource) -> np.ndarray:
        """(height, width, 3) bytes. A large image waits until this process has room for its pixels."""
        with ExitStack() as held:

            def make_room(width: int, height: int) -> None:
                # Resizing makes a thin strip far larger than it was.
                resized = self._side**2 * max(width, height) // min(width, height)
                held.enter_context(_in_flight.room_for(max(width * height, resized)))

            return self._crop(decode(source, self.spec.jpeg_headroom * self._side, make_room, self.spec.bit_depth))

    def embed(self, views: Sequence[np.ndarray]) -> np.ndarray:
        """(views, features) float32."""
        return self._run(views)

    def embed_all(self, sources: Iterable[ImageSource]) -> Iterator[np.ndarray]:
        """Features a batch at a time. The next batch is decoded while the network works on this one."""
        size, first = self.runtime().batch_size, True
        pool, sources = ThreadPoolExecutor(_DECODERS), iter(sources)
        waiting: deque[Future[np.ndarray]] = deque()

        def viewed(source: ImageSource) -> Future[np.ndarray]:
            if not isinstance(source, Image.Image):
                return pool.submit(self.view, source)
            # The caller may close or move on a PIL image once it has been asked for the next.
            view = pool.submit(self._crop, decode(source, bit_depth=self.spec.bit_depth))
            if source.width * source.height > _QUEUED_PIXELS:
                view.result()
            return view

        try:
            while True:
                waiting.extend(map(viewed, islice(sources, 2 * size - len(waiting))))
                if not waiting:
                    return
                if len(waiting) <= FEW and first:
                    self._note_lone_call()
                first = False
                yield self.embed([waiting.popleft().result() for _ in range(min(size, len(waiting)))])
        finally:
            pool.shutdown(cancel_futures=True)
