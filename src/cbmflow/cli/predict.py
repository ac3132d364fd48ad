"""``cbmflow predict`` and ``cbmflow explain``."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Result, command, model_folder, model_option, photos_option
from cbmflow.errors import UserError
from cbmflow.logs import log

if TYPE_CHECKING:
    from PIL import Image

    from cbmflow.encoders.image import Encoder
    from cbmflow.method.bottleneck import Decision
    from cbmflow.stores.workspace import Workspace

_SHOWN = 3


@command
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@model_option
@click.option("--top", type=click.IntRange(min=0), help="List only this many contributions; the others go to 'rest'.")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="Write a .csv or .parquet file.")
def predict(workspace: Workspace, paths: tuple[Path, ...], model: str, top: int | None, output: Path | None) -> Result:
    """Classify image files, or all images in folders, and show the concepts behind each decision."""
    from cbmflow.data.decode import UnreadableImage, decode
    from cbmflow.data.folders import walk
    from cbmflow.data.listing import printable
    from cbmflow.report.tables import check_destination, write_predictions

    if output:
        check_destination(output)
    for path in paths:
        if not path.is_dir():
            decode(path, least_side=1)  # a file that was asked for by name is never passed over
    names = []

    def images(encoder: Encoder) -> Iterator[Image.Image]:
        for file in (file for path in paths for file in (walk(path) if path.is_dir() else [path])):
            try:
                image = encoder.open(file)
            except UnreadableImage as error:
                log.warning("Skipped %s: %s", printable(str(file)), error.reason)
                continue
            names.append(printable(str(file)))
            yield image

    from cbmflow.model import ConceptModel

    with model_folder(workspace, model) as (folder, _):
        loaded = ConceptModel.load(folder)
    decisions = loaded.decide(images(loaded.encoder), top)
    if not decisions:
        raise UserError(f"Found no readable image in {', '.join(map(str, paths))}. Give image files or their folder.")
    rows = [{"path": name, **asdict(decision)} for name, decision in zip(names, decisions, strict=True)]
    if output:
        write_predictions(output, rows)
        return Result(rows, f"Wrote {len(rows)} predictions to {output}")
    shown = _SHOWN if top is None else top
    lines = [_describe(name, decision, shown) for name, decision in zip(names, decisions, strict=True)]
    return Result(rows, "\n".join(lines))


@command
@click.argument("image", type=click.Path(path_type=Path))
@click.option(
    "--concept",
    "assignments",
    metavar="NAME=VALUE",
    multiple=True,
    help="Override a concept, in standard deviations from its training average, as in 'a hat=0'.",
)
@model_option
@photos_option
def explain(workspace: Workspace, image: Path, assignments: tuple[str, ...], model: str, no_photos: bool) -> Result:
    """Explain one decision with concept contributions, LIME and occlusion, and write a page that shows them."""
    from cbmflow import files
    from cbmflow.data.decode import decode
    from cbmflow.data.listing import printable

    decode(image, least_side=1)  # refused before any model is loaded
    overrides = dict(map(_override, assignments))
    name, params = printable(str(image)), workspace.params_file().params()

    import numpy as np

    from cbmflow.audit import performance
    from cbmflow.audit.cases import explain_case, intervention
    from cbmflow.model import ConceptModel, read_groups
    from cbmflow.report.pages import case_page
    from cbmflow.report.text import what_if_lines

    with model_folder(workspace, model) as (folder, model_name):
        loaded, groups = ConceptModel.load(folder), read_groups(folder) or []
    changed = ConceptModel(loaded.encoder, loaded.bottleneck.overridden(overrides))
    case = explain_case(changed, groups, image, params.audit.lime_samples, params.seed)
    made = intervention(loaded, changed.bottleneck.overrides, case.view) if overrides else None
    data = {"path": name, "truth": None, **case.data, "intervention": made}
    rules = [asdict(rule) for rule in performance.rules(loaded.bottleneck, [""], [""], np.zeros(1))]
    page = case_page(data, rules, (case.view, case.segments), model_name, params.audit.photos and not no_photos)
    folder = workspace.reports("explain") if workspace.exists else Path(tempfile.mkdtemp(prefix="cbmflow-"))
    report = folder / f"{printable(image.stem)[:40]}-{files.sha256(page)[:8]}.html"
    files.write(report, page)
    doubts = "; ".join(data["lime"]["doubts"])
    trust = f"Do not rely on the LIME map: {doubts}." if doubts else "The LIME map passed its checks."
    lines = [_describe(name, case.decision, None), *what_if_lines(data), trust, f"Page: {report}"]
    return Result(data | {"report": report}, "\n".join(lines))


def _override(assignment: str) -> tuple[str, float]:
    concept, _, value = assignment.rpartition("=")
    with suppress(ValueError):
        if concept.strip():
            return concept.strip(), float(value)
    raise UserError(f"--concept needs a name and a number, as in --concept 'a hat=0', but got '{assignment}'.")


def _describe(name: str, decision: Decision, shown: int | None) -> str:
    listed = decision.contributions[:shown]
    lines = [f"{name}: {decision.label} ({min(decision.probability, 0.999):.1%})"]
    lines += [f"  {term.contribution:+6.2f}  {term.phrase}" for term in listed]
    if listed:
        lines.append(f"  {decision.logit - sum(term.contribution for term in listed):+6.2f}  (bias and the rest)")
    return "\n".join(lines)
