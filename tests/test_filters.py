import numpy as np
import pytest

from cbmflow.concepts import filters
from cbmflow.concepts.pool import Concept
from cbmflow.encoders.text import unit
from cbmflow.params import FilterParams


def test_wording_filters_record_score_and_threshold():
    pool = [
        Concept("x" * 30, []),
        Concept("x" * 31, []),
        Concept("The Daisies", []),
        Concept("a rose", []),
        Concept("a field of roses", [], ["roses"]),
        Concept("rosemary", [], ["roses"]),
        Concept("orange petals", [], ["daisy"]),
    ]
    assert filters.by_wording(pool, ["daisy", "orange", "roses"], FilterParams()) == {
        "x" * 31: filters.Drop("length", 31, 30),
        "The Daisies": filters.Drop("class_similarity", 1, 0.85, "daisy"),
        "a rose": filters.Drop("class_similarity", 1, 0.85, "roses"),
        "a field of roses": filters.Drop("class_similarity", 1, 0.85, "roses"),
    }


def test_a_concept_is_compared_with_the_class_of_the_same_index():
    drops = filters.like_a_class(["p", "q"], ["a", "b"], np.array([[0.9, 0.1], [0.2, 0.3]]), 0.85)
    assert drops == {"p": filters.Drop("class_similarity", 0.9, 0.85, "a")}


def test_the_more_typical_twin_stays():
    similarity = np.array([[1, 0.95, 0.1], [0.95, 1, 0.5], [0.1, 0.5, 1]])
    assert filters.like_another(list("abc"), similarity, 0.9) == {
        "a": filters.Drop("concept_similarity", 0.95, 0.9, "b")
    }


@pytest.mark.parametrize("seed", range(5))
def test_twins_are_resolved_the_same_in_any_order(seed):
    rng = np.random.default_rng(seed)
    vectors, names, order = unit(rng.normal(size=(40, 3))), np.array([f"c{i}" for i in range(40)]), rng.permutation(40)
    similarity = vectors @ vectors.T
    drops = filters.like_another(names.tolist(), similarity, 0.9)
    assert drops and drops == filters.like_another(names[order].tolist(), similarity[np.ix_(order, order)], 0.9)
    kept = [i for i, name in enumerate(names) if name not in drops]
    assert np.triu(similarity[np.ix_(kept, kept)], 1).max() < 0.9


def test_presence_is_the_mean_of_the_top_five():
    rng = np.random.default_rng(0)
    images, texts = unit(rng.normal(size=(9000, 8))), unit(rng.normal(size=(4, 8)))
    scores = [drop.score for drop in filters.absent("abcd", images, texts, 1).values()]
    np.testing.assert_allclose(scores, np.sort(images @ texts.T, axis=0)[-5:].mean(axis=0))


@pytest.mark.parametrize("count", [100, 10_000, 1_000_000])
@pytest.mark.parametrize(("offset", "spread"), [(0.22, 0.02), (0.0, 0.03), (0.6, 0.002)])
def test_auto_presence_works_for_any_teacher_and_size(count, offset, spread):
    scores = np.random.default_rng(0).standard_normal((count, 12), dtype=np.float32)
    scores[:, 0] -= 4.5
    assert list(filters.absent("abcdefghijkl", offset + spread * scores, np.eye(12), "auto")) == ["a"]


def test_auto_agreement_follows_the_pool_between_a_floor_and_the_papers_cutoff():
    names, low = list("abcde"), np.array([0.12, 0.25, 0.3, 0.3, 0.35])
    assert list(filters.inexpressible(names, low, "auto")) == ["a"]
    assert list(filters.inexpressible(names, low, 0.45)) == names
    assert filters.inexpressible(names, np.array([0.4, 0.5, 0.9, 0.9, 0.9]), "auto")["a"].threshold == 0.45
    assert list(filters.inexpressible(names, np.zeros(5), "auto")) == names
