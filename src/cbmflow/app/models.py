"""Use a trained model: predict, explain and serve."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cbmflow import files
from cbmflow.data.decode import UnreadableImage, decode
from cbmflow.data.listing import printable
from cbmflow.data.queries import holds_images, queries_in
from cbmflow.encoders.quickest import quickest_encoder
from cbmflow.errors import UserError
from cbmflow.logs import log
from cbmflow.progress import progress
from cbmflow.stores.workspace import Workspace, as_model_folder

if TYPE_CHECKING:
    from PIL import Image

    from cbmflow.method.bottleneck import Decision
    from cbmflow.model_folder import ModelFolder
    from cbmflow.serving import Current


@contextmanager
def opened_model(workspace: Workspace, reference: str) -> Iterator[tuple[ModelFolder, str]]:
    """The version, alias or folder, and what to call it. Its backbone can be loaded for as long as the block lasts."""
    from cbmflow.model_folder import ModelFolder

    if path := as_model_folder(reference):
        yield ModelFolder.read(path), str(path)
        return
    from cbmflow.stores.mlflow.direct import reader_of

    registry = reader_of(workspace)
    with registry.download(version := registry.resolve(reference)) as path:
        yield ModelFolder.read(path), f"{registry.name}, version {version}"


def predict(workspace: Workspace, paths: Sequence[Path], model: str, top: int | None) -> Iterator[tuple[str, Decision]]:
    """The name of each readable image in those files, folders, tables and archives, and its decision."""
    for path in paths:
        if not holds_images(path):
            decode(path, least_side=1)  # a file that was asked for by name is never passed over
    params, names = workspace.params_file().params().data, deque[str]()
    with ExitStack() as stack:
        queries = [queries_in(path, params, stack.enter_context(workspace.unpacked_briefly())) for path in paths]
        with opened_model(workspace, model) as (folder, _):
            encoder = quickest_encoder(folder.backbone)

        def images() -> Iterator[Image.Image]:
            for name, source in chain(*queries):
                try:
                    image = encoder.open(source)
                except UnreadableImage as error:
                    log.warning("Skipped %s: %s", name, error.reason)
                    continue
                names.append(name)
                yield image

        count = 0
        with progress("classified", None, "images", delay=2) as bar:
            for features in encoder.embed_all(images()):
                yield from ((names.popleft(), decision) for decision in folder.bottleneck.decide(features, top))
                bar.update(len(features))
                count += len(features)
    if not count:
        raise UserError(f"Found no readable image in {', '.join(map(str, paths))}. Give image files or their folder.")


def explain(
    workspace: Workspace, image: Path, overrides: dict[str, float], model: str, photos: bool
) -> tuple[Decision, dict[str, Any], Path]:
    """The decision, its case as JSON, and the page that shows it."""
    decode(image, least_side=1)  # refused before any model is loaded
    params = workspace.params_file().params()

    from cbmflow.audit.cases import explain_case, intervention
    from cbmflow.audit.checks.performance import rules
    from cbmflow.encoders.remembered import RememberingEncoder
    from cbmflow.report.pages import case_page

    with opened_model(workspace, model) as (folder, name):
        changed = folder.bottleneck.overridden(overrides)
        encoder = RememberingEncoder(quickest_encoder(folder.backbone))
    case = explain_case(encoder, changed, folder.groups or [], image, params.audit.lime_samples, params.seed)
    made = intervention(folder.bottleneck, changed.overrides, encoder.embed([case.view])) if overrides else None
    data = {"path": printable(str(image)), "truth": None, **case.data, "intervention": made}
    weights = files.as_json(rules(folder.bottleneck, [""], [""], np.zeros(1)))
    page = case_page(data, weights, (case.view, case.segments), name, params.audit.photos and photos)
    reports = workspace.reports_anywhere("explain")
    files.write(report := reports / f"{printable(image.stem)[:40]}-{files.sha256(page)[:8]}.html", page)
    return case.decision, data, report


@contextmanager
def served(workspace: Workspace, model: str) -> Iterator[Current]:
    from cbmflow.model import model_in
    from cbmflow.model_folder import ModelFolder

    if folder := as_model_folder(model):
        loaded = model_in(ModelFolder.read(folder))
        loaded.encoder.expect_single_images()
        yield lambda: (None, loaded)
        return
    from cbmflow.stores.alias_watcher import AliasWatcher
    from cbmflow.stores.mlflow.registry import Registry

    with (watcher := AliasWatcher(Registry.of(workspace), model)).following():
        yield watcher.current
