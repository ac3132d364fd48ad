"""The ``cbmflow`` command. Each subcommand imports what it needs only when it runs, so that --help is quick."""

import click

from cbmflow.cli.audit import audit
from cbmflow.cli.completion import completion
from cbmflow.cli.concepts import concepts
from cbmflow.cli.edit import edit
from cbmflow.cli.export import export
from cbmflow.cli.inspect import inspect
from cbmflow.cli.predict import explain, predict
from cbmflow.cli.review import review
from cbmflow.cli.run import init, run
from cbmflow.cli.services import schedule, serve, ui
from cbmflow.cli.storage import gc, push, rebuild
from cbmflow.cli.versions import diff, history, promote


@click.group(
    commands=[
        inspect,
        init,
        run,
        predict,
        explain,
        audit,
        concepts,
        review,
        edit,
        history,
        diff,
        promote,
        schedule,
        serve,
        export,
        ui,
        push,
        rebuild,
        gc,
        completion,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="cbmflow")
def main() -> None:
    """Turn a folder of labelled images into a classifier whose every decision is a short sum of named concepts."""
