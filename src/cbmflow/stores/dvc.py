"""DVC: versions of the snapshot, the ledger and the concept sets."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from cbmflow import files
from cbmflow.errors import CbmflowError, UserError
from cbmflow.params import parse, render
from cbmflow.stores import dvc_folders
from cbmflow.stores.layout import DVC_CONFIG, LEDGER, METRICS, PARAMS, RAW_CONCEPTS, SNAPSHOT, VERSIONED

STAGE = "cbmflow"
LOCK = "dvc.lock"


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
def project(root: Path) -> Iterator[Any]:
    """DVC's ``Repo``. Its lock waits for another DVC command to end, such as a long push."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    from cbmflow.stores.dvc_remotes import Remotes

    logging.getLogger("dvc").setLevel(logging.CRITICAL)  # importing DVC turns its chatter on
    try:
        with Repo(str(root), _wait_for_lock=True) as repo:
            repo.cloud = Remotes(repo)
            yield repo
    except DvcException as error:
        raise CbmflowError(f"DVC failed in {root}: {error}") from error


@contextmanager
def _stage(root: Path) -> Iterator[Any]:
    with project(root) as repo:
        yield repo.stage.load_one(str(root / "dvc.yaml"), STAGE)


def record(root: Path, check: Callable[[], object]) -> dict[str, str]:
    """Put the stage's outputs in DVC's cache and write dvc.lock. Returns each output's hash.

    `check` raises if the files are not those that the run used. ``Repo.commit`` is refused while ``dvc repro`` runs the
    stage, and DVC's own way of writing dvc.lock can leave half of it.
    """
    from dvc.stage.serialize import to_lockfile
    from dvc.utils.serialize import dumps_yaml, parse_yaml_for_update

    path = root / "dvc.lock"
    with _stage(root) as stage, stage.repo.lock:
        check()
        stage.save_deps()
        for out in stage.outs:
            _commit(out)
        check()
        if not _is_cached(stage):  # DVC only logs a copy that failed
            raise CbmflowError(
                f"DVC could not copy the data to {stage.repo.cache.local.path}. Check that its disk is not full and "
                "that it can be written to, and run again."
            )
        lock = parse_yaml_for_update(path.read_text("utf-8") if path.exists() else "", path) or {"schema": "2.0"}
        lock.setdefault("stages", {}).update(to_lockfile(stage))
        files.write(path, dumps_yaml(lock).encode())
        return {out.def_path: out.hash_info.value for out in stage.outs}


def _commit(out: Any) -> None:
    from dvc_data.hashfile.hash_info import HashInfo
    from dvc_data.hashfile.meta import Meta

    if out.def_path != SNAPSHOT or not out.use_cache:
        out.save()
        out.commit(relink=False)
        return
    out.ignore()
    version = dvc_folders.record(out.cache, Path(out.fs_path), out.hash_info.value or "", out.dvcignore.is_ignored_file)
    out.hash_info, out.meta = HashInfo("md5", version.md5), Meta(isdir=True, size=version.size, nfiles=version.files)


def _is_cached(stage: Any) -> bool:
    return all(
        out.hash_info and dvc_folders.holds_all(out.cache, out.hash_info.value) for out in stage.outs if out.use_cache
    )


def md5_of(data: bytes) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


def keep(root: Path, path: Path) -> str:
    """Put one file in DVC's cache, and return its hash."""
    with project(root) as repo, repo.lock:
        cache, name = repo.cache.local, md5_of(path.read_bytes())
        cache.add(str(path), cache.fs, name)
    return name


def record_beside(root: Path, lock: bytes, changed: dict[str, bytes]) -> bytes:
    """An earlier version's `lock`, with those outputs `changed`. The working files follow if they are of its data."""
    own = (root / LOCK).read_bytes() if (root / LOCK).exists() else b"{}"
    ours, theirs = locked_stage(own)["outs"], locked_stage(lock)["outs"]
    if all(ours.get(name) == theirs[name] for name in (SNAPSHOT, RAW_CONCEPTS)):
        for name, data in (changed | {LOCK: _relocked(own, changed)}).items():
            files.write(root / name, data)
    return _relocked(lock, changed)


def _relocked(lock: bytes, changed: dict[str, bytes]) -> bytes:
    """A dvc.lock in which some of the stage's outputs have new contents."""
    from dvc.utils.serialize import dumps_yaml, parse_yaml_for_update

    tree = parse_yaml_for_update(lock.decode(), "dvc.lock")
    for out in tree["stages"][STAGE]["outs"]:
        if out["path"] in changed:
            out.update(md5=md5_of(changed[out["path"]]), size=len(changed[out["path"]]))
    return dumps_yaml(tree).encode()


def locked_stage(lock: bytes) -> dict[str, Any]:
    """What a dvc.lock says of the stage: its `params`, and the hash of each of its `outs`."""
    stage = parse(lock).get("stages", {}).get(STAGE, {})
    return {
        "params": stage.get("params", {}).get(PARAMS, {}),
        "outs": {out["path"]: out["md5"] for out in stage.get("outs", []) if out["path"] in VERSIONED},
    }


def is_cached(root: Path) -> bool:
    """Whether DVC's cache holds everything that dvc.lock names."""
    with _stage(root) as stage:
        return _is_cached(stage)


def recorded_ledger(root: Path) -> Path | None:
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
        return Path(out.cache_path)


def cached_files(root: Path, version: str) -> dvc_folders.CachedFiles:
    with project(root) as repo:
        return dvc_folders.CachedFiles(repo.cache.local, version)


def knows(root: Path, version: str) -> bool:
    with project(root) as repo:
        return dvc_folders.knows(repo.cache.local, version)
