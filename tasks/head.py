"""Train the sparse head, and see how many of its decisions a reduced precision decides. It is given no test image."""

from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from cbmflow.audit.fidelity import ROWS_TRIED, same_decisions
from cbmflow.concepts import filters
from cbmflow.concepts.filters import FilteredConcepts
from cbmflow.estimators.bottleneck import ConceptBottleneck
from cbmflow.explain import correlated_groups
from cbmflow.files import json_bytes
from cbmflow.method import rules
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.method.curve import CurvePoint
from cbmflow.method.layer import ConceptLayer
from cbmflow.model_folder import FATES, GROUPS, folder_files
from cbmflow.params import HeadParams
from cbmflow.runtime.artifacts import CachedModel, File, TrainingRows
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.tasks.layer import NamedLayer


class TrainedHead(BaseModel):
    model: CachedModel
    filtered: File
    concepts: int
    nec: float
    diagnostics: dict[str, float]
    curve: list[CurvePoint]
    converged: bool


class PrecisionComparison(BaseModel):
    same_decisions: float


@step("head", "Training the sparse head")
def train_head(
    run: RunContext,
    rows: TrainingRows,
    layer: NamedLayer,
    filtered: File,
    params: HeadParams,
    barred: dict[str, list[str]] | None = None,
) -> TrainedHead:
    """`barred` lists, for some classes, the concepts that they may not use."""
    described = run.read(filtered, FilteredConcepts)
    kept = filters.kept_or_refuse(described.concepts)
    position = {name: j for j, name in enumerate(run.strings(layer.names))}
    chosen, names = [position[fate.concept] for fate in kept], [fate.concept for fate in kept]
    concepts = ConceptLayer(**run.arrays(layer.weights)).select(chosen)
    unnamed = np.array([fate.evidence == "unnamed" for fate in kept])
    mask = np.array([np.isin(names, (barred or {}).get(label, [])) for label in rows.classes])
    train, val = run.labelled(rows, rows.train), run.labelled(rows, rows.val)
    activations = concepts.transform(train[0][: rules.CORRELATED_ROWS])
    if sensible := params.rules == "sensible":
        classes = filters.proposed_for(described.concepts)
        own = np.array([[label in classes[name] for name in names] for label in rows.classes])
        mask[:, ~unnamed] |= ~rules.plausible(own[:, ~unnamed], activations[:, ~unnamed])
    estimator = ConceptBottleneck(**params.for_estimator())
    confirmed = sum(fate.concept in described.borne_out for fate in kept)
    head = estimator.fit_head(*train, concepts, names, val, mask, int(unnamed.sum()), confirmed).head_
    # A pattern is worth showing only if a rule uses it.
    shown = np.flatnonzero(~unnamed | head.coef_.any(axis=0) | (unnamed.all() and not head.coef_.any())).tolist()
    concepts, kept = concepts.select(shown), [kept[j] for j in shown]
    arrays = {
        "centre": concepts.centre,
        "projection": concepts.weight,
        "coef": head.coef_[:, shown],
        "intercept": head.intercept_,
    }
    names = [fate.concept for fate in kept]
    bottleneck = Bottleneck(rows.classes, names, arrays, sensible, [fate.evidence for fate in kept])
    accuracies = {"train_accuracy": bottleneck.accuracy(*train), "val_accuracy": bottleneck.accuracy(*val)}
    together = correlated_groups(activations[:, shown])
    groups = json_bytes([[names[j] for j in group] for group in together if len(group) > 1])
    fates = [
        fate for fate in described.concepts if fate.evidence != "unnamed" or not fate.kept or fate.concept in names
    ]
    filtered = run.save("filtered.json", described.with_fates(fates))
    return TrainedHead(
        model=run.save_model(
            folder_files(rows.backbone, bottleneck) | {FATES: run.path(filtered).read_bytes(), GROUPS: groups}
        ),
        filtered=filtered,
        concepts=len(kept),
        nec=bottleneck.nec,
        diagnostics=accuracies | {"head_lambda": head.lam_, "head_ridge": head.ridge_, "head_gap": head.gap_},
        curve=head.curve_,
        converged=head.converged_,
    )


@step("fidelity")
def compare_precisions(run: RunContext, model: CachedModel, val: File, both: list[str]) -> PrecisionComparison:
    """`both` are images that are embedded in fp32 too."""
    folder = run.open_model(model)

    def logits(precision: str, hashes: list[str]) -> np.ndarray:
        return folder.bottleneck.logits(
            run.database.embeddings(replace(folder.backbone, precision=precision).fingerprint, hashes)
        )

    reduced = folder.backbone.precision
    decisions = logits(reduced, run.strings(val)[:ROWS_TRIED])
    return PrecisionComparison(same_decisions=same_decisions(decisions, logits("fp32", both) - logits(reduced, both)))
