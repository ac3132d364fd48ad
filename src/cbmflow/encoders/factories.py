"""Call the function that ``python:module:factory`` names. It is the only user's code that cbmflow runs."""

import importlib
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from cbmflow.errors import UserError, describe
from cbmflow.files import file_sha256

allowed: dict[str, Path] = {}
"""The factories that the user's own settings or registry have named, each with its workspace."""
_imported: set[str] = set()
"""The modules that only cbmflow has imported. They are read anew each time, as the user may have changed them."""


def allow_in(folder: Path, root: Path) -> None:
    """Trust the model in `folder`, which comes from the user's registry."""
    with suppress(OSError, ValueError, KeyError):  # whoever loads it says what is wrong
        allowed.setdefault(json.loads((folder / "model.json").read_bytes())["backbone"]["name"], root)


def build(name: str) -> tuple[Any, Any, str]:
    """The network, its preprocessing if the factory gives one, and a digest of the factory's file."""
    import torch

    module_name, _, function = name.removeprefix("python:").partition(":")
    if name not in allowed:
        raise UserError(
            f"This model's backbone is the code {name}, and a model folder may not run code. Load it from its registry."
        )
    if not all(part.isidentifier() for part in (*module_name.split("."), function)):
        raise UserError(f"Cannot read backbone.model '{name}'. For build() in mynet.py, write python:mynet:build.")
    search, compiling = list(sys.path), sys.dont_write_bytecode
    # A compiled file would hide a change that is made within the same second.
    sys.path, sys.dont_write_bytecode = [*search, str(allowed[name]), str(Path.cwd())], True
    try:
        importlib.invalidate_caches()
        if module_name in _imported:
            sys.modules.pop(module_name, None)
        _imported.update({module_name} - sys.modules.keys())
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # weights that are left at random must be the same each time
            module = importlib.import_module(module_name)
            made = getattr(module, function)()
    except Exception as error:  # the user's code may raise anything
        raise UserError(
            f"backbone.model '{name}' failed: {describe(error)}. The module must lie in the workspace, the current "
            "folder or Python's path, and the function must take no argument."
        ) from None
    finally:
        sys.path, sys.dont_write_bytecode = search, compiling
    network, transform = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
    if not isinstance(network, torch.nn.Module) or not (transform is None or callable(transform)):
        raise UserError(f"{name} returned a {type(made).__name__}. Return a torch.nn.Module, or (module, transform).")
    return network.cpu().float().eval(), transform, file_sha256(Path(module.__file__)) if module.__file__ else ""
