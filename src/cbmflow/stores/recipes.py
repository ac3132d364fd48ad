"""For each version, a small file in git: all that is needed to make it again, and what was decided about it."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from cbmflow import files
from cbmflow.edits import Edit
from cbmflow.errors import CbmflowError, UserError, check_format
from cbmflow.params import RegistryParams, parse
from cbmflow.promotion.status import VersionStatus, rolled_back
from cbmflow.stores import dvc, dvc_folders, edit_log
from cbmflow.stores.layout import EDIT_IMAGES, EDITS, PARAMS, RECIPES, SNAPSHOT
from cbmflow.stores.mlflow.tags import read_statuses
from cbmflow.stores.workspace import EncoderChoice, Workspace

if TYPE_CHECKING:
    from cbmflow.stores.mlflow.registry import Registry

FORMAT = 4


class _Format(BaseModel):
    format: int


class Recipe(_Format):
    version: int
    model_id: str
    code_version: str
    accuracy: float
    outs: dict[str, str]
    """DVC's hash of the snapshot, the ledger and each concept set, and of each image that an edit was made on."""
    params: dict[str, Any]
    encoders: dict[str, EncoderChoice]
    edits: list[Edit] = []
    standing: VersionStatus | None = None
    """As the registry last had it. Formats 1 and 2 have none of this."""
    rolled_back: bool = False
    outside_registry: bool | None = None

    @property
    def registry_name(self) -> str:
        return self.params.get("registry", {}).get("name", RegistryParams().name)


@dataclass(frozen=True)
class PushResult:
    versions: list[str]
    incomplete: list[str]
    """Those whose files neither DVC's cache nor the remote has all of."""
    files: int


def write_all(workspace: Workspace, registry: Registry) -> None:
    """Write the file of each registered version, with its standing as it is now."""
    statuses, recipes = read_statuses(registry), read_all(workspace)
    withdrawn, taken = rolled_back(statuses), registry.aliases().keys()
    changed = {}
    for name, recipe in recipes.items():  # a version that the registry lacks gives up an alias that another now has
        if (old := recipe.standing) and recipe.registry_name == registry.name and taken & old.aliases:
            left = [alias for alias in old.aliases if alias not in taken]
            changed[name] = recipe.model_copy(update={"standing": replace(old, aliases=left)})
    for status in statuses.values():
        if found := recipes.get(status.name) or _from_registry(workspace, registry, status):
            changed[status.name] = found.model_copy(
                update={
                    "format": FORMAT,
                    "standing": status,
                    "rolled_back": status in withdrawn,
                    "outside_registry": bool(registry.external),
                }
            )
    for name, recipe in changed.items():
        files.write(workspace.root / RECIPES / f"{name}.json", files.json_bytes(recipe))


def _from_registry(workspace: Workspace, registry: Registry, status: VersionStatus) -> Recipe | None:
    # A shared registry may hold versions that were made elsewhere.
    if not dvc.knows(workspace.root, status.data_version or ""):
        return None
    with registry.attached(status.version, ["dvc.lock", PARAMS, EDITS]) as attached:
        if not all((attached / name).exists() for name in ("dvc.lock", PARAMS)):
            return None
        edits, tags = edit_log.read(attached), registry.tags(status.version)
        images = edit_log.images(workspace, edits).values()
        return Recipe(
            format=FORMAT,
            version=status.version,
            model_id=tags["model_id"],
            code_version=tags["code_version"],
            accuracy=registry.metrics(status.version)["accuracy"],
            outs=dvc.locked_stage((attached / "dvc.lock").read_bytes())["outs"]
            | {f"{EDIT_IMAGES}/{image.name}": dvc.md5_of(image.read_bytes()) for image in images},
            params=parse((attached / PARAMS).read_bytes()),
            encoders=workspace.encoders(),
            edits=edits,
        )


def read_all(workspace: Workspace) -> dict[str, Recipe]:
    found = {}
    for path in workspace.require().recipes():
        try:
            check_format(_Format.model_validate_json(path.read_bytes()).format, FORMAT, str(path))
            found[path.stem] = Recipe.model_validate_json(path.read_bytes())
        except ValueError:
            raise UserError(f"{path} is damaged. Restore it from git, or delete it and use: cbmflow run") from None
    return dict(sorted(found.items(), key=lambda pair: pair[1].version))


def find(workspace: Workspace, reference: str) -> Recipe:
    """By its number, or its file's name."""
    recipes = read_all(workspace)
    names = [name for name, recipe in recipes.items() if reference in (name, str(recipe.version))]
    if len(names) > 1:
        raise UserError(f"Several registries have had a version {reference}. Give one of: {', '.join(names)}.")
    if not names:
        fix = f"Give one of: {', '.join(recipes)}." if recipes else "The next cbmflow run writes it."
        raise UserError(f"{workspace.root / RECIPES} has no version '{reference}'. {fix}")
    return recipes[names[0]]


def objects(cache: Any, outs: Iterable[str]) -> set[str]:
    """These hashes, with those of the files in any folder among them."""
    return {md5 for out in outs for md5 in (out, *dict(dvc_folders.contents(cache, out)).values())}


def _infos(hashes: Iterable[str]) -> list[Any]:
    from dvc_data.hashfile.hash_info import HashInfo

    return [HashInfo("md5", md5) for md5 in hashes]


def _remote(repo: Any, name: str | None, needed: str) -> Any:
    if not (name or repo.config["core"].get("remote")):
        raise UserError(f"{needed}, and no DVC remote is set. Add one with: dvc remote add --default NAME URL")
    return repo.cloud.get_remote_odb(name)


def push(workspace: Workspace, remote: str | None) -> PushResult:
    """Upload what every version needs, whether or not a git commit names it."""
    recipes = read_all(workspace)
    if not recipes:
        raise UserError(f"{workspace.root / RECIPES} has no version yet. The next cbmflow run writes it.")
    with dvc.project(workspace.root) as repo, repo.lock:
        cache, target = repo.cache.local, _remote(repo, remote, "There is nowhere to push to")
        needs = {name: objects(cache, recipe.outs.values()) for name, recipe in recipes.items()}
        wanted = set().union(*needs.values())
        result = repo.cloud.push(_infos(wanted), odb=target)
        if result.failed:
            raise CbmflowError(f"{len(result.failed)} files could not be uploaded. Check the remote, and push again.")
        absent = {md5 for md5 in wanted if not cache.exists(md5)}
        lost = absent - set(target.oids_exist(absent)) if absent else set()
    whole = [name for name in recipes if not needs[name] & lost]
    return PushResult(whole, [name for name in recipes if name not in whole], len(result.transferred))


def restore(workspace: Workspace, recipe: Recipe, remote: str | None, into: Workspace) -> None:
    """Make a new workspace with a version's data and concepts, fetching what DVC's cache lacks."""
    with dvc.project(workspace.root) as repo, repo.lock:
        cache, outs = repo.cache.local, recipe.outs.values()
        for _ in range(2):  # a folder's list of files has to come before the files
            if absent := [md5 for md5 in objects(cache, outs) if not cache.exists(md5)]:
                source = _remote(repo, remote, f"DVC's cache lacks the data of version {recipe.version}")
                repo.cloud.pull(_infos(absent), odb=source)
        if not all(map(cache.exists, objects(cache, outs))):
            raise UserError(
                f"The DVC remote lacks the data of version {recipe.version}. Where it was trained, use: cbmflow push"
            )
        into.create()
        for key, frozen in recipe.encoders.items():
            into.freeze(key, frozen)
        inner = dict(dvc_folders.contents(cache, recipe.outs[SNAPSHOT]))
        places = {name: md5 for name, md5 in recipe.outs.items() if name != SNAPSHOT}
        for name, md5 in (places | {f"{SNAPSHOT}/{name}": md5 for name, md5 in inner.items()}).items():
            if not (path := Path(into.root, name).resolve()).is_relative_to(into.root):
                raise UserError(f"The record of version {recipe.version} names a file outside the workspace: {name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(cache.oid_to_path(md5), path)
    if recipe.edits:
        edit_log.save(into, recipe.edits)
        for image in edit_log.images(into, recipe.edits).values():
            edit_log.keep_image(into, image.read_bytes())
