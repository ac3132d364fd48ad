"""Find the space that no kept version needs. Models, their audits and their manifests are never part of it."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cbmflow import files
from cbmflow.data.dataset import Dataset
from cbmflow.logs import log
from cbmflow.promotion.status import rivals
from cbmflow.stores import dvc, dvc_folders, git, recipes
from cbmflow.stores.duckdb import Database
from cbmflow.stores.layout import PARAMS, SNAPSHOT
from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.model_versions import ModelVersions
from cbmflow.stores.promotions import Promotions
from cbmflow.stores.workspace import Workspace

_IN_USE = "in-use.json"


@dataclass(frozen=True)
class Heap:
    what: str
    count: int
    bytes: int


@dataclass
class Plan:
    kept: list[int]
    dropped: list[int]
    heaps: list[Heap] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    embeddings: tuple[set[str], set[str] | None] | None = None
    """The images and encoders to keep, if the store holds others."""

    def add(self, what: str, paths: list[Path]) -> None:
        inside = [file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file()]
        self.heaps.append(Heap(what, len(inside), sum(file.stat().st_size for file in inside)))
        self.paths += paths


def note_in_use(workspace: Workspace, names: Collection[str], encoders: Collection[str]) -> None:
    """Record the cache files and encoders that a finished run used, and so the next run will."""
    note = {"params": files.file_sha256(workspace.root / PARAMS), "files": sorted(names), "encoders": sorted(encoders)}
    files.write(workspace.cache / _IN_USE, files.json_bytes(note))
    (workspace.cache / _IN_USE).touch()


def plan(workspace: Workspace, registry: Registry, keep: int | None) -> Plan:
    """Keeps the newest `keep` versions, or all; any with an alias; and the best past champion."""
    promotions = Promotions(workspace, registry)
    statuses = promotions.statuses()
    spared = {*list(statuses)[-(keep or len(statuses)) :], *rivals(statuses)}
    kept = [number for number, status in statuses.items() if number in spared or status.aliases]
    found = Plan(kept, [number for number in statuses if number not in kept])

    promotions.remember()
    written = recipes.read_all(workspace)
    names = {number: status.name for number, status in statuses.items()}
    dropped = {names[number] for number in found.dropped}
    # A recipe from another registry counts as kept.
    needed = [recipe for name, recipe in written.items() if name not in dropped]
    with dvc.project(workspace.root) as repo:
        unneeded = [written[name] for name in dropped & written.keys()]
        found.add("images and concept sets in DVC's cache", _objects(workspace, repo, unneeded, written, needed))
        images = {
            Path(name).name
            for recipe in needed
            for name, _ in dvc_folders.contents(repo.cache.local, recipe.outs[SNAPSHOT])
        }
    reports = [workspace.root / "reports" / workspace.report_name(registry.is_own, names[n]) for n in found.dropped]
    reports += [path for n in found.dropped if registry.is_own for path in workspace.root.glob(f"reports/audit-v{n}-*")]
    found.add("pages under reports/", [path for path in reports if path.exists()])

    note = workspace.cache / _IN_USE
    in_use = json.loads(note.read_bytes()) if note.exists() else None
    found.add("results of earlier runs", list(_stale(workspace, set(in_use["files"]), note)) if in_use else [])
    if workspace.store.exists():
        if workspace.snapshot.manifest.exists():
            images |= {i.sha256 for i in Dataset.read(workspace.snapshot.manifest).images}
        # Changed settings may name an encoder that an unfinished run has begun to use.
        settled = in_use and in_use["params"] == files.file_sha256(workspace.root / PARAMS)
        known = settled and written.keys() <= set(names.values())
        encoders = _encoders(ModelVersions(workspace, registry), kept, in_use["encoders"]) if in_use and known else None
        count, size = Database(workspace).unneeded(images, encoders)
        found.heaps.append(Heap("embeddings", count, size))
        found.embeddings = (images, encoders) if count else None
    return found


def free(workspace: Workspace, found: Plan) -> None:
    with dvc.project(workspace.root) as repo, repo.lock:
        for path in found.paths:
            files.remove(path)
    if found.embeddings:  # last, as it takes room for a moment
        Database(workspace).drop_unneeded(*found.embeddings)


def _objects(
    workspace: Workspace,
    repo: Any,
    unneeded: list[recipes.Recipe],
    written: dict[str, recipes.Recipe],
    needed: list[recipes.Recipe],
) -> list[Path]:
    """DVC's cache may be shared with the user's own data, so only what a dropped version put there can go."""
    if not unneeded:
        return []
    if not Path(repo.cache.local.path).resolve().is_relative_to(workspace.root):
        log.warning("DVC's cache lies outside the workspace, where other projects may need it, so it is left alone.")
        return []
    cache, ours = repo.cache.local, {recipe.outs[SNAPSHOT] for recipe in written.values()}
    used = {md5 for recipe in needed for md5 in recipe.outs.values()}
    used |= {md5 for md5 in cache.all() if md5.endswith(".dir") and md5 not in ours}
    used |= {out.hash_info.value for out in repo.index.outs if out.hash_info}
    # As text, since DVC refuses a whole history for one invalid file in it.
    committed = set(re.findall(r"md5: (\w+(?:\.dir)?)", git.past_changes(workspace.root, "*.dvc", "*dvc.lock")))
    used |= committed - {md5 for recipe in written.values() for md5 in recipe.outs.values()}
    manifests = {dict(dvc_folders.contents(cache, md5)).get(workspace.snapshot.manifest.name) for md5 in ours}
    gone = recipes.objects(cache, {md5 for recipe in unneeded for md5 in recipe.outs.values()})
    gone -= recipes.objects(cache, used) | ours | manifests
    return [path for md5 in sorted(gone) if (path := Path(cache.oid_to_path(md5))).exists()]


def _stale(workspace: Workspace, in_use: set[str], note: Path) -> Iterator[Path]:
    """What is newer than the last finished run may be an unfinished one's work."""
    finished = note.stat().st_mtime_ns
    for folder in ("files", "results"):
        for path in (workspace.cache / folder).glob("*"):
            if path.name not in in_use and path.stat().st_mtime_ns < finished:
                yield path


def _encoders(versions: ModelVersions, kept: list[int], latest: list[str]) -> set[str] | None:
    lineages = [versions.audit_record(number).lineage for number in kept]
    if not all(lineages):  # an audit of format 1 does not name them
        return None
    specs = [spec for lineage in lineages if lineage for spec in (lineage.backbone, lineage.teacher)]
    return {*latest, *(each.fingerprint for spec in specs for each in (spec, replace(spec, precision="fp32")))}
