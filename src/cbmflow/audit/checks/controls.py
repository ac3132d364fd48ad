"""The model beside probes, CLIP, and controls that know no concept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cbmflow.audit import measures
from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence
from cbmflow.audit.findings import Finding
from cbmflow.audit.measures import Accuracy, Lead
from cbmflow.concepts.names import meaningless
from cbmflow.method.curve import CurvePoint

CONTROLS = {"random": "random directions", "words": "irrelevant words"}
_COSTLY_GAP = 0.05
_NO_REAL_LEAD = 0.01
_ENOUGH_TO_COMPARE = 100


@dataclass(frozen=True)
class Baseline:
    name: str
    """dense, sparse, zero_shot, random or words."""
    accuracy: Accuracy
    lead: Lead
    """The concept model's, on the same images."""
    curve: list[CurvePoint]


def findings(baselines: Sequence[Baseline]) -> Iterator[Finding]:
    for baseline in baselines:
        if baseline.name == "dense" and baseline.lead.value < -_COSTLY_GAP and baseline.lead.high < 0:
            yield Finding(
                "weak_concepts",
                "warning",
                f"The concepts cost {-100 * baseline.lead.value:.1f} points of accuracy against a classifier that "
                "uses none (the dense probe).",
                "List more of what tells the classes apart in concepts.file, or raise concepts.samples.",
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
            "Judge each concept by its pictures, and by the evidence for its name.",
        )


class ControlCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        rivals = [(name, linear, evidence.test_features) for name, linear in evidence.baselines.items()]
        if evidence.known.any() and 2 * len(meaningless(evidence.classes)) <= len(evidence.classes):
            seen = evidence.embeddings(evidence.teacher.fingerprint, evidence.test[: evidence.seen_by_teacher])
            rivals.append(("zero_shot", evidence.zero_shot, seen))
        baselines = []
        for name, linear, features in rivals:
            if len(rows := np.flatnonzero(evidence.known[: features.shape[0]])):
                theirs, units = linear.predict(features)[rows] == evidence.truth[rows], evidence.units[rows]
                lead = measures.lead(evidence.right[rows], theirs, units)
                curve = [CurvePoint(*point) for point in linear.curve.tolist()]
                baselines.append(Baseline(name, measures.accuracy(theirs, units), lead, curve))
        result = CheckResult(findings(baselines), data={"baselines": baselines})
        result.metrics = {f"{baseline.name}_accuracy": baseline.accuracy.value for baseline in baselines}
        if evidence.known.any() and not CONTROLS.keys() & evidence.baselines.keys():
            result.not_checked = [
                "Whether the concepts beat random directions: no controls were trained with this model."
            ]
        return result
