"""Add a person's concepts to the pool, make their corrections, and record what came of every edit."""

import numpy as np
import safetensors.numpy
from pydantic import BaseModel

from cbmflow.audit.findings import counted, quoted
from cbmflow.audit.shortcuts import Reliance
from cbmflow.concepts.filters import FILTERS, Fate, FilteredConcepts
from cbmflow.concepts.sources import PINNED, Concept, merged
from cbmflow.edits import Applied, Edit, in_force
from cbmflow.files import json_bytes
from cbmflow.method import editing
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.model import folder_files, read_folder
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.bans import Banned, Planted, sample
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.concepts import RawConcepts
from cbmflow.tasks.head import Stored, Trained, accuracy, labelled_rows, store_model
from cbmflow.tasks.ingest import Split

_SUGGESTED = 3

Result = tuple[str, str]
"""A status, and the detail."""


class Bans(BaseModel):
    banned: Banned
    planted: list[Planted]
    erased: list[Planted]
    named_only: Stored
    """The model before any erasure."""


def with_added(workspace: Workspace, raw: File, edits: list[Edit]) -> File:
    if not (added := in_force(edits, "add", "pin")):
        return raw
    pool = raw.read(workspace, RawConcepts)
    concepts = [*pool.concepts, *(Concept(e.concept, [PINNED if e.kind == "pin" else "added"]) for e in added)]
    dropped = {name: drop for name, drop in pool.dropped.items() if all(name != edit.concept for edit in added)}
    extended = pool.model_copy(update={"concepts": merged(concepts), "dropped": dropped})
    return File.store(workspace, "raw.json", json_bytes(extended))


def _why_dropped(fate: Fate | None) -> str:
    if not fate:
        return "It is no longer in the pool of concepts."
    return f"It is dropped as {FILTERS[str(fate.dropped_by)]}" + (f" ('{fate.like}')." if fate.like else ".")


def _addition(edit: Edit, model: Bottleneck, fate: Fate) -> Result:
    if not fate.kept:
        return "stale", _why_dropped(fate) + " A pinned concept passes every filter." * (fate.dropped_by != "ban")
    users = [model.classes[k] for k in np.flatnonzero(model.head()[0][:, model.concepts.index(edit.concept)])]
    use = f"It is in the rule of {quoted(users)}" if users else "No class's rule uses it"
    return "applied", f"{use}. Its agreement with CLIP is {fate.score:.2f}."


def _turned(tried: Reliance) -> str:
    return f"{tried.flipped} of {tried.images} (log-odds {tried.raised:+.1f})"


def _nuisance(workspace: Workspace, planted: Planted, bans: Bans, model: Bottleneck) -> str:
    before = planted.reliance(workspace, read_folder(workspace.root / bans.named_only.folder)[1])
    what = f"a copy of its {planted.kind}" if planted.copied else "made-up text"
    text = f"With only names banned, {what} turned other images into '{planted.label}': {_turned(before)}."
    if planted in bans.erased:
        after = planted.reliance(workspace, model)
        text += f" With its directions erased from the features too, that is {_turned(after)}."
    unsure = " The real watermark has no fixed place to be copied from, so the model may still rely on it."
    return text + unsure * (not planted.copied)


def _ban(
    workspace: Workspace, edit: Edit, bans: Bans, model: Bottleneck, fate: Fate | None, features: np.ndarray
) -> Result:
    if edit.label and edit.label not in model.classes:
        return "stale", f"The data no longer has the class '{edit.label}'."
    removed, planted = bans.banned.removed[edit.key], [each for each in bans.planted if each.is_banned_by(edit)]
    others = [name for name in removed if name != edit.concept]
    parts = ["It is out of that class's rule." if edit.label else "It is removed."] * (edit.concept in removed)
    if others:
        parts.append(f"Removed as {counted(len(others), 'stand-in', 'stand-ins')}: {quoted(others)}.")
    parts += [_nuisance(workspace, each, bans, model) for each in planted]
    if not (removed or planted or edit.erase):
        if edit.shortcuts:
            return "unneeded", "No concept has that name, and the audit finds no such shortcut in this data."
        return "unneeded" if fate else "stale", f"{_why_dropped(fate)} No kept concept stands in for it."
    if not planted:
        coef = model.head()[0]
        used = (coef[[model.classes.index(edit.label)]] if edit.label else coef).any(axis=0)
        own = features @ safetensors.numpy.load_file(bans.banned.rows.at(workspace))[edit.key]
        share = editing.carried(model.transform(features)[:, used], own)
        parts.append(
            f"Together, the concepts {'in that rule' if edit.label else 'in use'} predict {share:.0%} of its variance."
        )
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
    logits, label = coef @ z + intercept, model.classes.index(edit.label)
    predicted = model.classes[logits.argmax()]
    if predicted == edit.label:
        return "unneeded", f"The model already calls the image '{edit.label}'."
    if edit.concept not in model.concepts:
        return "stale", f"The model lacks '{edit.concept}'. {_why_dropped(fate)}"
    if banned := [name for name in (edit.label, predicted) if edit.concept in barred.get(name, [])]:
        return "stale", f"'{edit.concept}' is banned for '{banned[0]}'."
    concept = model.concepts.index(edit.concept)
    if abs(z[concept]) < editing.LEAST_ACTIVATION:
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
    model.coef.copy_(model.coef.new_tensor(made.applied(coef)))
    return "applied", (
        f"The concept is at {z[concept]:+.2f} in the image. Its weight moves by {made.change:+.2f} for '{edit.label}', "
        f"and by {-made.change:+.2f} for '{predicted}'."
    )


@step("edits", "Applying the edits")
def apply_edits(
    workspace: Workspace,
    trained: Trained,
    train: Split,
    val: Split,
    edits: list[Edit],
    bans: Bans | None,
    seen: list[str],
) -> Trained:
    """`trained` already obeys the bans. `seen` are the corrections' images that the backbone has embedded."""
    backbone, model = read_folder(workspace.root / trained.model.folder)
    fates = {
        fate.concept: fate for fate in trained.model.files["concepts.json"].read(workspace, FilteredConcepts).concepts
    }
    images = {sha256: Database(workspace).embeddings(backbone.fingerprint, [sha256]) for sha256 in seen}
    results: dict[int, Result] = {}
    for edit in (corrections := in_force(edits, "correct")):
        image, barred = images.get(str(edit.sha256)), bans.banned.barred if bans else {}
        results[edit.id] = _correct(edit, model, image, fates.get(edit.concept), barred)
    for edit in corrections:
        if results[edit.id][0] != "stale" and (now := model.decide(images[str(edit.sha256)])[0].label) != edit.label:
            results[edit.id] = (
                "stale",
                f"After a later correction, the model calls the image '{now}'. {results[edit.id][1]}",
            )
    for edit in in_force(edits, "add", "pin"):
        results[edit.id] = _addition(edit, model, fates[edit.concept])
    if bans:
        features = sample(workspace, train.images, backbone.fingerprint)
        for edit in in_force(edits, "ban"):
            results[edit.id] = _ban(workspace, edit, bans, model, fates.get(edit.concept), features)
    applied = [
        Applied.model_validate(
            dict(zip(("status", "detail"), results[edit.id], strict=True), id=edit.id, what=str(edit), spent=edit.spent)
            | {"erased": [(each.label, each.kind) for each in (bans.erased if bans else []) if each.is_banned_by(edit)]}
        )
        for edit in edits
    ]
    contents = {name: file.at(workspace).read_bytes() for name, file in trained.model.files.items()}
    contents |= folder_files(backbone, model) | {"edits.json": json_bytes(applied)}
    diagnostics = dict(trained.diagnostics)
    for name, split in (("train_accuracy", train), ("val_accuracy", val)):
        with labelled_rows(workspace, split, backbone.fingerprint, model.classes) as rows:
            diagnostics[name] = accuracy(model, *rows)
    return trained.model_copy(update={"model": store_model(workspace, contents), "diagnostics": diagnostics})
