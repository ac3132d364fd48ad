"""The classifiers that a concept model is compared with. Each is linear in some features, or in rectified ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cbmflow.concepts.names import words
from cbmflow.encoders import text
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.estimators.bottleneck import ConceptBottleneck
from cbmflow.matrices import Matrix, spans
from cbmflow.method.algebra import choose_device, covariance
from cbmflow.method.layer import ConceptLayer
from cbmflow.params import HeadParams


@dataclass(frozen=True)
class Linear:
    coef: np.ndarray
    intercept: np.ndarray
    curve: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))
    """NEC and validation accuracy."""
    centre: np.ndarray | None = None
    projection: np.ndarray | None = None
    """With these two, it is linear in the positive parts of a layer's activations."""

    def logits(self, features: np.ndarray) -> np.ndarray:
        if self.projection is not None:
            features = ((features - self.centre) @ self.projection.T).clip(min=0)
        return features @ self.coef.T + self.intercept

    def predict(self, features: Matrix) -> np.ndarray:
        return np.concatenate([self.logits(features[rows]).argmax(axis=1) for rows in spans(features.shape[0], 2048)])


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
    texts = text.clip_embeddings(
        teacher, np.random.default_rng(seed).permutation(text.vocabulary())[: 2 * count].tolist()
    )
    # Less their mean, or the words that are merely unlike any text would be the ones chosen.
    likeness = ((texts - texts.mean(axis=0)) @ (class_texts - texts.mean(axis=0)).T).max(axis=1)
    return texts[np.sort(np.argsort(likeness)[:count])]


def control(
    layer: ConceptLayer, train: tuple[Matrix, np.ndarray], val: tuple[Matrix, np.ndarray], params: HeadParams
) -> Linear:
    """A head like the model's on another `layer`."""
    head = ConceptBottleneck(**params.for_estimator()).fit_head(*train, layer, [], val).head_
    curve = np.array([(point.nec, point.accuracy) for point in head.curve_])
    if params.rules == "sensible":
        used = head.coef_.any(axis=0)
        return Linear(head.coef_[:, used].astype(np.float32), head.intercept_, curve, layer.centre, layer.weight[used])
    coef = (head.coef_ @ layer.weight).astype(np.float32)
    return Linear(coef, head.intercept_ - coef @ layer.centre, curve)
