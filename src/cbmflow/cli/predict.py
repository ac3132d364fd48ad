"""``cbmflow predict`` and ``cbmflow explain``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

import click

from cbmflow.cli.common import Output, command, model_option, photos_option
from cbmflow.errors import UserError

if TYPE_CHECKING:
    from cbmflow.method.bottleneck import Decision
    from cbmflow.stores.workspace import Workspace

_SHOWN = 3


@command
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@model_option
@click.option("--top", type=click.IntRange(min=0), help="List only this many contributions; the others go to 'rest'.")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="Write a .csv or .parquet file.")
def predict(
    workspace: Workspace, paths: tuple[Path, ...], model: str, top: int | None, output: Path | None
) -> Iterator[Output]:
    """Classify images, and show the concepts behind each decision.

    Each path is an image, a folder, a table that lists images, a Parquet file, or a zip or tar archive.
    """
    from cbmflow.app.models import predict
    from cbmflow.report.tables import PredictionRows, check_destination, write_predictions

    if output:
        check_destination(output)
    with TemporaryFile("w+") as waiting, TemporaryFile("w+", encoding="utf-8", newline="\n") as lines:
        rows = PredictionRows(waiting)
        for name, decision in predict(workspace, paths, model, top):
            rows.add({"path": name, **asdict(decision)})
            lines.write(_describe(name, decision, _SHOWN if top is None else top) + "\n")
        lines.seek(0)
        if output:
            write_predictions(output, rows)
        yield Output(iter(rows), f"Wrote {rows.count} predictions to {output}" if output else lines)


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
def explain(workspace: Workspace, image: Path, assignments: tuple[str, ...], model: str, no_photos: bool) -> Output:
    """Explain one decision with concept contributions, LIME and occlusion, and write a page that shows them."""
    from cbmflow.app.models import explain
    from cbmflow.report.text import what_if_lines

    decision, data, report = explain(workspace, image, dict(map(_override, assignments)), model, not no_photos)
    doubts = "; ".join(data["lime"]["doubts"])
    trust = f"Do not rely on the LIME map: {doubts}." if doubts else "The LIME map passed its checks."
    lines = [_describe(data["path"], decision, None), *what_if_lines(data), trust, f"Page: {report}"]
    return Output(data | {"report": report}, "\n".join(lines))


def _override(assignment: str) -> tuple[str, float]:
    concept, _, value = assignment.rpartition("=")
    with suppress(ValueError):
        if concept.strip():
            return concept.strip(), float(value)
    raise UserError(f"--concept needs a name and a number, as in --concept 'a hat=0', but got '{assignment}'.")


def _describe(name: str, decision: Decision, shown: int | None) -> str:
    listed = decision.contributions[:shown]
    lines = [f"{name}: {decision.answer}"]
    lines += [f"  {term.contribution:+6.2f}  {term.shown}" for term in listed]
    if listed:
        lines.append(f"  {decision.logit - sum(term.contribution for term in listed):+6.2f}  (bias and the rest)")
    return "\n".join(lines)
