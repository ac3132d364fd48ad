"""What a run would train on, as a page and as text. It imports nothing slow."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cbmflow.data.decode import ImageSource, UnreadableImage
from cbmflow.data.listing import SPLITS, ListedImage
from cbmflow.data.survey import by_class, sources
from cbmflow.prose import counted
from cbmflow.report.rendering import environment, render
from cbmflow.report.thumbnails import thumbnail

_SIDE = 160
_PICTURES, _LEAST_A_CLASS, _MOST_A_CLASS = 48, 2, 6
_PATHS_ON_THE_PAGE, _CLASSES_IN_TEXT, _REASONS_IN_TEXT = 50, 40, 10


def _by_reason(skipped: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    """The commonest first. Rows that lack their file have one reason, whatever their numbers."""
    paths = defaultdict(list)
    for file in skipped:
        paths[file["reason"].partition(", in row ")[0]].append(file["path"])
    return dict(sorted(paths.items(), key=lambda entry: -len(entry[1])))


def _pictures(images: Sequence[ListedImage], bit_depth: int) -> dict[str, list[tuple[str, str | None]]]:
    """For each class, the paths and data URIs of a few images from all over it."""
    classes = by_class(images)
    count = min(max(_PICTURES // max(len(classes), 1), _LEAST_A_CLASS), _MOST_A_CLASS)
    chosen = {some[place * len(some) // count] for some in classes.values() for place in range(count)}

    def drawn(pair: tuple[ListedImage, ImageSource]) -> tuple[ListedImage, str | None]:
        try:
            return pair[0], thumbnail(pair[1], _SIDE, bit_depth, "jpeg")
        except UnreadableImage:
            return pair[0], None

    pictures = defaultdict(list)
    with ThreadPoolExecutor(4) as pool:
        for image, uri in pool.map(drawn, sources([image for image in images if image in chosen])):
            pictures[image.label].append((image.path, uri))
    return pictures


def inspection_page(name: str, facts: Mapping[str, Any], images: Sequence[ListedImage], bit_depth: int) -> bytes:
    """`facts` are the JSON of ``cbmflow inspect``. Pictures are chosen from the `images`."""
    return render(
        environment(),
        "inspection.html",
        "",
        name=name,
        facts=facts,
        splits=_splits_in_words(facts["given_splits"]),
        pictures=_pictures(images, bit_depth),
        left_out=_by_reason(facts["skipped"]),
        listed=_PATHS_ON_THE_PAGE,
        thumbnails={},
    )


def _splits_in_words(given: Mapping[str, int]) -> str:
    if not given:
        return "none given, so the run makes them"
    text = ", ".join(f"{count:,} {split}" for split, count in given.items())
    carved = [split for split in SPLITS if split not in given]
    return f"{text}; {' and '.join(carved)} will be carved from train" if carved else text


def class_lines(counts: Mapping[str, int], splits: Mapping[str, Mapping[str, int]] | None = None) -> Iterator[str]:
    """Each class with its count, and with its count in each of the `splits`."""
    yield f"{counted(sum(counts.values()), 'image', 'images')} in {len(counts):,} classes:"
    shown = list(counts)[:_CLASSES_IN_TEXT]
    digits = len(f"{max(counts.values()):,}")
    for label in shown:
        parts = ", ".join(f"{count:,} {split}" for split, count in (splits or {}).get(label, {}).items())
        yield f"  {counts[label]:>{digits},}  {label}" + (f" ({parts})" if parts else "")
    if len(counts) > len(shown):
        yield f"  and {len(counts) - len(shown):,} more"


def inspection_lines(facts: Mapping[str, Any]) -> Iterator[str]:
    yield from class_lines(facts["classes"], facts["class_splits"])
    yield ""
    yield f"Layout    {facts['layout']}"
    yield f"Splits    {_splits_in_words(facts['given_splits'])}"
    yield f"Pixels    {facts['bit_depth']} bits"
    if facts["concepts"]:
        yield f"Concepts  {len(facts['concepts']):,}, such as {', '.join(facts['concepts'][:3])}"
    for reason, paths in list(_by_reason(facts["skipped"]).items())[:_REASONS_IN_TEXT]:
        yield f"Left out  {counted(len(paths), 'file', 'files')}, such as {paths[0]}: {reason}"
    yield from (f"Note      {note}" for note in facts["notes"])
    yield f"Page      {facts['report']}"
