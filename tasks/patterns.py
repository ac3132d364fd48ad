"""Find patterns in the training images, keep those of earlier runs, and add them to the concept layer."""

from dataclasses import asdict

import numpy as np
from pydantic import BaseModel

from cbmflow.concepts import patterns
from cbmflow.concepts.filters import Fate, FilteredConcepts
from cbmflow.concepts.patterns import Pattern
from cbmflow.concepts.pool import Pool
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.method.layer import ConceptLayer
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.tasks.layer import NamedLayer


class WithPatterns(BaseModel):
    layer: NamedLayer
    filtered: File


def _pictured(run: RunContext, backbone: EncoderSpec, train: File, known: list[Pattern]) -> patterns.Pictures:
    """The first training images, and any others that define a known pattern."""
    hashes = list(dict.fromkeys(run.strings(train)))
    defining = {sha256 for pattern in known for sha256 in pattern.pictures}
    first = hashes[: patterns.MOST_IMAGES]
    hashes = first + [sha256 for sha256 in hashes[len(first) :] if sha256 in defining]
    return patterns.Pictures(hashes, run.database.embeddings(backbone.fingerprint, hashes), backbone.plain.fingerprint)


@step("patterns", "Looking for patterns")
def _find(run: RunContext, backbone: EncoderSpec, train: File, seed: int) -> File:
    return run.save("patterns.json", _pictured(run, backbone, train, []).find(seed))


@step("patterns")
def _extend(run: RunContext, backbone: EncoderSpec, train: File, known: File, found: File) -> File:
    earlier = run.read(known, list[Pattern])
    extended = _pictured(run, backbone, train, earlier).extend(earlier, run.read(found, list[list[str]]))
    return run.save("patterns.json", extended)


def with_patterns_of(run: RunContext, pool: File, other: File) -> File:
    return run.save("raw.json", run.read(pool, Pool).model_copy(update={"patterns": run.read(other, Pool).patterns}))


def update_patterns(run: RunContext, pool: File, backbone: EncoderSpec, train: File, seed: int) -> File:
    """The pool, with any new ones. They are extended until nothing changes, which is what the next run will ask."""
    before, found = run.read(pool, Pool), _find(run, backbone, train, seed)
    known = run.save("patterns.json", before.patterns)
    while (extended := _extend(run, backbone, train, known, found)) != known:
        known = extended
    after = run.read(known, list[Pattern])
    return pool if after == before.patterns else run.save("raw.json", before.model_copy(update={"patterns": after}))


def add_patterns(
    run: RunContext, pool: File, backbone: EncoderSpec, train: File, layer: NamedLayer, filtered: File
) -> WithPatterns:
    """They come after the names, and have zeros for a text."""
    return _add(run, run.save("patterns.json", run.read(pool, Pool).patterns), backbone, train, layer, filtered)


@step("patterns")
def _add(
    run: RunContext, listed: File, backbone: EncoderSpec, train: File, layer: NamedLayer, filtered: File
) -> WithPatterns:
    known = run.read(listed, list[Pattern])
    weights = _pictured(run, backbone, train, known).weights(known)
    named, texts = ConceptLayer(**run.arrays(layer.weights)), run.texts(layer.texts)
    before = run.read(filtered, FilteredConcepts)
    agreement = np.pad(named.agreement, (0, len(weights)))
    both = ConceptLayer(named.centre, np.vstack([named.weight, *weights.values()]), agreement)
    fates = [Fate(name, ["pattern"], [], True, None, 0, None, None, "unnamed") for name in weights]
    return WithPatterns(
        layer=NamedLayer(
            weights=run.save_arrays("layer", **asdict(both)),
            names=run.save("names.json", [*run.strings(layer.names), *weights]),
            texts=run.save_arrays("texts", texts=np.pad(texts, ((0, len(weights)), (0, 0)))),
        ),
        filtered=run.save("filtered.json", before.with_fates([*before.concepts, *fates])),
    )
