"""A second round of concepts, for the classes that validation shows confused."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy.special import log_softmax

from cbmflow.concepts.filters import Drop, Drops, FilteredConcepts
from cbmflow.concepts.questions import contrasts
from cbmflow.concepts.sources import Llm, merged
from cbmflow.files import json_bytes
from cbmflow.logs import log
from cbmflow.matrices import spans
from cbmflow.model import read_folder
from cbmflow.params import ConceptParams
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.concepts import RawConcepts, answered, is_answered
from cbmflow.tasks.head import Stored, labelled_rows
from cbmflow.tasks.ingest import Split

_LEAST_CONFUSED = 2


class Confused(BaseModel):
    pairs: list[tuple[str, str]]


def _results(workspace: Workspace, model: Stored, val: Split) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each validation image's class, answer and log loss."""
    backbone, bottleneck = read_folder(workspace.root / model.folder)
    with labelled_rows(workspace, val, backbone.fingerprint, bottleneck.classes) as (features, labels):
        blocks = ((log_softmax(bottleneck.logits(features[rows]), axis=1), labels[rows]) for rows in spans(len(labels)))
        answers, losses = zip(*((p.argmax(axis=1), -p[np.arange(len(k)), k]) for p, k in blocks), strict=True)
    return labels, np.concatenate(answers), np.concatenate(losses)


@step("confusions")
def confused_pairs(workspace: Workspace, model: Stored, val: Split, classes: list[str], most: int) -> Confused:
    labels, answers, _ = _results(workspace, model, val)
    counts = Counter(sorted((min(pair), max(pair)) for pair in zip(labels, answers, strict=True) if pair[0] != pair[1]))
    return Confused(pairs=[(classes[a], classes[b]) for (a, b), n in counts.most_common(most) if n >= _LEAST_CONFUSED])


@step("contrasts", "Asking what tells the confused classes apart", holds=is_answered)
def ask_contrasts(
    workspace: Workspace,
    raw: File,
    confused: Confused,
    llm: Llm,
    former_models: Sequence[str],
    params: ConceptParams,
    seed: int,
) -> File:
    """The pool with every new concept in it."""
    first = raw.read(workspace, RawConcepts)
    second = answered(workspace, llm, former_models, contrasts(confused.pairs, params.samples, params.domain, seed))
    known = {concept.concept.casefold() for concept in first.concepts}
    sources = [name for each in (first, second) for name in each.source.removesuffix(llm.place).split(", ")]
    joined = {
        "source": ", ".join(dict.fromkeys(sources)) + llm.place,
        "concepts": merged([*first.concepts, *(c for c in second.concepts if c.concept.casefold() not in known)]),
        "answers": first.answers + second.answers,
        "open_questions": first.open_questions + second.open_questions,
    }
    return File.store(workspace, "raw.json", json_bytes(first.model_copy(update=joined)))


def _without(workspace: Workspace, raw: File, dropped: Drops) -> File:
    pool = raw.read(workspace, RawConcepts)
    return File.store(workspace, "raw.json", json_bytes(pool.model_copy(update={"dropped": pool.dropped | dropped})))


@step("contrasts")
def keep_helpful(
    workspace: Workspace, raw: File, before: Stored, trial: Stored, val: Split, confused: Confused
) -> File:
    """A new concept stays if the `trial` model uses it for a confused pair, and that pair's validation loss fell."""
    model = read_folder(workspace.root / trial.folder)[1]
    (labels, _, was), now = _results(workspace, before, val), _results(workspace, trial, val)[2]
    gains: dict[str, float] = {}
    for pair in confused.pairs:
        classes = list(map(model.classes.index, pair))
        gain = float((was - now)[np.isin(labels, classes)].mean())
        for concept in (model.concepts[j] for j in np.flatnonzero(model.head()[0][classes].any(axis=0))):
            gains[concept] = max(gain, gains.get(concept, gain))
    dropped = {}
    for fate in trial.files["concepts.json"].read(workspace, FilteredConcepts).concepts:
        if fate.sources == ["contrast"] and gains.get(fate.concept, 0) <= 0:
            own = fate.dropped_by and Drop(fate.dropped_by, fate.score, fate.threshold or 0, fate.like)
            dropped[fate.concept] = own or Drop("second_round", gains.get(fate.concept, 0), 0)
    return _without(workspace, raw, dropped)


@step("contrasts")
def confirm_helpful(workspace: Workspace, raw: File, before: Stored, after: Stored, val: Split) -> File:
    """None stays, unless those that were kept also help on the whole validation split."""
    (labels, answered_before, was), (_, answers, now) = (_results(workspace, model, val) for model in (before, after))
    pool, gain = raw.read(workspace, RawConcepts), float((was - now).mean())
    new = [concept.concept for concept in pool.concepts if concept.sources == ["contrast"]]
    left = [name for name in new if name not in pool.dropped]
    right = [float((each == labels).mean()) for each in (answered_before, answers)]
    helps = gain > 0 and right[1] >= right[0]
    log.info(
        "  The second round keeps %d of %d new concepts. The best %d take validation accuracy from %.1f%% to %.1f%%",
        len(left) * helps,
        len(new),
        len(left),
        100 * right[0],
        100 * right[1],
    )
    return raw if helps else _without(workspace, raw, {name: Drop("second_round", min(gain, 0), 0) for name in left})
