"""The explainers against the lime package, Captum and scikit-learn, and the breast-cancer experiment."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from captum._utils.models.linear_model import SkLearnLinearRegression
from captum.attr import FeatureAblation, Lime, Occlusion, ShapleyValues
from lime.lime_base import LimeBase
from lime.lime_image import LimeImageExplainer
from sklearn import inspection
from sklearn.linear_model import Ridge

from cbmflow import explain

IMAGE = np.random.default_rng(0).random((24, 24, 3)).astype(np.float32)
SEGMENTS = np.kron(np.arange(6).reshape(2, 3), np.ones((12, 8), dtype=int))
PIXELS, MASK = torch.tensor(IMAGE).permute(2, 0, 1)[None], torch.tensor(SEGMENTS)[None, None]


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 4, 5), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(1600, 8), torch.nn.Tanh()
    module = torch.nn.Sequential(*layers, torch.nn.Linear(8, 1)).requires_grad_(False)
    return lambda pixels: 100 * module(4 * pixels)[:, 0]


@pytest.fixture(scope="module")
def score(network):
    return lambda images: network(torch.tensor(images).permute(0, 3, 1, 2)).numpy()


class Replay(np.random.RandomState):
    def __init__(self, shown):
        super().__init__(0)
        self.shown = shown

    def randint(self, *_):
        return self.shown.astype(int).ravel()


def test_image_lime_agrees_with_the_lime_package(score):
    ours = explain.lime_image(score, IMAGE, segments=SEGMENTS, fill=0.25)

    def kernel(cosine_distance, kernel_width):
        weights = np.exp(-(1 - (1 - cosine_distance) ** 2) / kernel_width**2)
        return np.r_[0, weights[1:]]  # the package puts the whole image first

    peer = LimeImageExplainer(
        ours.kernel_width, kernel, random_state=Replay(ours.drawn.inputs[[0, *range(ours.samples)]])
    )
    theirs = peer.explain_instance(
        IMAGE,
        lambda images: score(images)[:, None],
        hide_color=0.25,
        top_labels=1,
        num_samples=ours.samples + 1,
        segmentation_fn=lambda _: SEGMENTS,
        model_regressor=Ridge(1e-9),
        random_seed=0,
    )
    np.testing.assert_allclose(
        ours.weights, [weight for _, weight in sorted(theirs.local_exp[0])], rtol=1e-3, atol=1e-3
    )
    assert ours.r2 == pytest.approx(theirs.score, abs=1e-4) and 0.3 < ours.r2 < 0.99


def test_image_lime_agrees_with_captum(network, score):
    ours = explain.lime_image(score, IMAGE, segments=SEGMENTS, fill=0.25)
    rows = iter(torch.tensor(ours.drawn.inputs).long())
    peer = Lime(
        network,
        SkLearnLinearRegression(),
        similarity_func=lambda _, __, shown, **___: torch.exp(-(1 - shown.float().mean()) / ours.kernel_width**2),
        perturb_func=lambda *_, **__: next(rows)[None],
    )
    theirs = peer.attribute(PIXELS, 0.25, feature_mask=MASK, n_samples=ours.samples, return_input_shape=False)
    np.testing.assert_allclose(ours.weights, theirs[0], rtol=1e-3, atol=1e-3)


def test_occlusion_and_shap_agree_with_captum(network, score):
    grid = explain.occlude_image(score, IMAGE, grid=4, fill=0.25)
    windows = Occlusion(network).attribute(PIXELS, (3, 6, 6), (3, 6, 6), 0.25)
    np.testing.assert_allclose(grid.drops.ravel()[grid.cells], windows[0, 0], atol=1e-3)
    for ours, peer in [
        (explain.occlude_image(score, IMAGE, segments=SEGMENTS, fill=0.25).drops, FeatureAblation),
        (explain.shap_image(score, IMAGE, segments=SEGMENTS, fill=0.25).values, ShapleyValues),
    ]:
        theirs = peer(network).attribute(PIXELS, 0.25, feature_mask=MASK, perturbations_per_eval=6)
        np.testing.assert_allclose(ours[SEGMENTS], theirs[0, 0], atol=1e-3)
        assert abs(ours).max() > 1


@pytest.fixture(scope="module")
def cancer():
    """What the worked example in the manual leaves behind."""
    manual, names = (Path(__file__).parents[1] / "docs" / "explainers.md").read_text(), {}
    exec(re.search(r"## A worked example.*?```python\n(.*?)```", manual, re.DOTALL)[1], names)
    return names


def test_the_breast_cancer_experiment(cancer):
    malignant, case, train, names = (cancer[name] for name in ("malignant", "case", "train", "names"))
    assert cancer["forest"].score(cancer["test"], cancer["test_y"]) == pytest.approx(0.944, abs=0.001)
    usual, narrow, wide, chosen = (
        explain.lime_tabular(malignant, case, train, kernel_width=width) for width in (4.11, 1.37, 16.4, None)
    )
    sizes = {"worst area", "worst perimeter", "worst radius"}
    assert set(names[usual.indices]) == sizes | {"worst concave points", "mean concave points"}
    assert usual.weights.min() > 0.025 and usual.weights.max() < 0.06 and usual.r2 == pytest.approx(0.5, abs=0.02)
    assert sizes <= set(names[usual.groups[0]]) and usual.settled and "mean texture" in names[usual.tied]
    assert narrow.effective_samples == pytest.approx(1.2, abs=0.1) and narrow.r2 < 0.05
    assert not narrow.settled and "only 1.2 samples count" in narrow.doubts[0]
    for other in (wide, chosen):
        assert other.indices[:4].tolist() == usual.indices[:4].tolist()
    assert chosen.effective_samples == pytest.approx(800) and not chosen.doubts

    few, more = ([explain.lime_tabular(malignant, case, train, n, 4.11, seed=s) for s in range(20)] for n in (100, 500))
    assert len({frozenset(run.indices) for run in few}) >= 10 and not any(run.settled for run in few)
    assert len({frozenset(run.indices) for run in more}) <= 5

    points = names.tolist().index("worst concave points")
    assert explain.occlude_tabular(malignant, case, train).drops[points] < 0 and case[points] < train[:, points].mean()


def test_table_lime_agrees_with_the_lime_package(cancer):
    ours = explain.lime_tabular(cancer["malignant"], cancer["case"], cancer["train"], kernel_width=4.11, features=4)
    steps, scores = ours.drawn.inputs, ours.drawn.scores
    peer = LimeBase(lambda distances: np.exp(-(distances**2) / 4.11**2))
    _, pairs, r2, _ = peer.explain_instance_with_data(steps, scores, np.linalg.norm(steps, axis=1), 0, 4, "lasso_path")
    assert dict(zip(ours.indices, ours.weights, strict=True)) == pytest.approx(dict(pairs), rel=0.005)
    assert ours.r2 == pytest.approx(r2, abs=1e-4)


def test_partial_dependence_agrees_with_scikit_learn(cancer):
    ours = explain.partial_dependence(cancer["malignant"], cancer["test"], 22, points=4)
    theirs = inspection.partial_dependence(cancer["forest"], cancer["test"], [22], custom_values={22: ours.values})
    np.testing.assert_allclose(ours.scores, theirs["average"][0])
    assert ours.scores[-1] > ours.scores[0] + 0.05
