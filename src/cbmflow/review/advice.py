"""Whether more answers about a concept would help."""

from typing import NamedTuple

from cbmflow.method.truth import LEAST_ANSWERS, TRUE_FROM, Truth

_PLENTY = 96
_WELL_TAUGHT = 48
_NEARLY_PERFECT = 0.95


class Advice(NamedTuple):
    text: str
    is_done: bool


def advise(truth: Truth | None, has_images_left: bool) -> Advice:
    count = truth.yes + truth.no if truth and truth.by == "person" else 0
    outcome = truth.outcome if truth and count else "open"
    found = {"holds": "The name holds.", "fails": "The name does not hold.", "open": "The answers do not settle it."}
    if not has_images_left:
        return Advice(f"{found[outcome]} No training image is left to ask about.", True)
    if not truth or count < LEAST_ANSWERS:
        return Advice(f"It takes {LEAST_ANSWERS - count} more answers, at least, to test the name.", False)
    if outcome == "holds" and truth.overall:
        if count >= _WELL_TAUGHT or truth.overall.value >= _NEARLY_PERFECT:
            return Advice("The name holds. More answers would hardly help.", True)
        return Advice("The name holds. More answers would still make it truer.", False)
    if outcome == "fails" and truth.overall:
        if count >= _PLENTY or (count >= _WELL_TAUGHT and truth.overall.high < TRUE_FROM):
            return Advice("The name does not hold, and more answers would not help. A retrain drops it.", True)
        return Advice("So far the name does not hold. More answers may yet teach it.", False)
    if count >= _PLENTY:
        side = "rare" if truth.yes < truth.no else "common"
        return Advice(f"It is too {side} in these images to settle. More answers would hardly help.", True)
    return Advice(f"Not settled yet: that takes more images {'with' if truth.yes < truth.no else 'without'} it.", False)
