"""Backgrounds that give a class away."""

from collections.abc import Iterator, Sequence

from cbmflow.audit.backgrounds import BackgroundTest
from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence
from cbmflow.audit.findings import Finding
from cbmflow.prose import quoted

_FLIPPED = 0.09
"""Of the subjects that were given the class's backgrounds."""


def is_relied_on(test: BackgroundTest) -> bool:
    return test.reliance.flipped >= _FLIPPED * test.reliance.images and test.reliance.raised > 0


def findings(tests: Sequence[BackgroundTest], is_banned: bool) -> Iterator[Finding]:
    if relied := sorted(filter(is_relied_on, tests), key=lambda test: -test.reliance.flipped):
        first, labels = relied[0], [test.label for test in relied]
        step = "Add images of each class on other backgrounds, and train again."
        yield Finding(
            "shortcut",
            "warning",
            f"The model relies on the background to tell {quoted(labels, 6)}. Put on backgrounds of '{first.label}', "
            f"{first.reliance.flipped} of {first.reliance.images} subjects of other classes were taken for that class.",
            step if is_banned else f"{step} Failing that, use: cbmflow edit --ban background",
            labels,
        )
    elif tests:
        labels = [test.label for test in tests]
        yield Finding(
            "telling_backgrounds",
            "info",
            f"The surroundings alone tell {quoted(labels)} from the others, but swapping them changes few answers.",
            "Check again after each retrain, as a later model may rely on them.",
            labels,
        )


class BackgroundCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        survey, tests = evidence.backgrounds, evidence.background_tests
        if survey.why_not or not survey.told:
            why = survey.why_not or "that is tested on the training images, if audit.backgrounds is true"
            return CheckResult(data={"backgrounds": None}, not_checked=[f"Telling backgrounds: {why}."])
        is_banned = any(kind == "background" for status in evidence.model.edit_statuses for _, kind in status.erased)
        described = [vars(test) | {"relied_on": is_relied_on(test)} for test in tests]
        result = CheckResult(findings(tests, is_banned), metrics={"background_accuracy": survey.accuracy})
        result.data = {"backgrounds": {"accuracy": survey.accuracy, "told": survey.told, "tests": described}}
        if unseen := [label for label in evidence.classes if label not in survey.told]:
            result.not_checked = [f"The backgrounds of {quoted(unseen)}, which are among the smallest classes."]
        return result
