"""Intervals that hold the truth when images come in groups."""

import numpy as np
import pytest
from scipy.stats import binomtest

from cbmflow.audit import measures
from cbmflow.data.dataset import Dataset, Item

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
