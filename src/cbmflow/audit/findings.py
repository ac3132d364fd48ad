"""What a reader should know before trusting the figures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from cbmflow.audit.cases import Case
from cbmflow.audit.fidelity import LEAST_SAME_DECISIONS
from cbmflow.audit.measures import Accuracy
from cbmflow.concepts.filters import PAPER_AGREEMENT
from cbmflow.data.dataset import Dataset, Item

SEVERITIES = ("critical", "warning", "info")
_COSTLY_GAP = 0.05
_FEW_TEST_IMAGES = 100
_CRITICAL_LEAK = 0.05


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Literal["info", "warning", "critical"]
    message: str


def about_data(dataset: Dataset) -> Iterator[Finding]:
    groups: dict[str, list[Item]] = defaultdict(list)
    for item in dataset.images:
        groups[item.group].append(item)
    if leaks := [copies for copies in groups.values() if len({item.split for item in copies}) > 1]:
        tested = sum(item.split == "test" for copies in leaks for item in copies)
        yield Finding(
            "split_leak",
            "critical" if tested >= _CRITICAL_LEAK * dataset.counts()["test"] else "warning",
            f"{len(leaks)} picture(s) lie in more than one split, such as {_example(leaks[0], 'split')}. Accuracy "
            "may look better than it is. Keep each picture in one split.",
        )
    if clashes := [copies for copies in groups.values() if len({item.label for item in copies}) > 1]:
        yield Finding(
            "label_error",
            "warning",
            f"{len(clashes)} picture(s) appear under more than one label, such as {_example(clashes[0], 'label')}. "
            "Remove the copy whose label is wrong.",
        )
    if dataset.skipped:
        yield Finding(
            "skipped_files",
            "warning",
            f"{len(dataset.skipped)} file(s) were skipped; the report lists them. Repair or remove them.",
        )


def _example(copies: list[Item], differing: str) -> str:
    return " and ".join({getattr(item, differing): item.path for item in copies}.values())


def about_model(accuracy: Accuracy, dense: Accuracy, agreement: float, cases: Sequence[Case]) -> Iterator[Finding]:
    if dense.value - accuracy.value > _COSTLY_GAP and accuracy.high < dense.value:
        yield Finding(
            "weak_concepts",
            "warning",
            f"The concepts cost {100 * (dense.value - accuracy.value):.1f} points against a dense probe on the same "
            "features. Raise head.nec or concepts.samples, or describe the data in concepts.domain.",
        )
    if agreement < PAPER_AGREEMENT:
        yield Finding(
            "weak_concepts",
            "warning",
            f"The concepts agree poorly with CLIP ({agreement:.2f} on average), so their names may not say what they "
            "measure. Add images, or use the teacher as the backbone.",
        )
    if accuracy.images < _FEW_TEST_IMAGES:
        yield Finding(
            "small_test_split",
            "info",
            f"With {accuracy.images} test images, accuracy could be anywhere from {accuracy.low:.0%} to "
            f"{accuracy.high:.0%}. Add images to narrow that.",
        )
    if poor := sum(not case.lime_fits for case in cases):
        yield Finding(
            "unstable_explanation",
            "info",
            f"LIME fits the model poorly on {poor} of {len(cases)} examples. Do not rely on the maps marked so.",
        )


def about_training(precision: str, same_decisions: float | None, converged: bool) -> Iterator[Finding]:
    if not converged:
        yield Finding(
            "not_converged",
            "warning",
            "The solver stopped short of the best head; the metric head_gap says by how much at most. Lower head.nec, "
            "or raise head.lam.",
        )
    if same_decisions is not None and same_decisions < LEAST_SAME_DECISIONS:
        yield Finding(
            "reduced_precision",
            "warning",
            f"On a machine without {precision}, about {1 - same_decisions:.1%} of decisions would change. If the model "
            "is to run on one, retrain with --set backbone.precision=fp32.",
        )
