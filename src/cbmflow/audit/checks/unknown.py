"""How many of the audited images the model declines, as unlike its training images."""

from dataclasses import dataclass

import numpy as np

from cbmflow.audit import measures
from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence
from cbmflow.audit.measures import Accuracy
from cbmflow.data.dataset import Item

_SHOWN = 24
_MANY = 0.03


@dataclass(frozen=True)
class DeclinedImage:
    image: Item
    nearest: str


@dataclass(frozen=True)
class Declined:
    count: int
    share: float
    examples: list[DeclinedImage]
    answered: Accuracy | None
    """On the labelled images that it did not decline."""


class UnknownCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        if not evidence.model.bottleneck.familiarity:
            line = "Whether an image is unlike the training images: this model gives every image a class."
            return CheckResult(data={"declined": None}, not_checked=[line])
        declined = np.array([row.unknown for row in evidence.predictions])
        share, rows = measures.accuracy(declined, evidence.units), np.flatnonzero(declined)[:_SHOWN].tolist()
        examples = [DeclinedImage(evidence.test[row], evidence.predictions[row].predicted) for row in rows]
        found = Declined(int(declined.sum()), share.value, examples, evidence.accuracy(~declined))
        result = CheckResult(data={"declined": found}, metrics={"declined": share.value})
        if share.low > _MANY or (evidence.new and found.count):
            result.report(
                "unknown_images",
                "warning" if share.low > _MANY else "info",
                f"The model declines {found.count} of the {len(declined)} images ({share.value:.1%}) as unlike its "
                "training images.",
                "Look at them. If it should know such images, add some to the data and train again.",
            )
        return result
