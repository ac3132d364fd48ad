"""DVC: versions of the snapshot, the ledger and the concept sets."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from cbmflow import files
from cbmflow.errors import CbmflowError, UserError
from cbmflow.params import render
from cbmflow.stores.workspace import DVC_CONFIG, LEDGER, METRICS, PARAMS, VERSIONED

STAGE = "cbmflow"


def init(root: Path) -> None:
    """Set DVC up and add the stage, keeping a DVC project or stages that the user already has."""
    if not (root / ".dvc" / "config").exists():
        # `dvc init` writes these files too, but also stages them in the user's git index.
        files.write(root / ".dvc" / ".gitignore", b"/config.local\n/tmp\n/cache\n")
        files.write(root / ".dvc" / "config", DVC_CONFIG)
    path = root / "dvc.yaml"
    try:
        pipeline = (YAML().load(path.read_bytes()) if path.exists() else None) or {}
    except YAMLError as error:
        raise UserError(f"{path} is not valid YAML. Correct it and run again.\n{error}") from None
    pipeline["stages"] = pipeline.get("stages") or {}
    if STAGE not in pipeline["stages"]:
        # Prefect decides what to compute, so the stage always runs, and DVC must not delete its outputs first.
        pipeline["stages"][STAGE] = {
            "cmd": "cbmflow run",
            "always_changed": True,
            "params": [{PARAMS: None}],
            "outs": [{name: {"persist": True}} for name in VERSIONED],
            "metrics": [{METRICS: {"cache": False, "persist": True}}],
        }
        files.write(path, render(pipeline))


@contextmanager
def _stage(root: Path) -> Iterator[Any]:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.WARNING)  # importing DVC turns its chatter on
    try:
        with Repo(str(root)) as repo, repo.lock:
            yield repo.stage.load_one(str(root / "dvc.yaml"), STAGE)
    except DvcException as error:
        raise CbmflowError(f"DVC failed in {root}: {error}") from None


def record(root: Path) -> dict[str, str]:
    """Put the stage's outputs in DVC's cache and write dvc.lock. Returns each output's hash.

    ``Repo.commit`` is refused while ``dvc repro`` runs the stage. These steps of it are not, so both routes can commit
    a complete dvc.lock.
    """
    with _stage(root) as stage:
        stage.save(run_cache=False)
        for out in stage.outs:
            out.commit(relink=False)
        stage.dump(update_pipeline=False)
        return {out.def_path: out.hash_info.value for out in stage.outs}


def is_cached(root: Path) -> bool:
    """Whether DVC's cache holds everything that dvc.lock names."""
    with _stage(root) as stage:
        return not any(out.use_cache and out.changed_cache() for out in stage.outs)


def recorded_ledger(root: Path) -> bytes | None:
    """The ledger of the last recorded run, if there was one."""
    if not (root / "dvc.lock").exists():
        return None
    with _stage(root) as stage:
        (out,) = (out for out in stage.outs if out.def_path == LEDGER)
        if not out.hash_info:
            return None
        if out.changed_cache():
            raise UserError(
                f"{root / LEDGER} is missing, and without it images would change split. Fetch it with: dvc pull. To "
                "split afresh instead, delete dvc.lock."
            )
        return Path(out.cache_path).read_bytes()


def cached_folder(root: Path, version: str) -> dict[str, Path] | None:
    """Where DVC's cache keeps each file of a version of a folder, by the file's name. None unless it has them all."""
    from dvc_data.hashfile.hash_info import HashInfo
    from dvc_data.hashfile.tree import Tree

    with _stage(root) as stage:
        cache = stage.repo.cache.local
        if not Path(cache.oid_to_path(version)).exists():
            return None
        tree = Tree.load(cache, HashInfo("md5", version))
        held = {parts[-1]: Path(cache.oid_to_path(info.value)) for parts, _, info in tree}
    return held if all(path.exists() for path in held.values()) else None
