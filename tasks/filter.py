"""Step 3: the five filters. The first three read text, the fourth needs embeddings, the fifth the concept layer."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import safetensors.numpy
from pydantic import BaseModel

from cbmflow import limits
from cbmflow.concepts import filters
from cbmflow.concepts.filters import Drops, FilteredConcepts
from cbmflow.concepts.names import words
from cbmflow.concepts.sources import Concept
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.encoders.text import clip_embeddings, mixed_similarity, sentence_embeddings
from cbmflow.files import json_bytes
from cbmflow.matrices import UnitRows
from cbmflow.params import FilterParams
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.concepts import RawConcepts


class Standing(BaseModel):
    """The concepts that no filter has dropped so far."""

    names: File
    texts: File
    """Their teacher embeddings."""
    drops: File


def _standing(workspace: Workspace, pool: list[Concept], drops: Drops, texts: Mapping[str, np.ndarray]) -> Standing:
    drops = filters.sparing_pinned(pool, drops)
    names = filters.survivors(pool, drops)
    return Standing(
        names=File.store(workspace, "concepts.json", json_bytes(names)),
        texts=store_texts(workspace, np.stack([texts[name] for name in names])),
        drops=File.store(workspace, "drops.json", json_bytes(drops)),
    )


def store_texts(workspace: Workspace, texts: np.ndarray) -> File:
    return File.store(workspace, "texts.safetensors", safetensors.numpy.save({"texts": texts}))


def read_texts(workspace: Workspace, texts: File) -> np.ndarray:
    return safetensors.numpy.load_file(texts.at(workspace))["texts"]


@step("filter-text", "Filtering concepts")
def filter_text(
    workspace: Workspace, raw: File, classes: list[str], teacher: EncoderSpec, template: str, params: FilterParams
) -> Standing:
    proposed = raw.read(workspace, RawConcepts)
    pool = proposed.concepts
    limits.check_concepts(len(pool), "The pool", "Lower concepts.samples, or use fewer sources.")
    drops = filters.by_wording(pool, classes, params) | proposed.dropped
    names = filters.survivors(pool, drops)
    plain = names + [words(label) for label in classes]
    prompts = [template.replace("{}", name) for name in names]
    distinct = list(dict.fromkeys(plain + prompts))
    clip = dict(zip(distinct, clip_embeddings(teacher, distinct), strict=True))
    similarity = mixed_similarity(sentence_embeddings(plain), np.stack([clip[text] for text in plain]))
    drops |= filters.by_meaning(names, classes, similarity, params)
    return _standing(workspace, pool, drops, {name: clip[text] for name, text in zip(names, prompts, strict=True)})


@step("phrases")
def embed_phrases(workspace: Workspace, teacher: EncoderSpec, template: str, phrases: list[str]) -> File:
    return store_texts(workspace, clip_embeddings(teacher, [template.replace("{}", phrase) for phrase in phrases]))


@step("filter-presence")
def filter_presence(
    workspace: Workspace, raw: File, standing: Standing, train: File, teacher: str, cutoff: float | Literal["auto"]
) -> Standing:
    names, texts = standing.names.read(workspace, list[str]), read_texts(workspace, standing.texts)
    with Database(workspace).matrix(teacher, train.read(workspace, list[str])) as images:
        drops = standing.drops.read(workspace, Drops) | filters.absent(names, UnitRows(images), texts, cutoff)
    return _standing(workspace, raw.read(workspace, RawConcepts).concepts, drops, dict(zip(names, texts, strict=True)))


@step("filter-agreement")
def filter_agreement(
    workspace: Workspace, raw: File, standing: Standing, layer: File, cutoff: float | Literal["auto"]
) -> File:
    pool, names = raw.read(workspace, RawConcepts).concepts, standing.names.read(workspace, list[str])
    agreement = safetensors.numpy.load_file(layer.at(workspace))["agreement"]
    drops = standing.drops.read(workspace, Drops) | filters.inexpressible(names, agreement, cutoff)
    filters.survivors(pool, drops := filters.sparing_pinned(pool, drops))
    fates = filters.fates(pool, drops, dict(zip(names, agreement.tolist(), strict=True)))
    return File.store(workspace, "filtered.json", json_bytes(FilteredConcepts(concepts=fates)))
