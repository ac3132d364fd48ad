"""Train concepts on the answers about them, measure how true their names are, and give them people's names."""

from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np
from pydantic import BaseModel

from cbmflow.concepts.filters import FilteredConcepts
from cbmflow.concepts.labels.known import ConceptLabels
from cbmflow.concepts.labels.layer import TaughtLayer, priors_bytes
from cbmflow.concepts.labels.learning import Learner
from cbmflow.data.dataset import Dataset
from cbmflow.edits import Edit
from cbmflow.method.layer import ConceptLayer
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.tasks.layer import NamedLayer


class TaughtConcepts(BaseModel):
    layer: NamedLayer
    filtered: File
    priors: File
    """The concepts before any answer, from which the review page starts."""


def _as_it_is(run: RunContext, layer: NamedLayer, filtered: File) -> TaughtLayer:
    weights = dict(zip(run.strings(layer.names), run.arrays(layer.weights)["weight"], strict=True))
    return TaughtLayer(run.read(filtered, FilteredConcepts).concepts, weights)


def untaught(run: RunContext, layer: NamedLayer, filtered: File) -> TaughtConcepts:
    priors = run.save("untaught.safetensors", priors_bytes(_as_it_is(run, layer, filtered).priors))
    return TaughtConcepts(layer=layer, filtered=filtered, priors=priors)


def _features(run: RunContext, backbone: str, dataset: Dataset) -> Callable[[list[str]], np.ndarray]:
    row = {sha256: row for row, sha256 in enumerate(dict.fromkeys(item.sha256 for item in dataset.images))}
    matrix = run.database.matrix(backbone, list(row))
    return lambda hashes: matrix[np.array([row[sha256] for sha256 in hashes])]


@step("answers", "Learning from the answers")
def learn_from_answers(
    run: RunContext, labels: File, renames: list[Edit], manifest: File, backbone: str, layer: NamedLayer, filtered: File
) -> TaughtConcepts:
    taught, dataset = _as_it_is(run, layer, filtered), run.dataset(manifest)
    features = _features(run, backbone, dataset)
    taught.learn(Learner(dataset, features), run.read(labels, ConceptLabels), renames)

    # A concept that the teacher never scored has zeros for its agreement and its text.
    before, place = (
        ConceptLayer(**run.arrays(layer.weights)),
        {name: j for j, name in enumerate(run.strings(layer.names))},
    )
    origins = [place.get(taught.origins.get(name, ""), len(place)) for name in taught.weights]
    agreement, texts = np.pad(before.agreement, (0, 1))[origins], np.pad(run.texts(layer.texts), ((0, 1), (0, 0)))
    after = ConceptLayer(before.centre, np.array(list(taught.weights.values()), np.float32), agreement)
    scores = dict(zip(taught.weights, agreement.tolist(), strict=True))
    fates = [replace(fate, score=scores[fate.concept]) if fate.kept else fate for fate in taught.fates.values()]
    fates.sort(key=lambda fate: fate.evidence == "unnamed")
    test = run.read(filtered, FilteredConcepts).test
    return TaughtConcepts(
        layer=NamedLayer(
            weights=run.save_arrays("layer", **asdict(after)),
            names=run.save("names.json", list(taught.weights)),
            texts=run.save_arrays("texts", texts=texts[origins]),
        ),
        filtered=run.save(
            "filtered.json", FilteredConcepts(concepts=fates, test=test, borne_out=sorted(taught.borne_out))
        ),
        priors=run.save("untaught.safetensors", priors_bytes(taught.priors)),
    )
