"""The versions that versions/ records and the registry lacks: after a loss or a deletion, or in a clone."""

from collections.abc import Iterator, Mapping
from typing import Any

from cbmflow.params import flatten
from cbmflow.promotion.gate import GateCheck
from cbmflow.promotion.model_version import model_settings
from cbmflow.promotion.status import CHAMPION, VersionStatus
from cbmflow.stores import migrations, recipes
from cbmflow.stores.layout import RAW_CONCEPTS, RECIPES, SNAPSHOT
from cbmflow.stores.mlflow.reader import RegistryReader
from cbmflow.stores.recipes import Recipe
from cbmflow.stores.workspace import Workspace

_KIND = "missing_versions"


class MissingVersions:
    def __init__(self, workspace: Workspace, registry: RegistryReader, statuses: dict[int, VersionStatus]) -> None:
        self._workspace, self._registry, self._statuses = workspace, registry, statuses
        present = {status.name for status in statuses.values()}
        self.recipes = {
            name: recipe
            for name, recipe in recipes.read_all(workspace).items()
            if name not in present and recipe.registry_name == registry.name
        }

    def of_this_registry(self) -> dict[str, Recipe]:
        """Without those of the workspace's own registry while an outside one is in use, and the other way round."""
        kinds = None, bool(self._registry.external)
        return {name: recipe for name, recipe in self.recipes.items() if recipe.outside_registry in kinds}

    def last_number(self) -> int:
        """The highest number that is spent, whether or not the registry knows of it."""
        numbers = [recipe.version for recipe in self.of_this_registry().values()]
        if self._registry.is_own:
            names = (path.name[1:] for path in self._workspace.root.glob("reports/v*"))
            numbers += [int(name) for name in names if name.isdecimal()]
        return max(numbers, default=0)

    def unaccepted(self) -> dict[str, Recipe]:
        """Those that no promotion in this registry has gone on without."""
        accepted = {name for s in self._statuses.values() if s.has_served for p in s.promotions for name in p.without}
        return {
            name: recipe
            for name, recipe in self.recipes.items()
            if name not in accepted and not _only_waited_for_a_backup(recipe)
        }

    def rolled_back_with_weights(self, model_id: str) -> int | None:
        return next((r.version for r in self.recipes.values() if r.rolled_back and r.model_id == model_id), None)

    def rolled_back_with_basis(self, tags: Mapping[str, str], params: Mapping[str, Any]) -> int | None:
        """One that was made from the data and the pool that these `tags` name, with these settings."""
        for recipe in (recipe for recipe in self.recipes.values() if recipe.rolled_back):
            settings = model_settings(dict(flatten(migrations.recorded_settings(recipe.params))))
            theirs = recipe.outs[SNAPSHOT], recipe.outs[RAW_CONCEPTS], settings
            if theirs == (tags["data_version"], tags["raw_concept_version"], model_settings(params)):
                return recipe.version
        return None

    def checks(self, model_id: str) -> Iterator[GateCheck]:
        """A model is held, unless it is the former champion itself and this registry has never had one."""
        if not (lost := list(self.unaccepted().values())):
            return
        champions = _champions(lost)
        is_fresh = not any(status.has_served for status in self._statuses.values())
        if is_fresh and {recipe.model_id for recipe in champions} == {model_id}:
            message = f"It has the weights of version {champions[-1].version}, the champion that {RECIPES}/ records."
            yield GateCheck(kind="restored", result="pass", message=message)
            return
        yield GateCheck(kind=_KIND, result="hold", message=self.advice())
        for recipe in reversed(lost):
            ruling = recipe.standing.gate if recipe.standing and not recipe.standing.has_served else None
            if recipe.model_id == model_id and ruling and ruling.outcome == "rejected":
                message = f"It has the weights of version {recipe.version}, which the gate rejected."
                yield GateCheck(kind="rejected_before", result="fail", message=message)
                return

    def advice(self) -> str:
        lost = self.unaccepted()
        numbers = sorted({recipe.version for recipe in lost.values()})
        which = f"version {numbers[0]}"
        if len(numbers) > 1:
            which = f"{len(numbers)} versions, from {numbers[0]} to {numbers[-1]}"
        if self._registry.external and not lost.keys() & self.of_this_registry().keys():
            restore = "unset MLFLOW_TRACKING_URI"
        elif self._registry.external or any(recipe.outside_registry for recipe in lost.values()):
            restore = "set MLFLOW_TRACKING_URI to the registry that had it, put back from a backup if need be"
        else:
            restore = "put back .cbmflow/mlflow from a backup, or from the workspace that this one is a clone of"
        sentences = [
            f"The registry lacks {which}, which {RECIPES}/ records.",
            f"To restore what is missing, {restore}.",
        ]
        for recipe in lost.values():
            if recipe.standing and CHAMPION in recipe.standing.aliases:
                number = recipe.version
                sentences.append(
                    f"Version {number} was the champion: 'cbmflow rebuild {number} FOLDER' makes it again."
                )
        return " ".join([*sentences, "To go on without, choose a champion with 'cbmflow promote'."])


def _champions(lost: list[Recipe]) -> list[Recipe]:
    """A file of format 1 or 2 does not say. If no other does either, any of them may have been the champion."""
    known = [recipe for recipe in lost if recipe.standing and CHAMPION in recipe.standing.aliases]
    return known or [recipe for recipe in lost if not recipe.standing]


def _only_waited_for_a_backup(recipe: Recipe) -> bool:
    """Putting the backup in place removes such a version, and that is no new loss."""
    status = recipe.standing
    if not status or not status.gate or status.has_served:
        return False
    return any(check.kind == _KIND for check in status.gate.checks)
