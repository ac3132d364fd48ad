"""Take a banned concept out of the head's reach, and a banned nuisance out of the concept layer's."""

from dataclasses import asdict, replace
from functools import partial

import numpy as np
import safetensors.numpy
import torch
from pydantic import BaseModel

from cbmflow.audit import nuisances, shortcuts
from cbmflow.concepts.filters import FilteredConcepts, stems_of
from cbmflow.concepts.sources import PINNED
from cbmflow.data.dataset import Item
from cbmflow.data.snapshot import ImageFiles
from cbmflow.edits import Edit
from cbmflow.encoders.image import shared_encoder
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.errors import UserError
from cbmflow.explain.tables import CORRELATED, correlated_groups
from cbmflow.files import json_bytes
from cbmflow.method import editing
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.method.layer import standardise
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.checks import Watched, open_small, watermark_scores
from cbmflow.tasks.head import CORRELATED_ROWS
from cbmflow.tasks.layer import Taught, lessons_of, read_layer

_HOSTS = 256
_LEAST_HOSTS = 64
_TESTED_EVERY = 4
_RELIED_FROM = 0.5
"""A rise in log-odds."""
_FLIPPED_FROM = 0.03


class Banned(BaseModel):
    filtered: File
    barred: dict[str, list[str]]
    """The concepts that are kept, but not for these classes."""
    removed: dict[str, list[str]]
    """By the key of each ban."""
    rows: File
    """Under each ban's key, the weights of its concept in the layer."""


class Planted(BaseModel):
    """A nuisance of one class, put on training images of the others."""

    label: str
    kind: str
    copied: bool
    """If not, made-up text stands in for it."""
    features: File

    def is_banned_by(self, edit: Edit) -> bool:
        return self.kind in edit.shortcuts and edit.label in (None, self.label)

    def pair(self, workspace: Workspace, tested: bool) -> tuple[np.ndarray, np.ndarray]:
        """Without it and with it. The images that test an erasure are not those that it is learned from."""
        arrays = safetensors.numpy.load_file(self.features.at(workspace))
        rows = (np.arange(len(arrays["plain"])) % _TESTED_EVERY == 0) == tested
        return arrays["plain"][rows], arrays["marked"][rows]

    def reliance(self, workspace: Workspace, model: Bottleneck) -> shortcuts.Reliance:
        before, after = map(model.logits, self.pair(workspace, tested=True))
        return shortcuts.reliance(before, after, model.classes.index(self.label))

    def is_relied_on(self, workspace: Workspace, model: Bottleneck) -> bool:
        tried = self.reliance(workspace, model)
        return tried.raised >= _RELIED_FROM or tried.flipped >= _FLIPPED_FROM * tried.images


class Plantings(BaseModel):
    found: list[Planted]


class Erased(BaseModel):
    layer: File
    filtered: File


def sample(workspace: Workspace, train: File, backbone: str) -> np.ndarray:
    return Database(workspace).embeddings(backbone, train.read(workspace, list[str])[:CORRELATED_ROWS])


@step("ban")
def ban_concepts(
    workspace: Workspace,
    train: File,
    backbone: str,
    layers: list[tuple[File, list[str]]],
    filtered: File,
    bans: list[Edit],
) -> Banned:
    """`layers`, each with its concepts, are the model's and any that has the banned phrases which that lacks."""
    weights = {
        name: row
        for layer, names in layers
        for name, row in zip(names, read_layer(workspace, layer).weight, strict=True)
    }
    fates = {fate.concept: fate for fate in filtered.read(workspace, FilteredConcepts).concepts}
    kept, features = [name for name, fate in fates.items() if fate.kept], sample(workspace, train, backbone)
    z = features @ np.stack([weights[name] for name in kept]).T
    group_of = {kept[j]: [kept[i] for i in group] for group in correlated_groups(z) for j in group}
    barred: dict[str, list[str]] = {}
    removed = {}
    for ban in bans:
        likeness = dict(zip(kept, abs(editing.correlations(z, features @ weights[ban.concept])).tolist(), strict=True))
        close = {name for name in kept if likeness[name] >= CORRELATED or stems_of(name) == stems_of(ban.concept)}
        close |= set(group_of.get(ban.concept, []))
        names = [name for name in close if name == ban.concept or PINNED not in fates[name].sources]
        removed[ban.key] = sorted(names, key=lambda name: (-likeness[name], name))
        if ban.label:
            barred[ban.label] = sorted({*barred.get(ban.label, []), *names})
            continue
        for name in names:
            verdict = {"score": min(likeness[name], 1.0), "threshold": CORRELATED, "like": ban.concept}
            fates[name] = replace(fates[name], kept=False, dropped_by="ban", **verdict)
    if not any(fate.kept for fate in fates.values()):
        raise UserError("The bans and their stand-ins leave no concept. Add other concepts, or undo a ban.")
    rows = safetensors.numpy.save({ban.key: weights[ban.concept].copy() for ban in bans})
    return Banned(
        filtered=File.store(workspace, "filtered.json", json_bytes(FilteredConcepts(concepts=list(fates.values())))),
        barred=barred,
        removed=removed,
        rows=File.store(workspace, "banned.safetensors", rows),
    )


@step("plant", "Copying the banned nuisance onto other classes")
def plant_nuisances(
    workspace: Workspace,
    backbone: EncoderSpec,
    items: File,
    watched: Watched,
    kinds: list[str],
    seed: int,
    images: ImageFiles,
) -> Plantings:
    """`items` are those that the audit searches, so the same nuisances are found."""
    searched, open_image = items.read(workspace, list[Item]), partial(open_small, images)
    leads = shortcuts.find_leads(searched, open_image, watermark_scores(workspace, watched))
    leads = [lead for lead in leads if lead.kind in kinds]
    found = []
    for lead in leads:
        # From the end, as the audit tests reliance on the first.
        hosts = [item for item in searched[::-1] if item.split == "train" and item.label != lead.label]
        plain = list(map(open_image, hosts[: max(_LEAST_HOSTS, _HOSTS // len(leads))]))
        marked = list(map(lead.plant or partial(nuisances.with_text, rng=np.random.default_rng(seed)), plain))
        both = {"plain": plain, "marked": marked}
        arrays = {name: np.concatenate(list(shared_encoder(backbone).embed_all(some))) for name, some in both.items()}
        features = File.store(workspace, "planted.safetensors", safetensors.numpy.save(arrays))
        found.append(Planted(label=lead.label, kind=lead.kind, copied=bool(lead.plant), features=features))
    return Plantings(found=found)


@step("erase", "Erasing from the concepts")
def erase(
    workspace: Workspace,
    train: File,
    taught: Taught,
    layer: File,
    concepts: tuple[File, File],
    banned: Banned,
    keys: list[str],
    planted: list[Planted],
) -> Erased:
    """Remove each of `planted`, and the concepts of the bans with these `keys`. `concepts` are names and texts."""
    weight, rows = read_layer(workspace, layer).weight, safetensors.numpy.load_file(banned.rows.at(workspace))
    none = np.zeros((0, weight.shape[1]))
    directions = [editing.nuisance_directions(*each.pair(workspace, tested=False)) for each in planted]
    ranked = sorted((rank, number) for number, some in enumerate(directions) for rank in range(len(some)))
    taken = [directions[number][rank] for rank, number in ranked[: weight.shape[1] // 4]]  # most features must stay
    covariance = np.atleast_2d(np.cov(sample(workspace, train, taught.backbone).T))
    weight = editing.erased(
        weight, np.vstack([none, *taken]), np.vstack([none, *(rows[key] for key in keys)]), covariance
    )
    with (
        lessons_of(workspace, taught, concepts[1]) as lessons,
        Database(workspace).matrix(taught.backbone, train.read(workspace, list[str])) as features,
    ):
        blind = standardise(torch.tensor(weight.T, dtype=torch.float32).contiguous(), features, lessons)
    agreement = dict(zip(concepts[0].read(workspace, list[str]), blind.agreement.tolist(), strict=True))
    fates = banned.filtered.read(workspace, FilteredConcepts).concepts
    fates = [replace(fate, score=agreement[fate.concept]) if fate.kept else fate for fate in fates]
    return Erased(
        layer=File.store(workspace, "layer.safetensors", safetensors.numpy.save(asdict(blind))),
        filtered=File.store(workspace, "filtered.json", json_bytes(FilteredConcepts(concepts=fates))),
    )
