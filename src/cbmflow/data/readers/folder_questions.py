"""What the user is asked about folders that may or may not be classes."""

from collections.abc import Collection, Iterator, Sequence

from cbmflow.data import vocabulary
from cbmflow.data.readers import repeats
from cbmflow.data.readers.base import DataSource
from cbmflow.data.readers.file_names import classes_in_names
from cbmflow.data.readers.tree import Folder
from cbmflow.errors import Remedy, UnclearData
from cbmflow.params import DataParams
from cbmflow.prose import quoted

_LAYOUT = "Put each class's images in a folder named after the class, as in photos/daisy/1.jpg."
_AS_WRITTEN, _ONE_LEVEL_DOWN = {"literal": "true"}, {"classes_from": "subfolders"}
_ALL_CLASSES = Remedy("they are all classes", _AS_WRITTEN)
_OFFERED = 3


def names_of(folders: Sequence[Folder]) -> str:
    return quoted([folder.name for folder in folders])


def _leaving_out(folders: Sequence[Folder], params: DataParams) -> Remedy:
    names = filter(None, (params.ignore, *(folder.name for folder in folders)))
    return Remedy(f"{names_of(folders)} can be left out", {"ignore": ",".join(names)})


def _as_split(folders: Sequence[Folder], split: str, params: DataParams) -> Remedy:
    pairs = filter(None, (params.split_names, *(f"{folder.name}:{split}" for folder in folders)))
    return Remedy(f"{names_of(folders)} can serve as the {split} split", {"split_names": ",".join(pairs)})


def no_classes(cause: str, tree: Folder, source: DataSource, may_be_classes: bool = True) -> UnclearData:
    remedies = [Remedy("they are the classes after all", _AS_WRITTEN)] if may_be_classes else []
    if labels := classes_in_names(tree, source):
        by_names = Remedy(f"the classes are {quoted(labels)}", {"classes_from": "filenames"})
        return UnclearData(f"{cause} The classes seem to be in the file names.", by_names, *remedies)
    return UnclearData(f"{cause} {_LAYOUT}", *remedies)


def no_train(parent: Folder, splits: Sequence[Folder], params: DataParams) -> UnclearData:
    return UnclearData(
        f"{parent.path} has {names_of(splits)} but no train folder. Add one, with a folder per class.",
        _as_split(splits[:1], "train", params),
    )


def mixed(
    parent: Folder, splits: dict[str, str], others: Sequence[Folder], taught: Collection[str], params: DataParams
) -> UnclearData:
    """`others` lie beside the `splits`, whose train has the classes `taught`."""
    remedies = [_leaving_out(others, params)]
    if "train" not in splits.values() and len(others) == 1 and others[0].inner:
        remedies = [_as_split(others, "train", params), _ALL_CLASSES]
    elif not any(folder.inner.keys().isdisjoint(taught) for folder in others):
        lacking = next((split for split in ("test", "val") if split not in splits.values()), None)
        remedies.insert(0 if lacking else 1, _as_split(others, lacking or "train", params))
    elif len(splits) == 1:
        remedies.insert(0, _ALL_CLASSES)
    return UnclearData(f"{parent.path} mixes split folders ({', '.join(splits)}) with {names_of(others)}.", *remedies)


def other_data_inside(parent: Folder, inner: Folder, params: DataParams) -> UnclearData:
    return UnclearData(
        f"{inner.path} holds {quoted(list(inner.inner))}, as {parent.path} does, but not the same files.",
        _leaving_out([inner], params),
        Remedy(f"only '{inner.name}' is the data", data=inner.path),
        Remedy(f"'{inner.name}' is a class", _AS_WRITTEN),
    )


def gathered_copies(folder: Folder, params: DataParams) -> UnclearData:
    return UnclearData(
        f"The files in {folder.path} are named after those in the folders beside it, so it looks like a copy of them, "
        "not like a class.",
        _leaving_out([folder], params),
        Remedy(f"'{folder.name}' is a class", _AS_WRITTEN),
    )


def data_set_among_classes(parent: Folder, containers: Sequence[Folder], others: Sequence[Folder]) -> UnclearData:
    return UnclearData(
        f"In {parent.path}, '{containers[0].name}' holds {quoted(list(containers[0].inner))}, so it looks like a whole "
        f"data set, not a class beside {names_of(others)}.",
        *(Remedy(f"'{folder.name}' is the data", data=folder.path) for folder in containers[:_OFFERED]),
        _ALL_CLASSES,
    )


def check_alike(
    parent: Folder, folders: Sequence[Folder], shared: list[str], params: DataParams, in_a_split: bool
) -> Iterator[str]:
    """Each holds the `shared` folders. Give notes if they can be classes all the same, and otherwise ask."""
    cause = f"In {parent.path}, each of {names_of(folders)} holds the same folders, {quoted(shared)}."
    if vocabulary.of_one_data_set(shared, params.own_splits):
        if any(len(folder.inner[name].inner) > 1 for folder in folders for name in shared):
            raise _versions(cause, folders, params, in_a_split)
    elif repeats.are_renditions(folders, shared):
        raise _versions(cause, folders, params, in_a_split)
    elif vocabulary.are_parts(shared) or all(map(str.isdecimal, shared)):
        return
    elif all(map(vocabulary.is_rendition, shared)):
        yield f"Every class has {quoted(shared)}. If those hold the same photos, name all but one in data.ignore."
    elif all(folder.name.isdecimal() for folder in folders):
        raise UnclearData(cause, Remedy(f"the classes are {quoted(shared)}", _ONE_LEVEL_DOWN), _ALL_CLASSES)
    elif len(folders) == 2 and len(others := [f for f in folders if not vocabulary.is_split_word(f.name)]) == 1:
        splits = vocabulary.splits_of([folder.name for folder in folders if folder not in others], {})
        raise mixed(parent, splits, others, (), params)
    else:
        yield f"Every class has {quoted(shared)}. If those are the classes, use --set data.classes_from=subfolders."


def _versions(cause: str, folders: Sequence[Folder], params: DataParams, in_a_split: bool) -> UnclearData:
    def choice(folder: Folder) -> Remedy:
        if in_a_split:
            return _leaving_out([other for other in folders if other is not folder], params)
        return Remedy(f"'{folder.name}' is the one to train on", data=folder.path)

    likeliest = sorted(folders, key=lambda folder: (not vocabulary.is_original(folder.name), -len(folder.all_files)))
    return UnclearData(
        f"{cause} So they look like versions of one data set, not like classes.",
        *map(choice, likeliest[:_OFFERED]),
        Remedy("they hold different photos, to be pooled", _ONE_LEVEL_DOWN),
        _ALL_CLASSES,
    )
