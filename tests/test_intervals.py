"""Intervals that hold the truth when images come in groups."""

import numpy as np
import pytest
from scipy.stats import binomtest

from cbmflow.audit import measures
from cbmflow.audit.checks import classifier, drift
from cbmflow.data.dataset import Dataset, Item
from cbmflow.editing import suggestions
from cbmflow.method.bottleneck import Bottleneck

LAYOUTS = [[30], [30] * 2, [30] * 3, [30] * 10, [2, 3, 5, 8, 12, 20, 25, 30, 45, 150], [50] + [1] * 100]
TRIALS = 400


def draw(rng, units, mean, correlation):
    weight = 1 / correlation - 1
    return rng.random(len(units)) < rng.beta(mean * weight, (1 - mean) * weight, units.max() + 1)[units]


def coverage(found, truth):
    return np.mean([each.low <= truth <= each.high for each in found])


@pytest.mark.parametrize("sizes", LAYOUTS, ids=lambda sizes: f"{len(sizes)} groups")
@pytest.mark.parametrize(("mean", "correlation"), [(0.8, 0.05), (0.8, 0.3), (0.7, 0.7), (0.98, 0.05), (0.98, 0.5)])
def test_intervals_hold_the_truth_when_images_come_in_groups(sizes, mean, correlation):
    rng, units = np.random.default_rng(1), np.repeat(np.arange(len(sizes)), sizes)
    scores, leads = [], []
    for _ in range(TRIALS):
        old, lost, won = (draw(rng, units, chance, correlation) for chance in (mean, 0.03, 0.4))
        scores.append(measures.accuracy(old, units))
        leads.append(measures.lead(np.where(old, ~lost, won), old, units))
    assert coverage(scores, mean) >= 0.9
    assert coverage(leads, (1 - mean) * 0.4 - mean * 0.03) >= 0.9
    assert all(each.low <= each.value <= each.high for each in scores + leads)


@pytest.mark.parametrize("correlation", [0.01, 0.3])
def test_they_are_not_much_wider_than_they_must_be(correlation):
    rng, units = np.random.default_rng(2), np.repeat(np.arange(10), 30)
    found = [measures.accuracy(draw(rng, units, 0.8, correlation), units) for _ in range(TRIALS)]
    needed = 2 * np.quantile([abs(each.value - 0.8) for each in found], 0.95)
    assert np.mean([each.high - each.low for each in found]) < 1.4 * needed


@pytest.mark.parametrize(("count", "images"), [(0, 1), (1, 1), (0, 9), (7, 9), (300, 300), (241, 300)])
def test_single_images_get_wilsons_interval(count, images):
    right, units = np.arange(images) < count, np.arange(images)
    found, reference = measures.accuracy(right, units), binomtest(count, images).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx((reference.low, reference.high), abs=1e-12)
    assert found == measures.accuracy(right)
    other = np.roll(right, 2)
    assert measures.lead(right, other, units) == measures.lead(right, other)


@pytest.mark.parametrize("groups", [1, 3, 10])
@pytest.mark.parametrize("correlation", [0.05, 0.2, 0.7])
def test_other_groups_of_the_same_kind_are_no_drift(groups, correlation):
    rng, units = np.random.default_rng(3), np.repeat(np.arange(groups), 30)
    arrays = {"centre": np.zeros(8), "projection": np.eye(8), "coef": np.eye(2, 8), "intercept": np.zeros(2)}
    model, covered = Bottleneck(["a", "b"], list("stuvwxyz"), arrays), []
    for _ in range(100):
        shared, own = rng.normal(size=(groups, 8)), rng.normal(size=(len(units), 8))
        z = (correlation**0.5 * shared[units] + (1 - correlation) ** 0.5 * own).astype("f4")
        covered.append(drift.shifts(model, z, np.inf, units=units)[0].assured <= 0)
    assert np.mean(covered) >= 0.9
    assert drift.shifts(model, z + 6 * np.eye(8, dtype="f4")[0], 1000, units=units)[0].low > 1


def test_what_mends_one_group_is_no_sure_gain():
    units, labels = np.repeat(np.arange(10), 30), np.ones(300, dtype=int)
    model = np.where(units == 0, 1.0, 0)[:, None], labels, np.array([[2.0], [0]]), np.array([0, 1.0]), np.zeros((2, 1))
    assert suggestions.score(*model).lead.low > 0 > suggestions.score(*model, units).lead.low


def test_the_backbones_own_classifier_is_scored_by_group():
    units, labels = np.repeat(np.arange(10), 30), np.arange(300) % 2
    scores, answers = np.eye(2)[labels], np.where(units == 0, 1 - labels, labels)
    found = classifier.compare(scores, labels, scores, answers, labels, 2, units)
    assert found.agreement == measures.accuracy(units > 0, units)
    assert found.accuracy.low < 0.8


def item(path, group, label="a", split="test"):
    return Item(path=path, label=label, sha256=path, split=split, group=group)


def parts(units):
    return sorted(np.flatnonzero(units == unit).tolist() for unit in set(units))


def test_a_unit_is_the_users_group_joined_with_copies():
    items = [item(*pair) for pair in zip("abcdefg", "1233456", strict=True)]
    patients = {"a": "Ann", "b": "ann", "c": "Ann", "d": "Bo", "e": "Bo", "f": "", "g": ""}
    dataset = Dataset(images=items, skipped=[], columns={"patient": patients})
    assert parts(dataset.units(items)) == [[0], [1], [2, 3], [4], [5], [6]]
    assert parts(dataset.model_copy(update={"grouped_by": "patient"}).units(items)) == [[0, 1, 2, 3, 4], [5], [6]]
    assert len(dataset.units([])) == 0
