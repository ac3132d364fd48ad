"""Which column of a table of images is which."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cbmflow import limits
from cbmflow.data.listing import whole_number
from cbmflow.data.readers.table_splits import split_column
from cbmflow.data.readers.text_lists import NAMES_AN_IMAGE, read_list
from cbmflow.data.sheets import TEXT_LISTS, Row, Sheet, key, read_sheet, tidied, under
from cbmflow.errors import Remedy, UnclearData, UserError
from cbmflow.params import DataParams
from cbmflow.prose import quoted

# For each role, its setting under `data`, and the names that it goes by. The first wins over the others.
USUAL_NAMES = {
    "image": (
        *("path", "paths", "filepath", "imagepath", "imgpath", "relativepath", "file", "files", "filename"),
        *("image", "images", "img", "imagefile", "imagename", "imageid", "photo", "picture"),
    ),
    "label": ("label", "labels", "labelname", "class", "classes", "classname", "category", "target"),
    "group": ("group", "groups", "groupid"),
    "split": ("split",),
}
_LAST_LABEL_NAMES = ("categoryname", "classid", "labelid", "categoryid")
"""These count where a table has none of the others."""
LIKELY_LABELS = ("y", "dx", "diagnosis", "choice", "groundtruth", "gt")
_POSSIBLE_LABELS = (*LIKELY_LABELS, "species", "breed", "tags", "type", "level", "grade")
"""These only come first among the columns that the user is asked about."""
_FLAGS = {"1": True, "true": True, "0": False, "false": False, "": False}
_MOST_FLAGS = 0.8
_ROWS_TRIED, _OFFERED = 20, 3

IsImage = Callable[[str], bool]
"""Whether a cell names an image that is there."""


class NoTable(UserError):
    """The file has no column of images, and so is about something else."""


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[Row]
    roles: dict[str, int]
    """The place of the `image` column, and of `label`, `group` and `split` if it has them."""
    one_hot: tuple[int, ...] = ()
    """The places of the columns that its labels were made from."""

    def cell(self, cells: list[str], role: str) -> str:
        return cells[self.roles[role]] if role in self.roles else ""

    def column(self, role: str) -> list[str]:
        return [self.cell(cells, role) for _, cells in self.rows]

    def further(self) -> dict[str, int]:
        """The named columns that say something else of an image."""
        taken = {place for role, place in self.roles.items() if role != "group"}.union(self.one_hot)
        found: dict[str, int] = {}
        for place, name in enumerate(map(tidied, self.header)):
            if name and place not in taken:
                found[f"{name} ({place + 1})" if name in found else name] = place
        return dict(sorted(found.items()))

    def with_labels(self, labels: Sequence[str]) -> "Table":
        """In a column of their own, in the place of any that it has."""
        place = self.roles.get("label", len(self.header))
        rows = [
            (number, [*cells[:place], label, *cells[place + 1 :]])
            for (number, cells), label in zip(self.rows, labels, strict=True)
        ]
        header = self.header if "label" in self.roles else [*self.header, ""]
        return replace(self, header=header, rows=rows, roles=self.roles | {"label": place})


def read_table(path: Path, params: DataParams, training: bool, is_image: IsImage) -> Table:
    """It may lack labels. Outside `training`, a column that a setting names may be absent."""
    sheet = _sheet(path, params, is_image)
    assert sheet.header
    if not (named := _places(sheet.header, "image", params, training)) and training and params.image:
        raise NoTable(str(_no_single_column(path, sheet.header, "image", [], params)))
    roles = {"image": _image_column(path, sheet, named, params, is_image)}
    for role in ("label", "group", "split"):
        places = [at for at in _places(sheet.header, role, params, training) if at not in roles.values()]
        if len(places) == 1:
            roles[role] = places[0]
        elif role != "label" and training and (places or getattr(params, role) not in (None, "none")):
            raise _no_single_column(path, sheet.header, role, places, params)
    is_unsplit = training and "split" not in roles and not params.split
    if is_unsplit and (place := split_column(path, sheet, set(roles.values()))) is not None:
        roles["split"] = place
    table = Table(path, sheet.header, sheet.rows, roles)
    is_open = "label" not in roles and not _places(sheet.header, "label", params, training)
    return _with_one_hot_labels(table) if is_open and not (training and params.label) else table


def _sheet(path: Path, params: DataParams, is_image: IsImage) -> Sheet:
    """With a header, which is found by its names, or else as the row above the first image."""
    known = [{*USUAL_NAMES[role], key(getattr(params, role) or role)} for role in ("image", "label")]

    def score(cells: list[str]) -> int:
        return 0 if NAMES_AN_IMAGE.search(" ".join(cells)) else sum(not k.isdisjoint(map(key, cells)) for k in known)

    is_text = path.suffix.lower() in TEXT_LISTS
    try:
        sheet = read_sheet(path, score, limits.TABLE_BYTES)
    except UserError:
        if is_text and (listed := read_list(path, is_image)):  # its quotes and commas need not follow CSV's rules
            return listed
        raise
    if sheet.header and not (is_text and len(sheet.header) == 1):
        return sheet
    if not sheet.header:
        rows = [cells for _, cells in sheet.rows[: 3 * _ROWS_TRIED]]
        first = next((at for at, cells in enumerate(rows) if any(map(is_image, cells))), 0)
        width = max((at + 1 for cells in rows[first:] for at, cell in enumerate(cells) if cell), default=0)
        above = rows[first - 1] if first else []
        if sum(map(bool, above)) >= max(2, width - 1) and not NAMES_AN_IMAGE.search(" ".join(above)):
            return under(path, above, sheet.rows[first:])
        if not is_text and rows and width <= 2 and is_image(rows[first][0]):
            return under(path, ["path", "label"][:width], sheet.rows[first:])
    if is_text and (listed := read_list(path, is_image)):
        return listed
    first_row = f"Its first row is: {', '.join(sheet.rows[0][1]):.200}" if sheet.rows else "It is empty"
    raise NoTable(
        f"{path} has no header with the columns 'path' and 'label'. {first_row}. Add that header, or name your columns "
        "with --set data.image=NAME --set data.label=NAME."
    )


def _places(header: list[str], role: str, params: DataParams, training: bool) -> list[int]:
    """Of the columns whose name fits the role."""
    names, chosen = list(map(key, header)), getattr(params, role)
    if chosen and ((places := [at for at, name in enumerate(names) if name == key(chosen)]) or training):
        return places
    reserved = {key(name) for other in USUAL_NAMES if (name := getattr(params, other))}
    usual = USUAL_NAMES[role]
    for fitting in (usual[:1], usual, *([name] for name in _LAST_LABEL_NAMES if role == "label")):
        if places := [at for at, name in enumerate(names) if name in fitting and name not in reserved]:
            return places
    return []


def _image_column(path: Path, sheet: Sheet, named: list[int], params: DataParams, is_image: IsImage) -> int:
    """Where the names leave it open, the column whose cells lead to images."""
    assert sheet.header
    if len(named) == 1:
        return named[0]
    tried = [cells for _, cells in sheet.rows[:: max(1, len(sheet.rows) // _ROWS_TRIED)]]

    def fit(at: int) -> tuple[bool, bool, bool, int]:
        """Numbers may only happen to be the names of files."""
        found = [cells[at] for cells in tried if is_image(cells[at])]
        is_whole, is_text = any(map(NAMES_AN_IMAGE.search, found)), not all(map(str.isdecimal, found))
        return len(found) > len(tried) / 2 and len(set(found)) > len(found) / 3, is_whole, is_text, len(set(found))

    fits = {at: fit(at) for at in named or [at for at, name in enumerate(sheet.header) if _may_hold_images(name)]}
    best = [at for at in fits if fits[at][0] and fits[at] == max(fits.values())]
    if len(best) == 1:
        return best[0]
    problem = _no_single_column(path, sheet.header, "image", best or named, params)
    raise problem if best or named else NoTable(str(problem))


def _may_hold_images(name: str) -> bool:
    return bool(name) and key(name) not in USUAL_NAMES["label"]


def _no_single_column(path: Path, header: list[str], role: str, places: list[int], params: DataParams) -> UnclearData:
    if not places:
        return UnclearData(
            f"{path} has no column '{getattr(params, role) or USUAL_NAMES[role][0]}'. Choose among "
            f"{', '.join(filter(None, header)):.300} with --set data.{role}=NAME."
        )
    names = [header[at] for at in places]
    cause = f"In {path}, the columns '{names[0]}' and '{names[1]}' could both hold the {role}."
    if key(names[0]) == key(names[1]):
        return UnclearData(f"{cause} Rename one.")
    return UnclearData(cause, *(Remedy(f"it is '{name}'", {role: name}) for name in names[:_OFFERED]))


def _flag(cell: str) -> bool | None:
    number = whole_number(cell)
    return _FLAGS.get(cell.lower() if number is None else str(number))


def _flag_columns(table: Table) -> list[int]:
    def is_flags(at: int) -> bool:
        """A slip or a row of totals must not make a class vanish."""
        values = Counter(cells[at] for _, cells in table.rows if cells[at])
        return sum(count for value, count in values.items() if _flag(value) is not None) > _MOST_FLAGS * values.total()

    return sorted(filter(is_flags, set(table.further().values()) - set(table.roles.values())))


def _marked(table: Table, places: Sequence[int]) -> list[list[str]]:
    """For each row, the names of those columns that hold a 1."""
    return [[table.header[at] for at in places if _flag(cells[at])] for _, cells in table.rows]


def _with_one_hot_labels(table: Table) -> Table:
    """If it has a column for each class, and no row marks two."""
    if len(places := _flag_columns(table)) < 2 or any(key(name) in _POSSIBLE_LABELS for name in class_columns(table)):
        return table
    marked = _marked(table, places)
    if any(len(names) > 1 for names in marked) or sum(map(bool, marked)) <= len(marked) / 2:
        return table
    return replace(table.with_labels(["".join(names) for names in marked]), one_hot=tuple(places))


def class_columns(table: Table) -> dict[str, list[str]]:
    """The further columns whose values repeat as classes do, the likeliest first, each with its values."""
    values = {
        table.header[at]: sorted({cells[at] for _, cells in table.rows} - {""}) for at in table.further().values()
    }
    fitting = [name for name in values if 1 < len(values[name]) <= len(table.rows) / 2]

    def rank(name: str) -> tuple[bool, bool, bool]:
        is_hinted = key(name) in _POSSIBLE_LABELS or re.search("label|class|categor", key(name))
        return not is_hinted, key(name).endswith("id"), not any(map(str.isalpha, values[name][0]))

    return {name: values[name] for name in sorted(fitting, key=rank)}


def label_question(table: Table, params: DataParams, training: bool = True) -> UnclearData | None:
    """Why it has no labels. Outside `training`, that matters only if several columns could hold them."""
    places = _places(table.header, "label", params, training)
    if len(places) > 1:
        return _no_single_column(table.path, table.header, "label", places, params)
    if not training:
        return None
    columns, flags = class_columns(table), _flag_columns(table)
    cause = _no_single_column(table.path, table.header, "label", [], params).cause
    if len(table.header) == 1:
        cause = f"{table.path} lists images, but no labels. Write a label after each, or give the folder of the data."
    elif not params.label and set(columns) <= {table.header[at] for at in flags}:
        marked = zip(table.rows, _marked(table, flags), strict=True)
        for (number, _), names in (pair for pair in marked if len(pair[1]) > 1):
            cause = (
                f"Row {number} of {table.path} holds several labels: {quoted(names)}. A model gives each image one "
                "class, so keep one 1 in each row, or train on one column."
            )
            break
    likeliest = list(columns.items())[:_OFFERED]
    return UnclearData(
        cause,
        *(Remedy(f"'{name}' holds the classes ({quoted(values)})", {"label": name}) for name, values in likeliest),
    )
