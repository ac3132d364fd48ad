"""Keep a registered model loaded, and swap it when its alias moves."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from cbmflow.encoders.image import Encoder
from cbmflow.errors import describe
from cbmflow.logs import log
from cbmflow.model import ConceptModel
from cbmflow.model_folder import ModelFolder
from cbmflow.stores.mlflow.registry import Registry

_POLL_SECONDS = 1


class AliasWatcher:
    def __init__(self, registry: Registry, reference: str) -> None:
        self._registry, self._reference = registry, reference
        self._current = self._load(registry.resolve(reference), None)

    def current(self) -> tuple[int, ConceptModel]:
        return self._current

    def _load(self, version: int, encoder: Encoder | None) -> tuple[int, ConceptModel]:
        with self._registry.download(version) as folder:
            model = ModelFolder.read(folder)
            if not encoder or encoder.spec.fingerprint != model.backbone.fingerprint:
                encoder = Encoder(model.backbone)
                encoder.expect_single_images()  # no request should wait for this
        log.info("Serving version %d", version)
        return version, ConceptModel(encoder, model.bottleneck)

    def _poll(self, stopped: threading.Event) -> None:
        last_problem = None
        while not stopped.wait(_POLL_SECONDS):
            version, model = self._current
            try:
                if (wanted := self._registry.aliases().get(self._reference.removeprefix("@"), version)) != version:
                    self._current = self._load(wanted, model.encoder)
                last_problem = None
            except Exception as error:  # whatever is wrong with the registry or the new model, the old one still works
                if last_problem != (last_problem := describe(error)):
                    log.warning("Still serving version %d. %s", version, last_problem)

    @contextmanager
    def following(self) -> Iterator[None]:
        stopped = threading.Event()
        threading.Thread(target=self._poll, args=[stopped], daemon=True).start()
        try:
            yield
        finally:
            stopped.set()
