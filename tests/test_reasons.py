"""What the report says of one decision, and of where a concept is."""

from types import SimpleNamespace

import numpy as np
import pytest
from torchvision.transforms import CenterCrop, Resize

from cbmflow.audit.findings import Verdict
from cbmflow.audit.outlines import frame_of, outline, with_bands_hidden
from cbmflow.audit.reasons import against, printed_value
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.params import PromotionParams
from cbmflow.promotion.gate import GateCheck, rule


@pytest.mark.parametrize("rectified", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_a_flip_holds_as_printed_and_a_lead_adds_up(seed, rectified):
    rng, names = np.random.default_rng(seed), list("abcdefg")
    arrays = {
        "centre": np.zeros(7),
        "projection": np.eye(7),
        "coef": 3 * rng.normal(size=(5, 7)),
        "intercept": rng.normal(size=5),
    }
    model, z = Bottleneck(list("VWXYZ"), names, arrays, rectified), rng.normal(size=7).astype("f4")
    flip = model.flips(z).one_concept
    moved = model.overridden({flip.changes[0].concept: float(printed_value(model, z.astype(float), flip))})
    assert moved.decide(z[None])[0].label == flip.label
    logits = model.logits(z[None])[0]
    lost = against(model, z.astype(float), model.classes[logits.argmin()])
    assert lost["bias"] + sum(term["lead"] for term in lost["terms"]) == pytest.approx(np.ptp(logits), abs=1e-4)
    missed = list(map(names.index, lost["missed"]))
    assert (model.coef[logits.argmin(), missed] > 0).all() and (z[missed] < 0.25).all()


def test_an_outline_lies_on_the_whole_picture_where_the_backbone_saw_the_concept():
    cropping = SimpleNamespace(view=lambda image: np.asarray(CenterCrop(100)(Resize(100)(image))))
    view = np.zeros((100, 100, 3), np.uint8)
    view[20:40, 60:100] = 255
    activations = np.array([each[20:40, 60:100].mean() / 64 for each in with_bands_hidden(view)])
    found = outline(activations, frame := frame_of(cropping, (800, 400)))
    assert (found.width, found.height) == (200, 100) and found.box == pytest.approx((110, 20, 150, 40), abs=1)
    assert outline(np.full(10, 2.0), frame) is None


def test_a_version_that_the_gate_doubts_is_never_clear():
    def level(result, own="clear", review=False):
        ruling = rule([GateCheck(kind="accuracy", result=result, message="")], 1, PromotionParams(review=review))
        return ruling.qualify(Verdict(own, "")).level

    assert [level(result) for result in ("pass", "hold", "fail")] == ["clear", "warning", "warning"]
    assert (level("pass", review=True), level("hold", "critical")) == ("clear", "critical")
