"""Sensible rules: few and positive weights on concepts that are present, and patterns only where they pay."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax

from cbmflow import ConceptBottleneck, SparseHead
from cbmflow.method import rules
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.method.flips import smallest_flips
from cbmflow.method.layer import ConceptLayer


def signs(seed, classes=4, spare=8, count=400, strength=3.0):
    """Column k marks class k, and the others are noise."""
    rng = np.random.default_rng(seed)
    y = np.arange(count) % classes
    x = rng.normal(size=(count, classes + spare)) + strength * np.eye(classes, classes + spare)[y]
    return ((x - x.mean(axis=0)) / x.std(axis=0)).astype(np.float32), y


def identity(width):
    return ConceptLayer(np.zeros(width, np.float32), np.eye(width, dtype=np.float32), np.zeros(width))


def sensible(x, y, nec="auto", patterns=0, barred=None):
    model = ConceptBottleneck(nec, rules="sensible")
    return model.fit_head(x[100:], y[100:], identity(x.shape[1]), [], (x[:100], y[:100]), barred, patterns)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("alpha", [0, 0.9])
def test_the_positive_solver_reaches_scipys_optimum(seed, alpha):
    (x, y), lam = signs(seed, strength=1), 0.01
    prices = np.linspace(0, 0.05 * seed, 12)
    head = SparseHead(lam=lam, alpha=alpha, refit=False, positive=True).fit(x, y, prices=prices)

    def objective(flat):
        w, bias = flat[:-4].reshape(4, -1), flat[-4:]
        loss = -log_softmax(x.astype(float) @ w.T + bias, axis=1)[np.arange(len(y)), y].mean()
        return loss + (w @ prices).sum() + lam * (alpha * w.sum() + (1 - alpha) / 2 * (w**2).sum())

    best = minimize(objective, np.zeros(52), bounds=[(0, None)] * 48 + [(None, None)] * 4, tol=1e-12)
    assert head.converged_ and head.coef_.min() == 0
    assert objective(np.r_[head.coef_.ravel(), head.intercept_]) == pytest.approx(best.fun, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("settings", [{}, {"positive": True}, {"refit": False}])
def test_auto_is_short_for_an_easy_job_and_longer_for_a_hard_one(seed, settings):
    x, y = signs(seed, strength=6)
    assert SparseHead("auto", **settings).fit(x, y).nec_ <= 1.5
    rng = np.random.default_rng(seed)
    y = np.arange(2000) % 4
    x = rng.normal(size=(2000, 24)) + 0.9 * np.repeat(np.eye(4), 6, axis=1)[y]
    assert SparseHead("auto", **settings).fit(x, y).nec_ >= 4


@pytest.mark.parametrize("seed", range(3))
def test_a_concept_speaks_only_for_a_class_that_shows_it_and_every_class_has_one(seed):
    x, y = signs(seed)
    model = sensible(x, y, nec=1)
    assert (model.coef_ > 0).tolist() == np.eye(4, 12, dtype=bool).tolist() and model.coef_.min() == 0
    assert model.score(x, y) > 0.9
    far_below = np.where(x < 0, x - 50, x)
    np.testing.assert_allclose(model.predict_proba(far_below), model.predict_proba(x), atol=1e-6)


def test_a_name_is_preferred_to_a_pattern_that_does_about_as_well():
    x, y = signs(0, strength=5)
    both = np.hstack([x, signs(1, spare=0, strength=5.5)[0]])
    assert not sensible(both, y, patterns=4).coef_[:, 12:].any()


def test_patterns_take_over_where_names_fail():
    x, y = signs(0, strength=0.6)
    both = np.hstack([x, signs(1, spare=0, strength=4)[0]])
    assert sensible(x, y).score(x, y) < 0.55
    assert sensible(both, y, patterns=4).score(both, y) > 0.93


def test_a_class_that_can_use_no_name_gets_a_pattern_of_full_weight():
    x, y = signs(0, spare=0, strength=5)
    model = sensible(x, y, patterns=1)
    assert model.coef_[3, 3] > 0.5 * model.coef_[0, 0] > 0


def test_a_concept_is_plausible_for_its_own_class_and_its_neighbours():
    activations = np.random.default_rng(0).normal(size=(64, 30))
    activations[:, 2] = activations[:, 0] + 0.1 * activations[:, 2]
    activations[:, 29] += activations[:, 1]
    own = np.zeros((3, 30), bool)
    own[0, [0, 1]] = own[1, 2:29] = True
    allowed = rules.plausible(own, activations)
    assert np.flatnonzero(allowed[0]).tolist() == [0, 1, 2, 29]  # the last was proposed for no class
    assert not allowed[1, :2].any() and allowed[2].all()


def random_model(seed, classes=4, concepts=7):
    rng = np.random.default_rng(seed)
    coef = rng.uniform(0.2, 3, (classes, concepts)) * (rng.random((classes, concepts)) < 0.5)
    arrays = {"centre": np.zeros(concepts), "projection": np.eye(concepts), "coef": coef}
    evidence = ["supported", "unnamed", "unsupported", *["confirmed"] * (concepts - 3)]
    names = list("abcd")[:classes], list("pqrstuv")[:concepts]
    return Bottleneck(*names, arrays | {"intercept": rng.normal(size=classes)}, True, evidence), rng


@pytest.mark.parametrize("seed", range(5))
def test_contributions_are_of_present_concepts_and_add_up_to_the_logit(seed):
    model, rng = random_model(seed)
    z = rng.normal(size=(50, 7)).astype(np.float32)
    sizes = dict.fromkeys(("confirmed", "supported", "unsupported", "unnamed"), 0)
    for decision, logits in zip(model.decide(z), model.logits(z), strict=True):
        terms = decision.contributions
        assert all(term.activation > 0 and not term.phrase.startswith("NOT") for term in terms)
        assert decision.bias + sum(term.contribution for term in terms) == pytest.approx(logits.max(), abs=1e-5)
        for term in terms:
            sizes[term.evidence] += term.contribution
            assert term.shown.endswith("(unsupported)") == (term.concept == "r")
    assert model.evidence_share([z[:20], z[20:]]) == pytest.approx(
        {k: v / sum(sizes.values()) for k, v in sizes.items()}
    )
    assert model.transform(z).min() < 0


@pytest.mark.parametrize("seed", range(30))
def test_flips_are_real_and_no_random_change_is_much_shorter(seed):
    model, rng = random_model(seed)
    z = rng.normal(size=7).astype(np.float32)
    label, flips = model.decide(z[None])[0].label, model.flips(z)
    for flip in (flips.smallest, flips.one_concept):
        changed = model.overridden({change.concept: change.after for change in flip.changes})
        assert changed.decide(z[None])[0].label == flip.label != label
    assert flips.smallest.distance <= flips.one_concept.distance + 1e-9 and len(flips.one_concept.changes) == 1

    steps = rng.normal(size=(20_000, 7)) * (rng.random((20_000, 7)) < 0.5) + 1e-9
    steps *= 0.85 * flips.smallest.distance / np.linalg.norm(steps, axis=1, keepdims=True)
    lone = np.vstack([np.eye(7), -np.eye(7)]) * 0.9 * flips.one_concept.distance
    answers = model.logits((z + np.vstack([steps, lone])).astype(np.float32)).argmax(axis=1)
    assert set(answers) == {model.classes.index(label)}


def test_no_flip_is_made_up_where_none_exists():
    flips = smallest_flips(np.ones(2), np.array([[1.0, 1], [0, 0]]), np.array([1.0, 0]), "ab", "pq", rectified=True)
    assert flips.smallest is None and flips.one_concept is None
    flips = smallest_flips(np.ones(2), np.array([[1.0, 1], [0, 0]]), np.array([0, 0.5]), "ab", "pq", rectified=True)
    assert flips.smallest.label == "b" and flips.one_concept is None
