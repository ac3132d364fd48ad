"""The classifiers that a concept model is compared with. Each is linear in some features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import safetensors.numpy

from cbmflow.audit.findings import Finding
from cbmflow.audit.measures import Accuracy, Lead
from cbmflow.concepts.names import words
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.encoders.text import clip_embeddings, vocabulary
from cbmflow.matrices import Matrix, spans
from cbmflow.method.algebra import choose_device, covariance
from cbmflow.method.head import CurvePoint
from cbmflow.method.layer import ConceptLayer

CONTROLS = {"random": "random directions", "words": "irrelevant words"}
_COSTLY_GAP = 0.05
_NO_REAL_LEAD = 0.01
_ENOUGH_TO_COMPARE = 100


@dataclass(frozen=True)
class Linear:
    coef: np.ndarray
    intercept: np.ndarray
    curve: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))
    """NEC and validation accuracy."""

    @classmethod
    def from_bytes(cls, data: bytes) -> "Linear":
        return cls(**safetensors.numpy.load(data))

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in vars(self).items()})

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.coef.T + self.intercept

    def predict(self, features: Matrix) -> np.ndarray:
        return np.concatenate([self.logits(features[rows]).argmax(axis=1) for rows in spans(features.shape[0], 2048)])


@dataclass(frozen=True)
class Baseline:
    name: str
    """dense, sparse, zero_shot, random or words."""
    accuracy: Accuracy
    lead: Lead
    """The concept model's, on the same images."""
    curve: list[CurvePoint]


def blind_layer(features: Matrix, directions: int | None, seed: int) -> ConceptLayer:
    """A layer that knows no concept: so many random `directions`, or with None the features themselves."""
    centre, scatter = (tensor.cpu().numpy() for tensor in covariance(features, choose_device(None)))
    width = len(centre)
    weight = np.eye(width) if directions is None else np.random.default_rng(seed).normal(size=(directions, width))
    deviation = np.sqrt(((weight @ scatter) * weight).sum(axis=1).clip(min=0))
    weight /= np.where(deviation > 1e-6 * abs(weight) @ abs(centre), deviation, np.inf)[:, None]
    return ConceptLayer(centre.astype(np.float32), weight.astype(np.float32), np.zeros(len(weight)))


def class_prompts(classes: Sequence[str]) -> list[str]:
    return [f"a photo of a {words(label)}." for label in classes]


def irrelevant_words(teacher: EncoderSpec, class_texts: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The embeddings of `count` common words: of twice as many drawn at random, those least like any class."""
    texts = clip_embeddings(teacher, np.random.default_rng(seed).permutation(vocabulary())[: 2 * count].tolist())
    # Less their mean, or the words that are merely unlike any text would be the ones chosen.
    likeness = ((texts - texts.mean(axis=0)) @ (class_texts - texts.mean(axis=0)).T).max(axis=1)
    return texts[np.sort(np.argsort(likeness)[:count])]


def findings(baselines: Sequence[Baseline]) -> Iterator[Finding]:
    for baseline in baselines:
        if baseline.name == "dense" and baseline.lead.value < -_COSTLY_GAP and baseline.lead.high < 0:
            yield Finding(
                "weak_concepts",
                "warning",
                f"The concepts cost {-100 * baseline.lead.value:.1f} points of accuracy against a classifier that "
                "uses none (the dense probe).",
                "Raise head.nec or concepts.samples, or describe the data in concepts.domain.",
            )
    if level := [baseline for baseline in baselines if baseline.name in CONTROLS and baseline.lead.low <= 0]:
        closest = min(level, key=lambda baseline: baseline.lead.value)
        plain = closest.lead.value < _NO_REAL_LEAD and closest.accuracy.images >= _ENOUGH_TO_COMPARE
        yield Finding(
            "weak_concepts",
            "warning" if plain else "info",
            f"The concepts do no better{'' if plain else ', within the margin of error,'} than "
            + " or ".join(f"{CONTROLS[baseline.name]} ({baseline.accuracy.value:.1%})" for baseline in level)
            + " in their place. The accuracy is therefore no evidence that the concepts' names explain it.",
            "Judge each concept by its pictures. With a lower head.nec, the choice of concepts counts for more.",
        )
