"""Make the corrections, and say what came of every edit in one model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cbmflow.audit.reliance import Reliance
from cbmflow.concepts.filters import Fate
from cbmflow.concepts.pool import RENAMED
from cbmflow.editing.bans import NuisanceSample
from cbmflow.edits import Edit, EditStatus, current_name, in_force
from cbmflow.method import editing
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.prose import counted, quoted

_SUGGESTED = 3
_LEAST_GROUP = 10
Result = tuple[str, str]
"""A status, and the detail."""


@dataclass(frozen=True)
class BanEvidence:
    """What the bans did to a model. `weights` and `removed` are by each ban's key."""

    barred: dict[str, list[str]]
    removed: dict[str, list[str]]
    weights: dict[str, np.ndarray]
    nuisances: list[tuple[NuisanceSample, bool]]
    """Each with whether it was erased."""
    before_erasing: Bottleneck
    features: np.ndarray
    validation: dict[str, tuple[np.ndarray, np.ndarray]]
    """If backgrounds are banned: features and class numbers, by the kind of backgrounds that the images are on."""

    def nuisances_of(self, edit: Edit) -> list[tuple[NuisanceSample, bool]]:
        return [(sample, erased) for sample, erased in self.nuisances if edit.bans(sample.label, sample.kind)]


def apply(
    edits: Sequence[Edit],
    model: Bottleneck,
    fates: Sequence[Fate],
    images: Mapping[str, np.ndarray],
    bans: BanEvidence | None,
) -> list[EditStatus]:
    """The corrections change `model`. `images` has the features of their images, by content hash."""
    fate_of, corrections = {fate.concept: fate for fate in fates}, in_force(edits, "correct")
    results: dict[int, Result] = {}

    def as_now_named(edit: Edit) -> Edit:
        return edit.model_copy(update={"concept": current_name(edit.concept, edits, model.concepts)})

    for edit in map(as_now_named, corrections):
        barred = bans.barred if bans else {}
        results[edit.id] = _correct(edit, model, images.get(str(edit.sha256)), fate_of.get(edit.concept), barred)
    for edit in corrections:
        status, detail = results[edit.id]
        if status != "stale" and (now := model.decide(images[str(edit.sha256)])[0].nearest) != edit.label:
            results[edit.id] = "stale", f"After a later correction, the model calls the image '{now}'. {detail}"
    statuses = []
    for edit in edits:
        erased = []
        if edit.kind in ("add", "pin"):
            results[edit.id] = _addition(model, fate_of[as_now_named(edit).concept])
        elif edit.kind == "rename":
            results[edit.id] = _renaming(edit, model, fate_of)
        elif "background" in edit.shortcuts and bans:
            results[edit.id], erased = _background_ban(bans, model), [("", "background")]
        elif edit.kind == "ban" and bans:
            results[edit.id] = _ban(edit, bans, model, fate_of.get(edit.concept))
            erased = [(sample.label, sample.kind) for sample, was_erased in bans.nuisances_of(edit) if was_erased]
        status, detail = results[edit.id]
        fields = {"id": edit.id, "what": str(edit), "status": status, "detail": detail, "spent": edit.spent}
        statuses.append(EditStatus.model_validate(fields | {"erased": erased}))
    return statuses


def _why_dropped(fate: Fate | None) -> str:
    if not fate:
        return "It is no longer in the pool of concepts."
    return f"It is dropped as {fate.reason}."


def _use(model: Bottleneck, concept: str) -> str:
    users = [model.classes[k] for k in np.flatnonzero(model.head()[0][:, model.concepts.index(concept)])]
    return f"It is in the rule of {quoted(users)}" if users else "No class's rule uses it"


def _renaming(edit: Edit, model: Bottleneck, fate_of: Mapping[str, Fate]) -> Result:
    if not (fate := fate_of.get(str(edit.name))) or RENAMED not in fate.sources:
        return "stale", _why_dropped(fate_of.get(edit.concept))
    if not fate.kept:
        return "stale" if fate.dropped_by == "answers" else "applied", f"The new name is {fate.reason}."
    evidence = f"confirmed: {fate.truth}" if fate.evidence == "confirmed" else fate.evidence
    return "applied", f"{_use(model, fate.concept)}. The new name is {evidence}."


def _addition(model: Bottleneck, fate: Fate) -> Result:
    if not fate.kept:
        hint = "" if fate.dropped_by == "ban" else " A pinned concept passes every filter."
        return "stale", _why_dropped(fate) + hint
    doubt = f" Its name is unsupported: {fate.doubt}." if fate.doubt else ""
    return "applied", f"{_use(model, fate.concept)}. Its agreement with CLIP is {fate.score:.2f}.{doubt}"


def _turned(tried: Reliance) -> str:
    return f"{tried.flipped} of {tried.images} (log-odds {tried.raised:+.1f})"


def _nuisance(sample: NuisanceSample, erased: bool, before: Bottleneck, model: Bottleneck) -> str:
    what = f"a copy of its {sample.kind}" if sample.copied else "made-up text"
    text = (
        f"With only names banned, {what} turned other images into '{sample.label}': {_turned(sample.reliance(before))}."
    )
    if erased:
        text += f" With its directions erased from the features too, that is {_turned(sample.reliance(model))}."
    if not sample.copied:
        text += " The real watermark has no fixed place to be copied from, so the model may still rely on it."
    return text


def _background_ban(bans: BanEvidence, model: Bottleneck) -> Result:
    def figures(which: Bottleneck) -> tuple[dict[str, float], str]:
        overall, groups = {}, {}
        for where, (features, labels) in bans.validation.items():
            right = which.logits(features).argmax(axis=1) == labels
            overall[where] = float(right.mean())
            for k in np.flatnonzero(np.bincount(labels) >= min(_LEAST_GROUP, np.bincount(labels).max())):
                groups[f"'{which.classes[k]}' on {where} backgrounds"] = float(right[labels == k].mean())
        worst = min(groups, key=groups.__getitem__)
        return overall, f"{groups[worst]:.0%} ({worst})"

    (was, was_worst), (now, now_worst) = figures(bans.before_erasing), figures(model)
    return "applied", (
        f"Backgrounds are erased from the concepts. On validation images with random backgrounds, accuracy goes from "
        f"{was['random']:.0%} to {now['random']:.0%}. The worst group's goes from {was_worst} to {now_worst}."
    )


def _ban(edit: Edit, bans: BanEvidence, model: Bottleneck, fate: Fate | None) -> Result:
    if edit.label and edit.label not in model.classes:
        return "stale", f"The data no longer has the class '{edit.label}'."
    removed, nuisances, parts = bans.removed[edit.key], bans.nuisances_of(edit), []
    if not (removed or nuisances or edit.erase):
        if edit.shortcuts:
            return "unneeded", "No concept has that name, and the audit finds no such shortcut in this data."
        return "unneeded" if fate else "stale", f"{_why_dropped(fate)} No kept concept stands in for it."
    if edit.concept in removed:
        parts.append("It is out of that class's rule." if edit.label else "It is removed.")
    if others := [name for name in removed if name != edit.concept]:
        parts.append(f"Removed as {counted(len(others), 'stand-in', 'stand-ins')}: {quoted(others)}.")
    parts += [_nuisance(sample, erased, bans.before_erasing, model) for sample, erased in nuisances]
    if not nuisances:
        coef = model.head()[0]
        used = (coef[[model.classes.index(edit.label)]] if edit.label else coef).any(axis=0)
        share = editing.carried(model.transform(bans.features)[:, used], bans.features @ bans.weights[edit.key])
        where = "in that rule" if edit.label else "in use"
        parts.append(f"Together, the concepts {where} predict {share:.0%} of its variance.")
    return "applied", " ".join(parts)


def _correct(
    edit: Edit, model: Bottleneck, features: np.ndarray | None, fate: Fate | None, barred: dict[str, list[str]]
) -> Result:
    """Changes `model`, if the correction can be made."""
    if edit.label not in model.classes:
        return "stale", f"The data no longer has the class '{edit.label}'."
    if features is None:
        return "stale", "Its image is missing from edit-images. Fetch it with: dvc pull"
    (coef, intercept), z = model.head(), model.transform(features)[0].astype(float)
    logits, label = coef @ model.counted(z) + intercept, model.classes.index(edit.label)
    predicted = model.classes[logits.argmax()]
    if predicted == edit.label:
        return "unneeded", f"The model already calls the image '{edit.label}'."
    if edit.concept not in model.concepts:
        return "stale", f"The model lacks '{edit.concept}'. {_why_dropped(fate)}"
    if banned := [name for name in (edit.label, predicted) if edit.concept in barred.get(name, [])]:
        return "stale", f"'{edit.concept}' is banned for '{banned[0]}'."
    concept = model.concepts.index(edit.concept)
    if abs(model.counted(z)[concept]) < editing.LEAST_ACTIVATION:
        strongest = [model.concepts[j] for j in np.argsort(-z)[:_SUGGESTED] if z[j] >= editing.LEAST_ACTIVATION]
        return "stale", (
            f"'{edit.concept}' is barely active in the image ({z[concept]:+.2f} standard deviations; it takes "
            f"{editing.LEAST_ACTIVATION}), so its weights would have to change too much."
            + (f" The most active there: {quoted(strongest)}." if strongest else "")
        )
    if (third := editing.third_class(logits, label)) is not None:
        return "stale", (
            f"It would lift '{edit.label}' over '{predicted}', but a third class, '{model.classes[third]}', would "
            "still win, whatever the concept."
        )
    made = editing.correction(z, logits, label, concept)
    model.coef[:] = made.applied(coef)
    return "applied", (
        f"The concept is at {z[concept]:+.2f} in the image. Its weight moves by {made.change:+.2f} for '{edit.label}', "
        f"and by {-made.change:+.2f} for '{predicted}'."
    )
