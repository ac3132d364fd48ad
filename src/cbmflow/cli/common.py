"""What every command shares: -w, --json, quiet libraries, and errors as one message."""

from __future__ import annotations

import atexit
import functools
import gc
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from cbmflow import logs
from cbmflow.errors import CbmflowError, Remedy, UnclearData, UserError, describe, naming_a_full_disk

if TYPE_CHECKING:
    from cbmflow.stores.workspace import Workspace

data_argument = click.argument("data", required=False, type=click.Path())  # a Path would spoil a URL
model_option = click.option(
    "--model", default="champion", show_default=True, help="A version, an alias or a model folder."
)
photos_option = click.option("--no-photos", is_flag=True, help="Leave every photo out of the page.")


def _keys(context: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    from cbmflow.params import fields

    return [f"{key}=" for key in fields() if key.startswith(begun)]


def set_option(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, shell_complete=_keys, help=help)


class Output(NamedTuple):
    data: Any
    """What --json prints. An iterator is printed as a list."""
    text: str | Iterator[str]
    """What a person is shown, perhaps as lines with their ends."""
    exit_code: int = 0


def command(function: Callable[..., Output | Iterator[Output]]) -> click.Command:
    """Make a command of a function whose first argument is the workspace.

    One that runs until it is stopped yields its result once it is ready.
    """

    @click.command()
    @click.option(
        "-w",
        "--workspace",
        "root",
        metavar="DIR",
        type=click.Path(readable=False),
        default=".",
        help="The workspace.  [default: .]",
    )
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
    @functools.wraps(function)
    def wrapped(root: str, as_json: bool, **options: Any) -> None:
        _collect_garbage_less_often()
        from cbmflow.files import json_bytes
        from cbmflow.stores.workspace import Workspace

        logs.quieten_libraries()
        logs.to_standard_error()
        output, exit_code, printed = sys.stdout, 0, False
        try:
            with redirect_stdout(sys.stderr), naming_a_full_disk(Path(root).expanduser().resolve()):
                results = function(Workspace.at(root), **options)
                for result in [results] if isinstance(results, Output) else results:
                    for piece in _json_pieces(result.data) if as_json else _text_pieces(result.text):
                        click.echo(piece, output, nl=False)
                    exit_code, printed = result.exit_code, True
        except (CbmflowError, OSError) as error:
            if isinstance(error, UnclearData) and "assignments" in options:
                again = functools.partial(_with_remedy, Workspace.at(root), function.__name__, options)
                error = UserError(error.worded(again))
            click.echo(f"Error: {describe(error)}", err=True)
            if as_json and not printed:
                click.echo(json_bytes({"error": describe(error)}), nl=False)
            exit_code = getattr(error, "exit_code", 1)
        sys.exit(exit_code)

    return wrapped


@functools.cache
def _collect_garbage_less_often() -> None:
    """Searching the libraries' objects for cycles takes two seconds, while they are imported and again at the end."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def _text_pieces(text: str | Iterator[str]) -> Iterable[str]:
    return [f"{text}\n"] if isinstance(text, str) else text


def _json_pieces(data: Any) -> Iterator[bytes]:
    from cbmflow.files import json_bytes

    if not isinstance(data, Iterator):
        yield json_bytes(data)
        return
    yield b"["
    for number, entry in enumerate(data):
        yield (b"," if number else b"") + json_bytes([entry]).removeprefix(b"[").removesuffix(b"\n]\n")
    yield b"\n]\n"


def _with_remedy(workspace: Workspace, name: str, options: dict[str, Any], remedy: Remedy) -> str:
    """The command that was typed, changed as the remedy says."""
    data, changed = remedy.data or options["data"], {f"data.{key}" for key in remedy.settings}
    kept = [typed for typed in options["assignments"] if typed.partition("=")[0].strip() not in changed]
    settings = [word for typed in kept for word in ("--set", typed)]
    return to_type(workspace, name, *([str(data)] if data else []), *settings, *remedy.options())


def to_type(workspace: Workspace, *words: str) -> str:
    """A cbmflow command, as the user would have to type it here."""
    program = "cbmflow" if shutil.which("cbmflow") else str(Path(sys.executable).with_name("cbmflow"))
    where = [] if workspace.root == Path.cwd() else ["-w", str(workspace.root)]
    here = f"{Path.cwd()}/"
    return shlex.join(word.removeprefix(here) for word in (program, *words, *where))
