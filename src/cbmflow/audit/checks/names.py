"""How far the explanations hold: the share of the decisions that rests on each kind of name."""

from collections.abc import Iterator, Mapping

import numpy as np

from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.checks.controls import CONTROLS
from cbmflow.audit.evidence import Evidence
from cbmflow.audit.findings import Finding
from cbmflow.concepts.evidence import LEAST_IMAGES
from cbmflow.concepts.filters import Fate, FilteredConcepts
from cbmflow.matrices import spans
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.method.standing import Standing
from cbmflow.prose import counted, quoted

KIND = "unverified_concepts"
_MOSTLY = 0.5
_BETTER_TEACHER = (
    "Say what the images show in concepts.domain, or set teacher.model to one from their field, such as "
    "hf-hub:imageomics/bioclip. Or teach the names yourself, with: cbmflow review"
)


def findings(model: Bottleneck, filtered: FilteredConcepts, shares: Mapping[Standing, float]) -> Iterator[Finding]:
    in_use = np.count_nonzero(model.coef, axis=0).tolist()
    doubted = [
        name
        for name, e, used in zip(model.concepts, model.evidence, in_use, strict=True)
        if used and e == "unsupported"
    ]
    if not (test := filtered.test):
        message = "No concept's name was tested, so the explanations may be exact sums of false names."
        if "confirmed" in model.evidence:
            message = "Only the names that people answered about were tested, so the others may be false."
        yield Finding(
            KIND,
            "warning",
            message,
            f"Train with teacher.second set to auto, on {LEAST_IMAGES} training images or more.",
        )
    elif doubted:
        yield Finding(
            KIND,
            "warning",
            f"{shares['unsupported']:.0%} of the decisions rests on names that nothing bears out: {quoted(doubted)}.",
            "Check them with cbmflow review, and undo the pin or rename of any that does not hold.",
        )
    if test and not test.understood:
        tested = [fate for fate in filtered.concepts if fate.support is not None]
        held = sum(fate.evidence == "supported" for fate in tested)
        is_taught = shares["confirmed"] >= _MOSTLY and not shares["supported"] + shares["unsupported"]
        outcome = f"{held} of {counted(len(tested), 'name', 'names')} passed the test"
        yield Finding(
            "taught_concepts" if is_taught else KIND,
            "info" if is_taught else "warning",
            "The teacher does not understand these images: "
            + ("every name in use was taught and confirmed by people's answers." if is_taught else f"{outcome}."),
            "Teach any further name too, with: cbmflow review" if is_taught else _BETTER_TEACHER,
        )
    if shares["unnamed"] >= _MOSTLY:
        yield Finding(
            "unnamed_patterns",
            "info",
            f"The model is mostly unnamed patterns, which carry {shares['unnamed']:.0%} of its decisions.",
            "Judge each by its pictures, and name it with: cbmflow review",
        )


def _is_lost(fate: Fate) -> bool:
    is_listed = not {"file", "labels"}.isdisjoint(fate.sources)
    return is_listed and not fate.kept and fate.dropped_by not in ("ban", "rename")


def _about_losses(filtered: FilteredConcepts) -> Iterator[Finding]:
    if lost := [f for f in filtered.concepts if _is_lost(f)]:
        yield Finding(
            "dropped_concepts",
            "info",
            f"Your list loses {counted(len(lost), 'concept', 'concepts')}: {quoted([f.concept for f in lost], 30)}.",
            "`cbmflow concepts` says why, and `cbmflow edit --pin` keeps one.",
        )


class NameCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        model, filtered, features = evidence.model.bottleneck, evidence.model.filtered, evidence.features
        shares = model.evidence_share(features[rows] for rows in spans(features.shape[0], 2048))
        result = CheckResult([*findings(model, filtered, shares), *_about_losses(filtered)])
        if not CONTROLS.keys() & evidence.baselines.keys():
            result.report(
                KIND,
                "warning",
                "This audit has no controls, so nothing shows that the concepts do better than meaningless ones.",
                "Train with audit.controls set to true, and audit the registered version: a folder has none.",
            )
        result.data = {"evidence_share": shares, "name_test": filtered.test, "rectified": model.rectified}
        result.metrics = {f"evidence_{standing}": share for standing, share in shares.items()}
        return result
