"""Take a banned concept out of the head's reach, and a banned nuisance out of the concept layer's."""

from dataclasses import asdict
from functools import partial

import numpy as np
from pydantic import BaseModel

from cbmflow.audit.nuisance_search import find_nuisances, open_small
from cbmflow.concepts.filters import FilteredConcepts
from cbmflow.editing import bans
from cbmflow.edits import Edit
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.explain.tables import standardised
from cbmflow.method.layer import standardise
from cbmflow.method.rules import CORRELATED_ROWS
from cbmflow.runtime.artifacts import CachedModel, File, TrainingRows
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.tasks.baselines import ShortcutScope
from cbmflow.tasks.layer import NamedLayer, TeacherSample, lessons_of


class NameBans(BaseModel):
    filtered: File
    barred: dict[str, list[str]]
    removed: dict[str, list[str]]
    weights: File
    """Under each ban's key, the weights of its concept in the layer."""


class NuisanceFile(BaseModel):
    label: str
    kind: str
    copied: bool
    features: File

    def read(self, run: RunContext) -> bans.NuisanceSample:
        return bans.NuisanceSample(self.label, self.kind, self.copied, **run.arrays(self.features))


class NuisanceFiles(BaseModel):
    found: list[NuisanceFile]


class Erasure(BaseModel):
    layer: NamedLayer
    filtered: File


class BanRecord(BaseModel):
    names: NameBans
    nuisances: list[NuisanceFile]
    erased: list[NuisanceFile]
    before_erasing: CachedModel
    swapped: TrainingRows | None
    """The rows on random backgrounds, if backgrounds are banned."""


def training_sample(run: RunContext, rows: TrainingRows) -> np.ndarray:
    return run.database.embeddings(rows.backbone.fingerprint, run.strings(rows.train.images)[:CORRELATED_ROWS])


@step("ban")
def ban_concepts(
    run: RunContext, rows: TrainingRows, layers: list[NamedLayer], filtered: File, edits: list[Edit]
) -> NameBans:
    """`layers` are the model's, and any that has the banned phrases which that lacks."""
    weights: dict[str, np.ndarray] = {}
    for layer in layers:
        weights |= zip(run.strings(layer.names), run.arrays(layer.weights)["weight"], strict=True)
    retired = np.zeros_like(next(iter(weights.values())))
    weights = {edit.concept: retired for edit in edits} | weights  # a pattern may have gone with its pictures
    before = run.read(filtered, FilteredConcepts)
    fates, barred, removed = bans.ban_names(edits, before.concepts, weights, training_sample(run, rows))
    return NameBans(
        filtered=run.save("filtered.json", before.with_fates(fates)),
        barred=barred,
        removed=removed,
        weights=run.save_arrays("banned", **{edit.key: weights[edit.concept].copy() for edit in edits}),
    )


@step("plant", "Copying the banned nuisance onto other classes")
def plant_nuisances(
    run: RunContext, backbone: EncoderSpec, scope: ShortcutScope, kinds: list[str], seed: int
) -> NuisanceFiles:
    """The audit searches the same `scope`, so the same nuisances are found."""
    items = run.items(scope.items)
    open_image = partial(open_small, run.images.file, backbone.bit_depth)
    nuisances = [n for n in find_nuisances(items, open_image, scope.watermark_scores(run)) if n.kind in kinds]
    found = []
    for sample in bans.plant(nuisances, items, open_image, backbone, seed):
        features = run.save_arrays("planted", plain=sample.plain, marked=sample.marked)
        found.append(NuisanceFile(label=sample.label, kind=sample.kind, copied=sample.copied, features=features))
    return NuisanceFiles(found=found)


@step("erase", "Erasing from the concepts")
def erase(
    run: RunContext,
    rows: TrainingRows,
    sample: TeacherSample,
    layer: NamedLayer,
    banned: NameBans,
    keys: list[str],
    nuisances: list[NuisanceFile],
) -> Erasure:
    """Remove each of the `nuisances`, and the concepts of the bans with these `keys`."""
    concepts, samples = [run.arrays(banned.weights)[key] for key in keys], [each.read(run) for each in nuisances]
    unerased, features = run.arrays(layer.weights)["weight"], training_sample(run, rows)
    weight = bans.blinded(unerased, samples, concepts, features)
    lessons = lessons_of(run, sample, layer.texts)
    everything, _ = run.labelled(rows, rows.train)
    blind = standardise(weight, everything, lessons)
    agreement = dict(zip(run.strings(layer.names), blind.agreement.tolist(), strict=True))
    before = run.read(banned.filtered, FilteredConcepts)
    was, now = (standardised(features @ each.T)[0] for each in (unerased, blind.weight))
    likeness = dict(zip(agreement, (was * now).mean(axis=0).tolist(), strict=True))
    fates = [bans.after_erasure(f, agreement[f.concept], likeness[f.concept]) if f.kept else f for f in before.concepts]
    return Erasure(
        layer=layer.model_copy(update={"weights": run.save_arrays("layer", **asdict(blind))}),
        filtered=run.save("filtered.json", before.with_fates(fates)),
    )
