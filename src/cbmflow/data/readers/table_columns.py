"""Which column of a table of images is which."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from cbmflow import limits
from cbmflow.data.listing import SPLIT_NAMES
from cbmflow.data.sheets import Row, Sheet, key, read_sheet, tidied
from cbmflow.errors import UserError
from cbmflow.params import DataParams

# For each role, its setting under `data`, and the names that it goes by. The first wins over the others.
_NAMES = {
    "image": (
        *("path", "paths", "filepath", "imagepath", "imgpath", "relativepath", "file", "files", "filename"),
        *("image", "images", "img", "imagefile", "imagename", "imageid", "photo", "picture"),
    ),
    "label": ("label", "labels", "labelname", "class", "classes", "classname", "category", "target"),
    "group": ("group", "groups", "groupid"),
    "split": ("split",),
}


class NoTable(UserError):
    """The file lacks a column of paths or of labels, and so may be about something else."""


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[Row]
    roles: dict[str, int]
    """The place of the `image` column, and of `label`, `group` and `split` if it has them."""

    def cell(self, cells: list[str], role: str) -> str:
        return cells[self.roles[role]] if role in self.roles else ""

    def further(self) -> dict[str, int]:
        """The named columns that say something else of an image."""
        taken = {place for role, place in self.roles.items() if role != "group"}
        found: dict[str, int] = {}
        for place, name in enumerate(map(tidied, self.header)):
            if name and place not in taken:
                found[f"{name} ({place + 1})" if name in found else name] = place
        return dict(sorted(found.items()))


def read_table(path: Path, params: DataParams, training: bool) -> Table:
    """Outside `training`, any column but that of the paths may be absent."""
    chosen = {role: name for role in ("image", "label", "group") if (name := getattr(params, role))}
    wanted = {role: {key(chosen[role])} if role in chosen else set(names) for role, names in _NAMES.items()}
    known = [{*_NAMES[role], *wanted[role]} for role in ("image", "label")]
    sheet = read_sheet(path, lambda cells: sum(not k.isdisjoint(map(key, cells)) for k in known), limits.TABLE_BYTES)
    if not sheet.header:
        first = f"Its first row is: {', '.join(sheet.rows[0][1]):.200}" if sheet.rows else "It is empty"
        raise NoTable(
            f"{path} has no header with the columns 'path' and 'label'. {first}. Add that header, or name your columns "
            "with --set data.image=NAME --set data.label=NAME."
        )
    names, listed, roles = list(map(key, sheet.header)), f"{', '.join(filter(None, sheet.header)):.300}", {}
    reserved = set(map(key, chosen.values()))
    for role, usual in _NAMES.items():
        places = [at for at, name in enumerate(names) if name in wanted[role] - (set() if role in chosen else reserved)]
        if not training:
            places = places or [at for at, name in enumerate(names) if name in usual and name not in reserved]
        places = [at for at in places if names[at] == usual[0]] or places
        if len(places) > 1:
            fix = "Rename one" if names[places[0]] == names[places[1]] else f"Choose with --set data.{role}=NAME"
            both = " and ".join(f"'{sheet.header[at]}'" for at in places[:2])
            raise UserError(f"In {path}, the columns {both} could both hold the {role}. {fix}.")
        if places:
            roles[role] = places[0]
        elif role == "image" or (training and (role == "label" or role in chosen)):
            raise (NoTable if role != "group" else UserError)(
                f"{path} has no column '{chosen.get(role, usual[0])}'. Choose among {listed} with --set "
                f"data.{role}=NAME."
            )
    if training and "split" not in roles and (place := _split_column(path, sheet, set(roles.values()))) is not None:
        roles["split"] = place
    return Table(path, sheet.header, sheet.rows, roles)


def _split_column(path: Path, sheet: Sheet, taken: set[int]) -> int | None:
    """Under any other name it must not be passed over, or the user's test images would be trained on."""
    found = []
    for place, name in enumerate(sheet.header or []):
        if place in taken:
            continue
        splits = Counter(SPLIT_NAMES.get(cells[place].lower()) for _, cells in sheet.rows if cells[place])
        if (splits["train"] or splits["test"]) and splits[None] < splits.total() / 2:
            found.append(place)
        elif splits and key(name).removeprefix("is") in SPLIT_NAMES:
            raise UserError(
                f"The column '{name}' of {path} looks like a split. Write train, val or test in a column headed "
                "'split' or, if it is none, rename it."
            )
    if len(found) > 1:
        raise UserError(f"Several columns of {path} hold splits. Name the one to use 'split'.")
    return found[0] if found else None
