"""Shortcuts: nuisances that single out one class, and whether the model falls for them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence
from cbmflow.audit.findings import Finding, Severity
from cbmflow.audit.nuisance_search import (
    LEAST_IMAGES,
    LEAST_WATCHED,
    Nuisance,
    by_class_of,
    find_nuisances,
    open_small,
)
from cbmflow.audit.nuisances import with_text
from cbmflow.audit.outlines import Outline
from cbmflow.audit.reliance import Reliance, reliance
from cbmflow.data.dataset import Item
from cbmflow.prose import quoted

_TRIED = 32
_SHOWN = 6
_LEAST_SIDE = 64
"""In a smaller picture the subject fills the frame, so its own colour or blur cannot be told from the photo's."""
_BANNED_AS = {"watermark": "watermark", "mark": "logo", "border": "border", "cast": "'colour cast'"}
_OF_THE_WHOLE = ("cast", "dark", "blur", "size")
_MAYBE_NATURAL = ("mark", *_OF_THE_WHOLE)
"""These may be what the class really looks like."""


@dataclass(frozen=True)
class Shortcut:
    label: str
    kind: str
    """watermark, mark (one that CLIP does not take for a watermark), border, cast, dark, blur or size."""
    what: str
    share: float
    others: float
    """The share of the other classes' images that have it."""
    images: int
    examples: list[Item]
    reliance: Reliance
    severity: Severity
    """Only info, unless the model is shown to rely on it."""
    erased: bool = False
    """Whether an edit has made the model blind to it, and the test of reliance bears that out."""
    copied: bool = True
    """If not, made-up text stood in for it."""
    outlines: list[Outline] = field(default_factory=list)
    """Where it is in each example, if it has a place."""


@dataclass(frozen=True)
class ShortcutSearch:
    found: list[Shortcut]
    unchecked: list[str]
    """The classes with too few images."""
    unwatched: list[str]
    """Further ones, of which the teacher has seen too few to look for a watermark that moves."""


def _severity(nuisance: Nuisance, tried: Reliance, new: bool, is_tiny: bool) -> Severity:
    if not (tried.flips if nuisance.kind == "dark" else tried.sways) or (is_tiny and nuisance.kind in _OF_THE_WHOLE):
        return "info"
    # On most of a class, it is in the test images too, so no figure shows how the model does without it.
    is_grave = tried.flips or (nuisance.share >= 0.5 and not new)
    return "critical" if is_grave and nuisance.kind not in _MAYBE_NATURAL else "warning"


def find_shortcuts(
    items: Sequence[Item],
    open_image: Callable[[Item], Image.Image],
    watermark_scores: Mapping[str, float],
    classes: Sequence[str],
    logits: Callable[[list[Image.Image]], np.ndarray],
    new: bool,
    erased: Collection[tuple[str, str]] = (),
    found_clean: Path | None = None,
) -> ShortcutSearch:
    """`items` trained the model unless they are `new`. `erased` are the classes and kinds that an edit has treated."""
    by_class = by_class_of(items)
    unchecked = [label for label in classes if len(by_class.get(label, [])) < LEAST_IMAGES or len(by_class) < 2]

    def judged(nuisance: Nuisance) -> Shortcut:
        plain = [open_image(item) for item in [item for item in items if item.label != nuisance.label][:_TRIED]]
        plant = nuisance.plant or partial(with_text, rng=np.random.default_rng(1))
        tried = reliance(logits(plain), logits(list(map(plant, plain))), classes.index(nuisance.label))
        severity = _severity(nuisance, tried, new, all(min(image.size) < _LEAST_SIDE for image in plain))
        is_treated, examples = (nuisance.label, nuisance.kind) in erased, nuisance.carriers[:_SHOWN]
        if is_treated and not nuisance.plant and not new:  # made-up text cannot show that the real thing is ignored
            severity = "critical"
        elif is_treated and severity == "critical" and not tried.flips:
            severity = "warning"
        return Shortcut(
            nuisance.label,
            nuisance.kind,
            nuisance.what,
            nuisance.share,
            nuisance.others,
            nuisance.images,
            examples,
            tried,
            severity,
            erased=is_treated and severity != "critical",
            copied=bool(nuisance.plant),
            outlines=[nuisance.place(open_image(item)) for item in examples] if nuisance.place else [],
        )

    watched = {label: sum(item.sha256 in watermark_scores for item in members) for label, members in by_class.items()}
    unwatched = [label for label in classes if label not in unchecked and watched[label] < LEAST_WATCHED]
    nuisances = find_nuisances(items, open_image, watermark_scores, found_clean)
    return ShortcutSearch(list(map(judged, nuisances)), unchecked, unwatched)


def _next_step(kind: str, severity: Severity, erased: bool, new: bool) -> str:
    if severity == "info":
        return "Nothing needs doing, unless the examples show something that is no part of the class."
    step = "Remove it from the images, or add images of the class without it, and train again."
    if kind in _BANNED_AS and not erased:
        step += f" Failing that, use: cbmflow edit --ban {_BANNED_AS[kind]}"
    if new:
        step = "Remove it before these images are used to judge a model, or to train one."
    if kind in _MAYBE_NATURAL:
        return f"See the examples in the report. If it is no part of what the class looks like: {step.lower()}"
    return step


def findings(check: ShortcutSearch, new: bool) -> Iterator[Finding]:
    alike = defaultdict(list)
    for shortcut in check.found:
        alike[shortcut.kind, shortcut.severity, shortcut.erased].append(shortcut)
    for (kind, severity, erased), group in alike.items():
        first, *more = sorted(group, key=lambda shortcut: shortcut.others - shortcut.share)
        message = (
            f"{first.share:.0%} of the images of '{first.label}' have {first.what}, against {first.others:.0%} of the "
            "others. "
        )
        tried, put = first.reliance, "Copied onto" if first.copied else "That is CLIP's judgement. As made-up text on"
        message += (
            f"{put} {tried.images} images of other classes, it made the model call {tried.flipped} of them "
            f"'{first.label}', and multiplied the odds of that class by {np.exp(tried.raised):,.1f}."
        )
        if severity == "info":
            message += " That does not show the model relying on anything but the class's own look."
        else:
            message += " The accuracy for that class may not hold on images without it."
        if more:
            message += f" The same kind of thing sets apart {quoted([shortcut.label for shortcut in more])}."
        if erased:
            message += " An edit has made the concepts blind to a copy of it."
        labels = [shortcut.label for shortcut in (first, *more)]
        yield Finding("shortcut", severity, message, _next_step(kind, severity, erased, new), labels)


class ShortcutCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        erased = [pair for status in evidence.model.edit_statuses for pair in status.erased]
        open_image = partial(open_small, evidence.image_file, evidence.dataset.bit_depth)
        scores = evidence.watermark_scores
        found = find_shortcuts(
            evidence.searched,
            open_image,
            scores,
            evidence.classes,
            evidence.logits_of,
            evidence.new,
            erased,
            evidence.found_clean,
        )
        result = CheckResult(findings(found, evidence.new), data={"shortcuts": found})
        if found.unchecked:
            result.not_checked.append(
                f"Shortcuts in {quoted(found.unchecked)}: that takes {LEAST_IMAGES} images of a class, and other "
                "classes to compare with."
            )
        if found.unwatched:
            result.not_checked.append(
                f"Watermarks with no fixed place in {quoted(found.unwatched)}: the teacher has seen too few of "
                "their images."
            )
        return result
