"""The gate and the comparison of versions, on models whose every answer the test chooses."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from cbmflow.data.dataset import Dataset, Item
from cbmflow.data.updates import updates
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.params import PromotionParams
from cbmflow.promotion import changes, comparison, gate
from cbmflow.promotion.model_version import ModelVersion

CLASSES = list("abcde")
SPEC = EncoderSpec("backbone", "timm", "net", "repo", "0", "file", "0", {})
WATERMARK = {"label": "a", "kind": "watermark", "what": "a watermark", "severity": "critical"}


def item(name, label, split, **fields):
    return Item(**{"path": f"{label}/{name}", "sha256": name, "group": name, "label": label, "split": split} | fields)


def data(classes="abcd", count=50):
    return [
        item(f"{k}-{split}{n}", k, split) for k in classes for split in ("train", "val", "test") for n in range(count)
    ]


def version(number, images=None, wrong=(), shortcuts=(), guess=None):
    """It answers the letter that an image's hash starts with, but for the `wrong` ones, where that comes second."""
    images = data() if images is None else images
    classes = sorted({image.label for image in images})
    arrays = {"centre": np.zeros(5), "projection": np.eye(5), "intercept": np.zeros(len(classes))}
    arrays["coef"] = np.eye(5)[[CLASSES.index(label) for label in classes]]
    backbone = replace(SPEC, preprocess={"wrong": set(wrong), "guess": guess})
    model = backbone, Bottleneck(classes, CLASSES, arrays)
    return ModelVersion(str(number), number, model, Dataset(images=images, skipped=[]), {}, shortcuts)


def features(spec, hashes):
    assert not [sha256 for sha256 in hashes if "test" in sha256]
    rows = np.eye(5, dtype="f4")[[CLASSES.index(sha256[0]) for sha256 in hashes]]
    for row, sha256 in zip(rows, hashes, strict=True):
        if sha256 in spec.preprocess["wrong"]:
            row[CLASSES.index(spec.preprocess["guess"] or "ab"[sha256[0] == "a"])] = 2
    yield hashes, rows


def missing(count, classes="abcd"):
    return [f"{classes[n % len(classes)]}-val{n // len(classes)}" for n in range(count)]


def ruled(new, champion, best=None, **params):
    ruling = gate.judge(new, champion, best, features, PromotionParams(**params))
    return ruling.outcome, [check.kind for check in ruling.checks if check.result in ("hold", "fail")]


def test_the_margin():
    assert ruled(version(2, wrong=missing(2)), version(1)) == ("promoted", [])
    assert ruled(version(2, wrong=missing(3)), version(1)) == ("held", ["undecided"])
    assert ruled(version(2, wrong=missing(3)), version(1), margin=0.02) == ("promoted", [])
    assert ruled(version(2, wrong=missing(6)), version(1)) == ("rejected", ["accuracy"])


def test_one_image_of_a_few_decides_nothing():
    small = data(count=12)
    assert ruled(version(2, small, missing(1)), version(1, small)) == ("promoted", [])
    assert ruled(version(2, small, missing(1)), version(1, small), margin=0) == ("held", ["undecided"])
    assert ruled(version(2, small, missing(2)), version(1, small)) == ("held", ["undecided"])


def hesitant(model, scale=0.1):
    """With the same answers, and a higher log loss."""
    model.bottleneck.coef *= scale
    return model


def test_log_loss_decides_where_accuracy_cannot():
    small = data(count=12)
    assert ruled(hesitant(version(2, small)), version(1, small)) == ("held", ["undecided"])
    assert ruled(hesitant(version(2, small, missing(1))), version(1, small)) == ("rejected", ["accuracy"])
    large = data(count=100)
    assert ruled(hesitant(version(2, large)), version(1, large)) == ("promoted", [])


def test_a_failure_is_not_softened_by_a_lack_of_evidence():
    assert ruled(version(2, wrong=missing(3), shortcuts=[WATERMARK]), version(1))[0] == "rejected"


def misfiled(split, count=30):
    """Pictures of 'a', filed under 'b'."""
    return [item(f"a-new-{split}{n}", "b", split) for n in range(count)]


def test_added_labels_that_the_champion_disagrees_with_count_against_a_model():
    small, sound = data(count=12), [item(f"{k}-new{n}", k, "train") for k in "abcd" for n in range(100)]
    assert ruled(version(2, small + sound, missing(1)), version(1, small)) == ("promoted", [])
    for added in (misfiled("train"), misfiled("train", 200) + sound * 3):
        ruling = gate.judge(version(2, small + added, missing(1)), version(1, small), None, features, PromotionParams())
        assert ruling.outcome == "rejected" and "check those of 'b'." in ruling.reason
    assert ruled(version(2, small + misfiled("test"), missing(1)), version(1, small)) == ("promoted", [])


def test_more_images_of_a_hard_class_raise_no_doubt():
    added = [item(f"d-new{n}", "d", "train") for n in range(400)]
    wrong = missing(25, "d") + [image.sha256 for image in added[::2]]
    assert ruled(version(2, data() + added, [*wrong, "a-val0"]), version(1, wrong=wrong)) == ("promoted", [])


def test_wrong_new_labels_fix_nothing():
    learned = version(2, data() + misfiled("val"), missing(5, "a") + [image.sha256 for image in misfiled("val")])
    found = changes.compare(version(1), learned, features, splits=["val"])
    assert (found.compared, found.flipped) == (200, {"broken": 5, "fixed": 0, "still wrong": 0})


def in_groups(model, size):
    wards = {image.path: f"{image.label}{image.split}{n % 50 // size}" for n, image in enumerate(model.dataset.images)}
    model.dataset = model.dataset.model_copy(update={"columns": {"ward": wards}, "grouped_by": "ward"})
    return model


def test_one_group_that_goes_wrong_is_one_piece_of_evidence():
    assert ruled(version(2, wrong=missing(25, "d")), version(1)) == ("rejected", ["accuracy", "collapse"])
    ruling = gate.judge(
        in_groups(version(2, wrong=missing(25, "d")), 25), version(1), None, features, PromotionParams()
    )
    (lead,) = (check.lead for check in ruling.checks if check.lead)
    assert ruling.outcome == "held" and lead.low < lead.value < 0 < lead.high


def test_the_interval_of_log_loss_covers_with_groups():
    rng, units = np.random.default_rng(0), np.repeat(np.arange(10), 30)
    rises = [comparison.loss_rise(rng.normal(size=10)[units] + rng.normal(size=300), units) for _ in range(400)]
    assert 0.92 <= np.mean([rise.low < 0 < rise.high for rise in rises]) <= 0.98
    alone, reference = rng.normal(size=45), np.arange(45)
    rise = comparison.loss_rise(alone, reference)
    assert (rise.low, rise.high) == pytest.approx(tuple(stats.ttest_1samp(alone, 0).confidence_interval()))


def test_small_losses_do_not_add_up():
    versions, champion, best = {1: version(1)}, 1, None
    for number in range(2, 8):
        versions[number] = version(number, wrong=missing(number - 1))
        ruling = gate.judge(versions[number], versions[champion], versions.get(best), features, PromotionParams())
        if ruling.outcome == "promoted":
            champion, best = number, ruling.best
    assert (champion, best) == (3, 1) and "best past champion (version 1)" in ruling.reason
    assert ruling.best is None  # a person who overrides the gate resets the bar


def test_a_class_that_collapses_is_not_made_up_for_by_the_others():
    assert ruled(version(2, wrong=missing(20, "d")), version(1, wrong=missing(30, "abc"))) == ("rejected", ["collapse"])


def test_chance_flips_among_many_small_classes_are_no_collapse():
    rng, labels, alarms = np.random.default_rng(0), np.repeat(np.arange(100), 7).astype(str), 0
    for _ in range(100):
        theirs = rng.random(700) < 0.7
        ours = np.where(rng.random(700) < 0.3, rng.random(700) < 0.7, theirs)
        alarms += bool(comparison.collapsed(labels, ours, theirs, 0.3))
    assert alarms <= 2
    theirs[:7], ours[:7] = True, False
    assert comparison.collapsed(labels, ours, theirs, 0.3) == ["0"]


def test_only_a_new_critical_finding_counts():
    assert ruled(version(2, shortcuts=[WATERMARK]), version(1)) == ("rejected", ["findings"])
    assert ruled(version(2, shortcuts=[WATERMARK]), version(1, shortcuts=[WATERMARK])) == ("promoted", [])
    assert ruled(version(2, shortcuts=[WATERMARK | {"severity": "warning"}]), version(1)) == ("promoted", [])


def relabelled(count, split=""):
    chosen = [image for image in data() if image.label == "a" and split in image.split][:count]
    return [replace(image, label="b") if image in chosen else image for image in data()]


def test_what_is_held_for_a_person():
    assert ruled(version(2, relabelled(10)), version(1)) == ("promoted", [])
    assert ruled(version(2, relabelled(49, "test")), version(1)) == ("promoted", [])
    assert ruled(version(2, relabelled(30)), version(1)) == ("held", ["relabelling"])
    assert ruled(version(2, data("abc")), version(1)) == ("held", ["vanished_class"])
    assert ruled(version(2), version(1, data(count=7))) == ("held", ["comparable"])
    replaced = [replace(i, sha256=f"{i.sha256}new") if i.label == "d" else i for i in data()]
    assert ruled(version(2, replaced), version(1)) == ("held", ["comparable"])
    assert ruled(version(2), version(1), review=True) == ("held", ["review"])
    assert ruled(version(1), None, review=True) == ("held", ["review"])
    assert ruled(version(1), None) == ("promoted", [])


def test_a_new_class_is_held_only_if_it_costs_the_others():
    assert ruled(version(2, data("abcde")), version(1)) == ("promoted", [])
    assert ruled(version(2, data("abcde"), missing(8), guess="e"), version(1)) == ("held", ["accuracy"])
    assert ruled(version(2, data("abcde"), missing(8)), version(1)) == ("rejected", ["accuracy"])


def test_a_past_champion_that_shares_too_little_holds_nothing_up():
    assert ruled(version(3), version(2), version(1, data(count=2))) == ("promoted", [])
    partly = [image for image in data() if (image.label, image.split) != ("d", "val")]
    slipped = [version(number, wrong=missing(1)) for number in (3, 2)]
    assert gate.judge(*slipped, version(1, partly), features, PromotionParams()).best == 1


datasets = st.lists(
    st.builds(
        item,
        st.sampled_from("12345"),
        st.sampled_from("ab"),
        st.sampled_from(["train", "val", "val", "val", "test"]),
        path=st.sampled_from("pqrstuvw"),
        group=st.sampled_from("ghijklmn"),
    ),
    max_size=6,
    unique_by=lambda image: image.path,
).map(lambda images: Dataset(images=images, skipped=[]))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(datasets, datasets, st.booleans())
def test_what_is_compared_and_what_was_updated(old, new, same):
    new = old if same else new
    for image in comparison.comparable(old, new):
        for dataset in (old, new):
            copies = [other for other in dataset.images if other.sha256 == image.sha256 and other.split != "test"]
            assert {(other.split, other.label) for other in copies} == {("val", image.label)}
            assert image.group not in {other.group for other in dataset.split("train")}

    def files(images):
        return sorted((image.path, image.label, image.sha256) for image in images if image)

    found = list(updates(old, new))
    untouched = [image for image in old.images if image not in [update.before for update in found]]
    assert files(untouched + [update.after for update in found]) == files(new.images)
    assert not found or not same


@pytest.mark.parametrize(
    ("mix", "shift", "told"), [("abcd", 0, None), ("a", 0, None), ("a", 1.2, "'e' (unsupported) rose by 1.2")]
)
def test_new_images_of_one_class_are_no_drift(mix, shift, told):
    rng = np.random.default_rng(0)

    def noisy(spec, hashes):
        rows = 2 * np.eye(5)[[CLASSES.index(sha256[0]) for sha256 in hashes]] + rng.normal(size=(len(hashes), 5))
        rows[:, 4] += [shift * ("new" in sha256) for sha256 in hashes]
        yield hashes, rows.astype("f4")

    before = data(count=1000)
    after = before + [item(f"{k}-new{n}", k, "train") for k in mix for n in range(1500)]
    found = changes.compare(version(1, before), version(2, after), noisy).findings
    assert [told in finding.message for finding in found] == ([True] if told else [])
