"""Whether a new version may become the champion. Nothing here looks at a test image."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

from cbmflow.audit import measures
from cbmflow.audit.findings import Verdict
from cbmflow.params import PromotionParams
from cbmflow.promotion import comparison
from cbmflow.promotion.comparison import ROUNDING, AddedLabels, Comparison
from cbmflow.promotion.model_version import Features, ModelVersion
from cbmflow.prose import counted, quoted

UNDECIDED = "undecided"
"""The kind of a hold for want of evidence."""
_LEAST_RELABELLED = 3
_EVIDENCE_IMAGES = 2000
_LOSS_A_MARGIN = 3
"""A model's log loss is about three times its share of wrong answers."""


class GateCheck(BaseModel):
    kind: str
    result: Literal["pass", "fail", "hold", "skip"]
    message: str
    against: int | None = None
    images: int | None = None
    lead: measures.Lead | None = None
    """In accuracy, over the version `against`."""


class Ruling(BaseModel):
    outcome: Literal["promoted", "held", "rejected"]
    reason: str
    checks: list[GateCheck]
    champion: int | None
    """At the time."""
    best: int | None
    """The past champion that later versions must also match while this one is champion. None if it is the best."""
    settings: PromotionParams

    def qualify(self, verdict: Verdict) -> Verdict:
        """A version that the gate doubts is never clear, whatever its own audit found."""
        doubts = any(check.result in ("hold", "fail") and check.kind != "review" for check in self.checks)
        if verdict.level != "clear" or not doubts:
            return verdict
        deed = "rejected this version" if self.outcome == "rejected" else "held this version for a person to decide"
        return Verdict("warning", f"The gate {deed}, so read why before you use it")


def judge(
    new: ModelVersion,
    champion: ModelVersion | None,
    best: ModelVersion | None,
    features: Features,
    params: PromotionParams,
) -> Ruling:
    checks = []
    if not champion:
        checks.append(GateCheck(kind="first", result="pass", message="There is no champion to compare it with."))
    elif champion.dataset and champion.dataset.synthetic and new.dataset and not new.dataset.synthetic:
        checks.append(GateCheck(kind="first", result="pass", message="The champion was trained on the sample."))
    else:
        checks += _about_classes(new, champion, params)
        checks += _paired(new, champion, f"the champion (version {champion.number})", "hold", features, params)
        if best:
            checks += _paired(new, best, f"the best past champion (version {best.number})", "skip", features, params)
        checks += _evidence(new, champion, features, params.evidence_drop)
        checks.append(_findings(new, champion))
    return rule(checks, champion.number if champion else None, params)


def rule(checks: list[GateCheck], champion: int | None, params: PromotionParams) -> Ruling:
    """A hold comes before a failure, as its cause makes the comparison doubtful too. A lack of evidence does not."""
    checks = [check for check in checks if check.kind != "review"]  # they may be an earlier ruling's
    if params.review:
        checks.append(GateCheck(kind="review", result="hold", message="promotion.review holds every model."))
    telling = [check for check in checks if check.result in ("hold", "fail")]
    if any(check.result == "fail" for check in telling):
        telling = [check for check in telling if check.kind != UNDECIDED]
    results = {check.result for check in telling}
    telling = telling or [check for check in checks if check.kind in ("first", "restored", "accuracy")]
    # A person who promotes it in spite of a check has accepted the loss, so that rival is no longer the bar.
    waived = {check.against for check in checks if check.result in ("hold", "fail")}
    ahead = [c.against for c in checks if c.lead and c.lead.value < 0 and c.against not in waived]
    return Ruling(
        outcome="held" if "hold" in results else "rejected" if "fail" in results else "promoted",
        reason=" ".join(check.message for check in telling),
        checks=checks,
        champion=champion,
        best=ahead[-1] if ahead else None,  # the best past champion is checked last
        settings=params,
    )


def _about_classes(new: ModelVersion, champion: ModelVersion, params: PromotionParams) -> Iterator[GateCheck]:
    if vanished := sorted(set(champion.classes) - set(new.classes)):
        yield GateCheck(kind="vanished_class", result="hold", message=f"The data no longer has {quoted(vanished)}.")
    if not champion.dataset or not new.dataset:
        return
    before, after = map(comparison.labels_by_content, (champion.dataset, new.dataset))
    shared = [(label, after[sha256]) for sha256 in before.keys() & after.keys() for label in before[sha256]]
    sizes, moved = Counter(label for label, _ in shared), Counter(label for label, now in shared if label not in now)
    heavy = sorted(
        k for k, count in moved.items() if count >= _LEAST_RELABELLED and count > params.relabelled * sizes[k]
    )
    message = (
        f"The label changed on {moved.total()} of the {len(shared)} training and validation images in both versions"
    )
    if heavy:
        message += (
            f", including {sum(moved[k] for k in heavy)} of the {sum(sizes[k] for k in heavy)} of {quoted(heavy)}"
        )
    yield GateCheck(kind="relabelling", result="hold" if heavy else "pass", message=f"{message}.")


def _paired(
    new: ModelVersion,
    old: ModelVersion,
    name: str,
    if_few: Literal["hold", "skip"],
    features: Features,
    params: PromotionParams,
) -> Iterator[GateCheck]:
    def incomparable(message: str) -> GateCheck:
        return GateCheck(kind="comparable", result=if_few, message=message, against=old.number)

    if not old.dataset or not new.dataset:
        yield incomparable(f"DVC's cache lacks the data of {name}, so the two cannot be compared.")
        return
    items = comparison.comparable(old.dataset, new.dataset.without_held_out(old.spent | new.spent))
    if len(items) < params.min_images:
        few = counted(len(items), "validation image is", "validation images are")
        yield incomparable(f"Only {few} shared with {name}; promotion.min_images is {params.min_images}.")
        return
    if unmatched := sorted((set(old.classes) & set(new.classes)) - {item.label for item in items}):
        yield incomparable(f"No validation image of {quoted(unmatched)} is shared with {name}.")

    compared = comparison.compare(new, old, items, new.dataset.units(items), features)
    added = comparison.added_labels(old, old.dataset, new.dataset, compared, features)
    new_classes = sorted(set(new.classes) - set(old.classes))
    for check in (
        _accuracy(compared, added, new_classes, name, params.margin),
        _collapse(compared, name, params.class_drop),
    ):
        yield check.model_copy(update={"against": old.number})


def _accuracy(
    compared: Comparison, added: AddedLabels | None, new_classes: list[str], name: str, margin: float
) -> GateCheck:
    """A few images rarely show whether accuracy has fallen. Log loss and the added labels then have to bear it out."""
    lead, loss, images = compared.lead, compared.loss, len(compared.labels)
    scores = (
        f"On {images} validation images it scores {compared.new_right.mean():.1%}, and {name} "
        f"{compared.old_right.mean():.1%}"
    )
    change = f"{abs(loss.value):.2f} {'higher' if loss.value > 0 else 'lower'}"
    signs = f"Its log loss is {change if round(loss.value, 2) else 'about the same'}."
    doubtful = added.doubtful if added else []
    if added and doubtful:
        signs += (
            f" Of {added.images} added images, {name} agrees with the label of {added.agreed}: check those of "
            f"{quoted(doubtful)}."
        )

    def check(result: Literal["pass", "fail", "hold"], message: str, kind: str = "accuracy") -> GateCheck:
        return GateCheck(kind=kind, result=result, message=message, images=images, lead=lead)

    if lead.low >= -margin - ROUNDING:
        return check("pass", f"{scores}.")
    # One image is the least that a loss can be, and on a small split that alone is more than the margin.
    least_lead = -max(margin, 1 / images if margin else 0) - ROUNDING
    most_loss = _LOSS_A_MARGIN * margin + ROUNDING
    if lead.value >= least_lead and loss.value <= (ROUNDING if doubtful else most_loss):
        return check("pass", f"{scores}. {signs}")
    if lead.value < -margin - ROUNDING:
        if new_classes and compared.lead_among_shared.value >= least_lead:
            return check("hold", f"{scores}, but only as it now also answers {quoted(new_classes)}.")
        if lead.high < 0 or loss.low > most_loss or doubtful:
            return check("fail", f"{scores}: worse by more than the margin of {margin:.1%}. {signs}")
    return check("hold", f"{scores}. {signs} That does not settle whether it is worse.", UNDECIDED)


def _collapse(compared: Comparison, name: str, drop: float) -> GateCheck:
    labels, ours, theirs = compared.labels, compared.new_right, compared.old_right
    if not (fallen := comparison.collapsed(labels, ours, theirs, drop)):
        return GateCheck(kind="collapse", result="pass", message=f"No class collapses beside {name}.")
    rows = labels == fallen[0]
    message = (
        f"It collapses on {quoted(fallen)}: of {rows.sum()} validation images of '{fallen[0]}' it gets "
        f"{ours[rows].sum()} right, and {name} {theirs[rows].sum()}."
    )
    if comparison.collapsed(labels, ours, theirs, drop, compared.units):
        return GateCheck(kind="collapse", result="fail", message=message)
    return GateCheck(kind=UNDECIDED, result="hold", message=f"{message} They come from too few groups to be sure.")


def _evidence(new: ModelVersion, champion: ModelVersion, features: Features, drop: float) -> Iterator[GateCheck]:
    """Each on its own validation images."""
    if not new.dataset or not champion.dataset or set(champion.bottleneck.evidence) == {"unsupported"}:
        return
    ours = new.named_share(new.dataset.split("val")[:_EVIDENCE_IMAGES], features)
    theirs = champion.named_share(champion.dataset.split("val")[:_EVIDENCE_IMAGES], features)
    message = f"Names that hold carry {ours:.0%} of its decisions, and {theirs:.0%} of the champion's."
    yield GateCheck(kind="evidence", result="hold" if theirs - ours > drop else "pass", message=message)


def _findings(new: ModelVersion, champion: ModelVersion) -> GateCheck:
    if not (fresh := sorted(new.critical.keys() - champion.critical.keys())):
        return GateCheck(
            kind="findings", result="pass", message="Training and validation data have no new critical finding."
        )
    labels = sorted({label for label, _ in fresh})
    message = f"The audit found a new critical shortcut in {quoted(labels)}: {new.critical[fresh[0]]}."
    return GateCheck(kind="findings", result="fail", message=message)
