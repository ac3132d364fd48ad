"""What a ban removes: a concept with its stand-ins, or the directions in which a nuisance moves the features."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from PIL import Image

from cbmflow.audit import nuisances
from cbmflow.audit.nuisance_search import Nuisance
from cbmflow.audit.reliance import Reliance, reliance
from cbmflow.concepts.filters import Fate, stems_of
from cbmflow.concepts.pool import PINNED
from cbmflow.data.dataset import Item
from cbmflow.edits import Edit
from cbmflow.encoders.image import shared_encoder
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.errors import UserError
from cbmflow.explain.tables import CORRELATED, correlated_groups
from cbmflow.method import editing
from cbmflow.method.bottleneck import Bottleneck

_HOSTS = 256
_LEAST_HOSTS = 64
_BACKGROUND_DIRECTIONS = 16
"""Backgrounds vary in more ways than a mark does."""
_TESTED_EVERY = 4
_RELIED_FROM = 0.5
"""A rise in log-odds."""
_FLIPPED_FROM = 0.03


def ban_names(
    edits: Sequence[Edit], before: Sequence[Fate], weights: Mapping[str, np.ndarray], features: np.ndarray
) -> tuple[list[Fate], dict[str, list[str]], dict[str, list[str]]]:
    """The new fates; by class, the concepts that it alone may not use; and by each ban's key, what it removed."""
    fates = {fate.concept: fate for fate in before}
    kept = [name for name, fate in fates.items() if fate.kept]
    z = features @ np.stack([weights[name] for name in kept]).T
    group_of = {kept[j]: [kept[i] for i in group] for group in correlated_groups(z) for j in group}
    barred: dict[str, list[str]] = {}
    removed = {}
    for ban in edits:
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
    return list(fates.values()), barred, removed


@dataclass(frozen=True, eq=False)
class NuisanceSample:
    """The features of other classes' training images, without one class's nuisance and with it."""

    label: str
    kind: str
    copied: bool
    """If not, made-up text stands in for it."""
    plain: np.ndarray
    marked: np.ndarray

    def pair(self, tested: bool) -> tuple[np.ndarray, np.ndarray]:
        """The images that test an erasure are not those that it is learned from."""
        rows = (np.arange(len(self.plain)) % _TESTED_EVERY == 0) == tested
        return self.plain[rows], self.marked[rows]

    def directions(self) -> np.ndarray:
        if self.kind == "background":
            return editing.nuisance_directions(self.plain, self.marked, _BACKGROUND_DIRECTIONS)
        return editing.nuisance_directions(*self.pair(tested=False))

    def reliance(self, model: Bottleneck) -> Reliance:
        before, after = map(model.logits, self.pair(tested=True))
        return reliance(before, after, model.classes.index(self.label))

    def must_be_erased_from(self, model: Bottleneck) -> bool:
        """Made-up text cannot show that the model ignores the real thing."""
        tried = self.reliance(model)
        return not self.copied or tried.raised >= _RELIED_FROM or tried.flipped >= _FLIPPED_FROM * tried.images


def plant(
    found: Sequence[Nuisance],
    items: list[Item],
    open_image: Callable[[Item], Image.Image],
    backbone: EncoderSpec,
    seed: int,
) -> Iterator[NuisanceSample]:
    for nuisance in found:
        # From the end, as the audit tests reliance on the first.
        hosts = [item for item in items[::-1] if item.split == "train" and item.label != nuisance.label]
        plain = list(map(open_image, hosts[: max(_LEAST_HOSTS, _HOSTS // len(found))]))
        marked = list(map(nuisance.plant or partial(nuisances.with_text, rng=np.random.default_rng(seed)), plain))
        features = [np.concatenate(list(shared_encoder(backbone).embed_all(some))) for some in (plain, marked)]
        yield NuisanceSample(nuisance.label, nuisance.kind, bool(nuisance.plant), *features)


def after_erasure(fate: Fate, agreement: float, likeness: float) -> Fate:
    """`likeness` is the correlation of its activation with what that was. Answers measured the old one."""
    if fate.evidence == "confirmed" and likeness < CORRELATED:
        doubt = "an erasure has changed it since the answers measured it"
        return replace(fate, score=agreement, evidence="unsupported", truth=None, doubt=doubt)
    return replace(fate, score=agreement)


def blinded(
    weight: np.ndarray, samples: Sequence[NuisanceSample], concepts: Sequence[np.ndarray], features: np.ndarray
) -> torch.Tensor:
    """A layer's `weight`, transposed, that is blind to those nuisances and to the concepts with those weights."""
    none = np.zeros((0, weight.shape[1]))
    directions = [sample.directions() for sample in samples]
    ranked = sorted((rank, number) for number, some in enumerate(directions) for rank in range(len(some)))
    taken = [directions[number][rank] for rank, number in ranked[: weight.shape[1] // 4]]  # most features must stay
    erased = editing.erased(
        weight, np.vstack([none, *taken]), np.vstack([none, *concepts]), np.atleast_2d(np.cov(features.T))
    )
    return torch.tensor(erased.T, dtype=torch.float32).contiguous()
