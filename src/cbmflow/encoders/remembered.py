"""Embed no view twice. What an explanation does to an image depends on no concept, so a later model can use it too."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import safetensors.numpy

from cbmflow import files
from cbmflow.data.decode import ImageSource
from cbmflow.encoders.embedder import Embedder


class RememberingEncoder:
    def __init__(self, encoder: Embedder) -> None:
        self.encoder, self.view, self.known = encoder, encoder.view, dict[str, np.ndarray]()

    def embed(self, views: Iterable[np.ndarray]) -> np.ndarray:
        named = [(files.sha256(view.tobytes())[:32], view) for view in views]
        if new := {key: view for key, view in named if key not in self.known}:
            self.known.update(zip(new, self.encoder.embed(list(new.values())), strict=True))
        return np.stack([self.known[key] for key, _ in named])

    def embed_images(self, images: Iterable[ImageSource]) -> np.ndarray:
        return self.embed(map(self.view, images))


@contextmanager
def remembering(encoder: Embedder, file: Path) -> Iterator[RememberingEncoder]:
    """`file` is a cache for this encoder alone."""
    wrapped = RememberingEncoder(encoder)
    with suppress(OSError, safetensors.SafetensorError):
        wrapped.known = safetensors.numpy.load(file.read_bytes())
    before = len(wrapped.known)
    yield wrapped
    if len(wrapped.known) > before:
        files.write(file, safetensors.numpy.save(wrapped.known))
