import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

from cbmflow import SparseHead
from cbmflow.method import loss as examples
from cbmflow.method.algebra import product
from cbmflow.method.layer import ConceptLayer
from cbmflow.method.probe import fit_dense_probe

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
seeded = settings(derandomize=True, deadline=None, database=None)


def problem(seed, rows=200, columns=12, classes=3, signal=1.5):
    """Column k marks class k; the others are noise."""
    y = np.arange(rows) % classes
    return np.random.default_rng(seed).normal(size=(rows, columns)) + signal * np.eye(classes, columns)[y], y


def objective(model, z, y, lam, alpha):
    loss = -log_softmax(z @ model.coef_.T + model.intercept_, axis=1)[np.arange(len(y)), y].mean()
    return loss + lam * (alpha * abs(model.coef_).sum() + (1 - alpha) / 2 * (model.coef_**2).sum())


def peer(z, y, lam, alpha, weights=None):
    total = len(y) if weights is None else weights.sum()
    model = LogisticRegression(
        C=1 / (lam * total), l1_ratio=alpha, solver="saga", tol=1e-9, max_iter=50000, random_state=0
    )
    return model.fit(z, y, sample_weight=weights)


@settings(seeded, max_examples=15)
@given(st.integers(0, 99), st.sampled_from([0.1, 0.02, 0.003]), st.sampled_from([0, 0.5, 0.99]), st.booleans())
def test_it_agrees_with_scikit_learn(seed, lam, alpha, weighted):
    z, y = problem(seed)
    weights = {0: 3, 1: 1, 2: 0.5} if weighted else None
    ours = SparseHead(lam=lam, alpha=alpha, refit=False, class_weight=weights).fit(z, y)
    theirs = peer(z, y, lam, alpha, np.array([weights[k] for k in y]) if weighted else None)
    assert ours.coef_.any()
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=2e-3)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_ - theirs.intercept_.mean(), atol=2e-3)


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_stopping_short_warns_and_the_gap_bounds_what_is_left(alpha):
    z, y = problem(0, classes=4)
    z, y = z[:-7] + 3, y[:-7]
    optimum = objective(peer(z - 3, y, 0.01, alpha), z - 3, y, 0.01, alpha)
    for passes in (1, 2, 3):
        with pytest.warns(ConvergenceWarning, match="Raise max_iter"):
            head = SparseHead(lam=0.01, alpha=alpha, refit=False, max_iter=passes).fit(z, y)
        assert not head.converged_ and head.objective_ == pytest.approx(objective(head, z, y, 0.01, alpha))
        assert 0 < head.objective_ - optimum <= head.gap_


@settings(seeded, max_examples=30)
@given(
    st.integers(0, 99),
    st.sampled_from([1, 2, 2.5, 7, 50]),
    st.integers(2, 5),
    st.sampled_from([0, 1.5, 20]),
    st.booleans(),
)
def test_it_meets_its_nec_with_constant_copied_and_separable_columns(seed, nec, classes, signal, refit):
    z, y = problem(seed, classes=classes, signal=signal)
    z = (z - z.mean(axis=0)) / z.std(axis=0)
    z = np.column_stack([z, z[:, 0], np.full(len(z), 0.1)])
    head = SparseHead(nec, refit=refit).fit(z, y)
    budget = min(int(nec * classes), 13 * classes)
    assert np.count_nonzero(head.coef_) == budget if refit else np.count_nonzero(head.coef_) <= budget
    assert np.isfinite(head.coef_).all() and not head.coef_[:, -1].any()
    if signal == 20 and nec > 1:
        assert head.score(z, y) == 1


def test_the_plain_path_ends_at_the_elastic_nets_own_solution():
    z, y = problem(0, 400, 40, 4)
    head = SparseHead(6, refit=False).fit(z, y)
    assert head.nec_ == 6
    np.testing.assert_allclose(head.coef_, peer(z, y, head.lam_, 0.99).coef_, atol=2e-3)


def test_it_finds_the_true_concepts_and_gives_the_curve():
    validation = problem(1, 400, 30, 4)
    head = SparseHead(1).fit(*problem(0, 600, 30, 4), validation)
    np.testing.assert_array_equal(head.coef_ > 0, np.eye(4, 30))
    curve = {point.nec: point.accuracy for point in head.curve_}
    assert list(curve) == sorted(curve) and len(curve) > 5
    assert curve[1] == pytest.approx(head.score(*validation))


def test_a_refit_beats_the_shrunken_weights_on_correlated_columns():
    rng = np.random.default_rng(0)
    latent, y = problem(0, 3000, 8, 8, signal=2.5)
    z = latent @ rng.normal(size=(8, 80)) + rng.normal(size=(3000, 80)) / 2
    z /= z.std(axis=0)
    refitted, plain = (SparseHead(2, refit=refit).fit(z[:2000], y[:2000]) for refit in (True, False))
    assert refitted.score(z[2000:], y[2000:]) > plain.score(z[2000:], y[2000:]) + 0.02


def test_balanced_weights_save_a_rare_class():
    z, y = problem(0, 1200, classes=2, signal=1)
    rows = (y == 0) | (np.arange(1200) < 40)
    recall = [SparseHead(2, class_weight=w).fit(z[rows], y[rows]).predict(z[y == 1]).mean() for w in (None, "balanced")]
    assert recall[0] < 0.3 < 0.6 < recall[1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_streaming_in_float32_gives_the_same_head(monkeypatch, tmp_path, device):
    x, y = problem(0, 3000, 20, 6)
    weight = np.random.default_rng(1).normal(size=(50, 20)).astype(np.float32) / 4
    layer = ConceptLayer(x.mean(axis=0).astype(np.float32), weight, np.ones(50))
    exact = SparseHead(lam=0.01, alpha=0.9, refit=False, device="cpu").fit(layer.transform(x), y)
    np.save(tmp_path / "x.npy", x.astype(np.float32))
    for name, value in {"RESIDENT_BYTES": 0, "BLOCK_ROWS": 700, "_DOUBLE_BELOW": 0}.items():
        monkeypatch.setattr(examples, name, value)
    streamed = SparseHead(lam=0.01, alpha=0.9, refit=False, device=device)
    streamed.fit(np.load(tmp_path / "x.npy", mmap_mode="r"), y, layer=layer)
    assert streamed.objective_ == pytest.approx(exact.objective_, rel=1e-4)
    np.testing.assert_allclose(streamed.coef_, exact.coef_, atol=0.02)
    assert SparseHead(3, device=device).fit(x, y, layer=layer).nec_ == 3


def test_a_head_in_float32_is_the_same_to_the_last_bit_each_time():
    x, y = problem(0, 8000, 300, 10)
    heads = [SparseHead(lam=0.01, refit=False, device="cpu").fit(x.astype(np.float32), y) for _ in range(3)]
    assert len({(head.gap_, head.coef_.tobytes()) for head in heads}) == 1


def test_the_fast_product_takes_any_layout():
    a, b = torch.randn(40, 30), torch.randn(30, 40)
    for left, right in [(a, b), (b.T, a.T), (a[::2, 1:], b[1:, ::3]), (a[:1], b[:, :1])]:
        torch.testing.assert_close(product(left, right), left @ right, atol=1e-4, rtol=0)


def test_it_follows_scikit_learns_conventions():
    z, y = problem(0, classes=2, signal=3)
    names = np.array(["no", "yes"])[y]
    assert cross_val_score(clone(SparseHead(nec=2)), z.tolist(), names, cv=2).min() > 0.9
    head = SparseHead(2).fit(z, names)
    assert head.coef_.shape == (2, 12) and ((head.decision_function(z) > 0) == (head.predict(z) == "yes")).all()
    np.testing.assert_allclose(head.predict_proba(z).sum(axis=1), 1)
    with pytest.raises(NotFittedError):
        SparseHead().predict(z)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({}, lambda z, y: (np.where(np.arange(200)[:, None] == 5, np.nan, z), y), "Row 5 of X holds NaN"),
        ({}, lambda z, y: (z, y[:-1]), "one label for each of the 200 rows"),
        ({}, lambda z, y: (z, y * 0), "one class"),
        ({}, lambda z, y: (z[:, 0], y), "dense matrix"),
        ({}, lambda z, y: (z, y, (z, y + 1)), "class '3', which y lacks"),
        ({"lam": 0}, lambda z, y: (z, y), "lam must be above 0"),
        ({"class_weight": {0: 0}}, lambda z, y: (z, y), "class weight must be above 0"),
    ],
)
def test_bad_input_is_named(options, change, message):
    with pytest.raises(ValueError, match=message):
        SparseHead(**options).fit(*change(*problem(0)))


def test_the_dense_probe_takes_raw_features_and_matches_scikit_learn():
    (z, y), (val_z, val_y) = problem(0, 600), problem(1, 600)
    raw, val_raw = (np.column_stack([100 + rows / 50, np.ones(600)]) for rows in (z, val_z))
    coef, intercept = fit_dense_probe((raw, y), (val_raw, val_y))
    assert (
        (val_raw @ coef.T + intercept).argmax(axis=1) == LogisticRegression().fit(z, y).predict(val_z)
    ).mean() > 0.98
