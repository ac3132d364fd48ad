import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from cbmflow.encoders.text import unit
from cbmflow.method.head import fit_dense_probe, fit_head
from cbmflow.method.projection import cos_cubed, fit_concept_layer
from cbmflow.method.solver import ConvergenceWarning, solve

pytestmark = pytest.mark.filterwarnings("error::cbmflow.method.solver.ConvergenceWarning")


def problem(seed, rows=200, columns=12, classes=3, signal=1.5):
    """Column k marks class k; the others are noise."""
    y = np.arange(rows) % classes
    return np.random.default_rng(seed).normal(size=(rows, columns)) + signal * np.eye(classes, columns)[y], y


@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(st.integers(0, 99), st.sampled_from([0.1, 0.02, 0.003]), st.sampled_from([0, 0.5, 0.99]))
def test_the_solver_agrees_with_scikit_learn(seed, lam, alpha):
    z, y = problem(seed)
    ours = solve(z, y, lam, alpha, tol=1e-7)
    peer = LogisticRegression(
        C=1 / (lam * len(y)), l1_ratio=alpha, solver="saga", tol=1e-9, max_iter=50000, random_state=0
    )
    peer.fit(z, y)
    assert ours.coef.any()
    np.testing.assert_allclose(ours.coef, peer.coef_, atol=2e-3)
    np.testing.assert_allclose(ours.intercept, peer.intercept_ - peer.intercept_.mean(), atol=2e-3)


def test_the_solver_says_when_it_stops_short():
    with pytest.warns(ConvergenceWarning):
        assert solve(*problem(0), 1e-3, 0.99, max_steps=1).violation > 1e-5


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.integers(0, 99), st.sampled_from([1, 2, 2.5, 7, 50]), st.integers(2, 5), st.sampled_from([0, 1.5, 20]))
def test_the_head_meets_its_nec_with_constant_copied_and_separable_columns(seed, nec, classes, signal):
    z, y = problem(seed, classes=classes, signal=signal)
    z = (z - z.mean(axis=0)) / z.std(axis=0)
    z = np.column_stack([z, z[:, 0], np.zeros(len(z))])
    coef = fit_head((z[:150], y[:150]), (z[150:], y[150:]), nec).solution.coef
    assert np.count_nonzero(coef) == min(int(nec * classes), 13 * classes)
    assert np.isfinite(coef).all() and not coef[:, -1].any()


def test_the_head_finds_the_true_concepts():
    head = fit_head(problem(0, 600, 30, 4), problem(1, 200, 30, 4), nec=1)
    np.testing.assert_array_equal(head.solution.coef > 0, np.eye(4, 30))


def test_the_dense_probe_takes_raw_features():
    (z, y), (val_z, val_y) = problem(0, signal=5), problem(1, signal=5)
    assert fit_dense_probe((100 + z / 50, y), (100 + val_z / 50, val_y)).accuracy(100 + val_z / 50, val_y) > 0.97


def test_cos_cubed_follows_its_definition():
    a, b = np.random.default_rng(0).normal(3, 1, size=(2, 50, 3))
    p, q = (a - a.mean(axis=0)) ** 3, (b - b.mean(axis=0)) ** 3
    expected = (p * q).sum(axis=0) / np.linalg.norm(p, axis=0) / np.linalg.norm(q, axis=0)
    np.testing.assert_allclose(cos_cubed(torch.tensor(a), torch.tensor(b)), expected)
    assert cos_cubed(torch.tensor(a), torch.full((50, 3), 0.3, dtype=torch.float64)).tolist() == [0, 0, 0]


def test_the_concept_layer_learns_what_the_backbone_can_express():
    rng = np.random.default_rng(0)
    teacher = np.column_stack([unit(rng.normal(size=(900, 6))), np.zeros(900)]).astype(np.float32)
    features = (teacher[:, :5] @ rng.normal(size=(5, 20)) + 7).astype(np.float32)
    layer = fit_concept_layer(features[:600], teacher[:600], features[600:], teacher[600:], np.eye(7), enough=1)
    assert layer.agreement[:5].min() > 0.98
    assert abs(layer.agreement[5]) < 0.3  # hidden from the backbone
    assert layer.agreement[6] == 0  # constant
    activations = layer.transform(features[:600])
    np.testing.assert_allclose(activations.mean(axis=0), 0, atol=1e-2)
    np.testing.assert_allclose(activations.std(axis=0), [1] * 6 + [0], atol=1e-3)


def test_cos_cubed_steps_improve_on_the_start_and_stop_at_enough():
    rng = np.random.default_rng(0)
    teacher = unit(rng.normal(size=(900, 30)) * np.geomspace(1, 0.05, 30))
    arrays = teacher[:600], teacher[:600], teacher[600:], teacher[600:], unit(rng.normal(size=(20, 30)))
    start, trained = (fit_concept_layer(*arrays, steps=steps, enough=0.9).agreement.mean() for steps in (0, 200))
    assert start < 0.9 <= trained < 0.92
