"""The audit of one model on its test split, as one document."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from cbmflow.audit import findings, measures
from cbmflow.audit.cases import Case
from cbmflow.concepts.filters import Fate
from cbmflow.data.dataset import Dataset, Skipped
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.method.head import CurvePoint

FORMAT = 1


@dataclass(frozen=True)
class Audit:
    format: int
    model_id: str
    backbone: str
    teacher: str
    precision: str
    """The backbone's."""
    same_decisions: float | None
    """The share of decisions that fp32 would leave as they are, if the precision is lower."""
    synthetic: bool
    images: dict[str, int]
    accuracy: float
    nec: float
    agreement: float
    """With CLIP, on validation images: the mean over the kept concepts."""
    test: measures.Accuracy
    dense_probe: measures.Accuracy
    curve: list[CurvePoint]
    """Validation accuracy against NEC."""
    findings: list[findings.Finding]
    rules: list[measures.Rule]
    examples: list[dict[str, Any]]
    concepts: list[Fate]
    skipped: list[Skipped]

    def metrics(self) -> dict[str, float]:
        return {
            "accuracy": self.accuracy,
            "accuracy_low": self.test.low,
            "accuracy_high": self.test.high,
            "dense_accuracy": self.dense_probe.value,
            "nec": self.nec,
            "agreement": self.agreement,
            "concepts_proposed": len(self.concepts),
            "concepts_kept": sum(fate.kept for fate in self.concepts),
            **{f"images_{split}": count for split, count in self.images.items()},
        }


def build_audit(
    dataset: Dataset,
    bottleneck: Bottleneck,
    fates: list[Fate],
    predicted: Sequence[str],
    dense_predicted: Sequence[str],
    cases: Sequence[Case],
    *,
    model_id: str,
    backbone: str,
    teacher: str,
    precision: str,
    same_decisions: float | None,
    curve: list[CurvePoint],
    converged: bool,
) -> Audit:
    """`predicted` and `dense_predicted` follow the order of the dataset's test split."""
    truth = [item.label for item in dataset.split("test")]
    test, dense = measures.accuracy(truth, predicted), measures.accuracy(truth, dense_predicted)
    agreement = fmean(fate.score for fate in fates if fate.kept)
    found = [*findings.about_data(dataset), *findings.about_model(test, dense, agreement, cases)]
    found += findings.about_training(precision, same_decisions, converged)
    return Audit(
        format=FORMAT,
        model_id=model_id,
        backbone=backbone,
        teacher=teacher,
        precision=precision,
        same_decisions=same_decisions,
        curve=curve,
        synthetic=dataset.synthetic,
        images=dataset.counts(),
        accuracy=test.value,
        nec=bottleneck.nec,
        agreement=agreement,
        test=test,
        dense_probe=dense,
        findings=sorted(found, key=lambda finding: findings.SEVERITIES.index(finding.severity)),
        rules=measures.rules(bottleneck, truth, predicted),
        examples=[case.data() for case in cases],
        concepts=fates,
        skipped=dataset.skipped,
    )
