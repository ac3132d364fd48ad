"""How a version's tags record its ruling, its promotions and its edit."""

import textwrap

from cbmflow.edits import EditCommand
from cbmflow.promotion.gate import Ruling
from cbmflow.promotion.status import CHAMPION, Promotion, VersionStatus
from cbmflow.stores.mlflow.reader import KEY_TAG, RegistryReader

EDIT_TAG = "edit"
ANNOUNCED_TAG = "gate_announced"
PROMOTION_TAG = "promotion-"
_RULING_TAG = "gate"


def name_of(version: int, key: str) -> str:
    """Two clones, or two registries, can each make a version of one number."""
    return f"v{version}-{key[:8]}"


def ruling_tags(ruling: Ruling) -> dict[str, str]:
    return {ANNOUNCED_TAG: "no", _RULING_TAG: ruling.model_dump_json()}


def version_tags(ruling: Ruling | None, command: EditCommand | None) -> dict[str, str]:
    tags = ruling_tags(ruling) if ruling else {}
    if command:
        short = command.model_copy(
            update={"what": textwrap.shorten(command.what, 1000)}
        )  # MLflow limits a tag's length
        tags |= {EDIT_TAG: short.model_dump_json(), "parent": str(command.parent)}
    return tags


def read_statuses(registry: RegistryReader) -> dict[int, VersionStatus]:
    aliases, listed = registry.aliases(), registry.listed()
    promotions = {
        entry.version: sorted(
            (Promotion.model_validate_json(v) for k, v in entry.tags.items() if k.startswith(PROMOTION_TAG)),
            key=lambda promotion: promotion.at,
        )
        for entry in listed
    }
    # MLflow's own tools move the alias without a record, and a crash can leave the gate's record without the alias.
    served = {promotion.replaced for some in promotions.values() for promotion in some} | {aliases.get(CHAMPION)}
    served |= {
        entry.version
        for entry in listed
        for promotion in promotions[entry.version]
        if promotion.action != "passed" or entry.tags.get(ANNOUNCED_TAG) == "yes"
    }
    return {
        entry.version: VersionStatus(
            version=entry.version,
            name=name_of(entry.version, entry.tags.get(KEY_TAG, "")),
            aliases=sorted(alias for alias, version in aliases.items() if version == entry.version),
            created=entry.created,
            model_id=entry.tags.get("model_id"),
            data_version=entry.tags.get("data_version"),
            concept_version=entry.tags.get("concept_version"),
            gate=Ruling.model_validate_json(entry.tags[_RULING_TAG]) if _RULING_TAG in entry.tags else None,
            announced=entry.tags.get(ANNOUNCED_TAG) == "yes",
            promotions=promotions[entry.version],
            has_served=entry.version in served,
            edit=EditCommand.model_validate_json(entry.tags[EDIT_TAG]) if EDIT_TAG in entry.tags else None,
        )
        for entry in listed
    }
