"""A rare class is learned, and the figures do not hide it."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from evidence import SPEC, audit_of
from sklearn.metrics import balanced_accuracy_score

from cbmflow import ConceptBottleneck, SparseHead
from cbmflow.audit import measures
from cbmflow.audit.baselines import Linear
from cbmflow.audit.record import Arrival, Lineage
from cbmflow.concepts.filters import Fate
from cbmflow.data.dataset import Dataset, Item
from cbmflow.editing.suggestions import suggest
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.params import HeadParams, ParamsFile
from cbmflow.report.pages import audit_page
from cbmflow.results import AuditResult

CLASSES = ["daisy", "rose", "tulip"]


def rows(rng, sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return rng.normal(size=(len(labels), 12)) + 2.2 * np.eye(len(sizes), 12)[labels], labels


def head(settings, train, val):
    return SparseHead(**{key: value for key, value in settings.for_estimator().items() if key != "rules"}).fit(
        *train, val
    )


def test_the_default_head_does_not_starve_a_rare_class():
    recalls = []
    for rng in map(np.random.default_rng, range(3)):
        train, val, (z, labels) = (rows(rng, sizes) for sizes in ([140, 140, 4], [30, 30, 1], [300] * 3))
        heads = (head(settings, train, val) for settings in (HeadParams(nec=3, class_weight="none"), HeadParams(nec=3)))
        recalls.append([np.bincount(labels, each.predict(z) == labels) / 300 for each in heads])
    plain, default = np.mean(recalls, axis=0)
    assert plain[2] < 0.4 and default[2] > 0.65
    assert default[:2].mean() > plain[:2].mean() - 0.08


@pytest.mark.parametrize("sizes", [[40, 40, 40], [60, 45, 30]])
def test_even_classes_get_the_unweighted_model(sizes):
    rng = np.random.default_rng(0)
    train, val = rows(rng, sizes), rows(rng, [9] * 3)
    default, plain = head(HeadParams(nec=3), train, val), SparseHead(3).fit(*train, val)
    assert default.coef_.tobytes() == plain.coef_.tobytes()
    assert default.intercept_.tobytes() == plain.intercept_.tobytes()


@pytest.mark.parametrize(("typed", "meant"), [("", "auto"), ("null", "auto"), ("None", None), ("balanced", "balanced")])
def test_an_empty_class_weight_is_the_default(tmp_path, typed, meant):
    path = tmp_path / "params.yaml"
    path.write_text(f"head:\n  class_weight: {typed}\n")
    file = ParamsFile(path)
    assert file.params().head.for_estimator()["class_weight"] == meant
    file.assign([f"head.class_weight={typed}"])
    path.write_bytes(file.render())
    assert ParamsFile(path).params().head.for_estimator()["class_weight"] == meant


def test_the_estimators_weight_nothing_by_default():
    assert SparseHead().class_weight is None and ConceptBottleneck().class_weight is None


def test_no_suggestion_gives_up_a_rare_class():
    z, labels = np.array([[-3.0]] * 95 + [[2.0]] * 5 + [[1.5]] * 3), np.array([0] * 100 + [1] * 3)
    model = z, labels, np.array([[0.0], [1.0]]), np.array([0.0, -1.0])
    assert [found.gain for found in suggest(*model, 5)] == [2]
    assert suggest(*model, 5, class_weight="auto") == []


def audited(sizes, wrong=(), group_size=None):
    """The audit of new images, of which the model gets the rows in `wrong` wrong."""
    truth = np.repeat(np.arange(3), sizes)
    names = [f"{n:04}" for n in range(len(truth))]
    items = [Item(path=n, label=CLASSES[k], sha256=n, split="test", group=n) for n, k in zip(names, truth, strict=True)]
    dataset = Dataset(images=items, skipped=[], columns={"site": dict.fromkeys(names, "lab")})
    if group_size:
        columns = dataset.columns | {"patient": {name: str(int(name) // group_size) for name in names}}
        dataset = dataset.model_copy(update={"columns": columns, "grouped_by": "patient"})
    answers = np.where(np.isin(np.arange(len(truth)), wrong), (truth + 1) % 3, truth)
    arrays = {"centre": np.zeros(6), "projection": np.eye(3, 6), "coef": 3 * np.eye(3), "intercept": np.zeros(3)}
    fates = [Fate(name, ["file"], [], True, None, 0.8, None, None) for name in "xyz"]
    # The model reads the first three features, and the dense probe the true class from the rest.
    features = dict(zip(names, np.hstack([np.eye(3)[answers], np.eye(3)[truth]]).astype("f4") - 1 / 3, strict=True))
    model, dense = Bottleneck(CLASSES, list("xyz"), arrays), Linear(np.eye(3, 6, 3), np.zeros(3))
    return audit_of(model, fates, dataset, features, {"dense": dense}, arrival=Arrival({}, {}, [], True))


def document(audit):
    return json.loads(json.dumps(audit.document), object_hook=lambda keys: SimpleNamespace(**keys))


def summary(audit):
    count = audit.document["images"]["test"]
    return AuditResult("it", 1, True, count, count, audit.verdict, audit.findings, audit.metrics, Path()).summary()


def first_screen(audit):
    lineage = Lineage(backbone=SPEC, teacher=SPEC, audit_seed=0, audited_with={}).model_dump()
    page = audit_page(audit.document | {"lineage": lineage}, [], None).decode()
    return " ".join(page.partition('<section id="verdict">')[2].partition("</section>")[0].split())


@pytest.mark.parametrize(
    ("sizes", "group_size", "classes", "words"),
    [
        ([30, 30, 1], None, ["tulip"], "'tulip' was tested on 1 image."),
        ([30, 4, 0], None, ["tulip", "rose"], "'tulip' was tested on no image."),
        ([50, 50, 20], 10, ["tulip"], "'tulip' was tested on 20 images from 2 groups"),
    ],
)
def test_a_class_with_too_few_test_images_is_a_warning(sizes, group_size, classes, words):
    audit = audited(sizes, group_size=group_size)
    (finding,) = (finding for finding in audit.findings if finding.kind == "untested_class")
    assert (finding.severity, finding.classes, audit.verdict.level) == ("warning", classes, "warning")
    assert words in finding.message


def test_uneven_classes_are_headed_by_balanced_accuracy():
    audit = audited([30, 30, 2], wrong=[61])
    truth = [0] * 30 + [1] * 30 + [2, 2]
    assert document(audit).balanced_accuracy == pytest.approx(balanced_accuracy_score(truth, [*truth[:-1], 0]))
    assert (
        audit.metrics["balanced_accuracy"] == document(audit).balanced_accuracy and document(audit).accuracy == 61 / 62
    )
    interval = f"{document(audit).balanced.low:.1%} to {document(audit).balanced.high:.1%}"
    for text in (summary(audit), first_screen(audit)):
        assert text.index("83.3%") < text.index(interval) < text.index("98.4%")


def test_even_classes_keep_the_plain_headline():
    audit = audited([9, 9, 8], wrong=[0])
    assert {finding.kind for finding in audit.findings if finding.severity != "info"} == {"unverified_concepts"}
    assert "balanced" not in summary(audit) + first_screen(audit)


def test_every_interval_of_an_audit_allows_for_groups():
    def widths(audit):
        site = next(column for column in audit.columns if column.name == "site")
        found = [audit.test, audit.balanced, audit.rules[0].accuracy, audit.rules[0].precision, site.slices[0].accuracy]
        found += [audit.calibration.bins[0].accuracy, audit.baselines[0].accuracy, audit.baselines[0].lead]
        return np.array([each.high - each.low for each in (*found, audit.importance[0], audit.drift[0])])

    alone, grouped = (document(audited([100] * 3, range(20), group_size)) for group_size in (None, 20))
    assert (widths(grouped) > 2 * widths(alone)).all()
    assert not any("interval" in line for line in grouped.not_checked)
    (weak,) = (finding for finding in grouped.findings if finding.kind == "weak_slice")
    assert "'patient' is '0'" in weak.message


@pytest.mark.parametrize("sizes", [[30, 30, 1], [300, 10], [100] * 9 + [8], [2] * 50])
@pytest.mark.parametrize("rare", [0.3, 0.6, 0.9])
def test_the_balanced_interval_holds_the_truth(sizes, rare):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    chances, units = np.append(np.full(len(sizes) - 1, 0.97), rare), np.arange(len(labels))
    found = [measures.balanced_accuracy(rng.random(len(labels)) < chances[labels], labels, units) for _ in range(150)]
    assert np.mean([each.low <= chances.mean() <= each.high for each in found]) >= 0.9
