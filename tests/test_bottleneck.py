import needs
import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from cbmflow import ConceptBottleneck
from cbmflow.encoders.text import unit
from cbmflow.method.layer import Lessons, cos_cubed


def world(rows=900, taught=600):
    """Four classes, each high on one of the teacher's first axes. The backbone sees all axes but the last two."""
    rng = np.random.default_rng(0)
    y = np.arange(rows) % 4
    teacher = unit(np.column_stack([rng.normal(size=(rows, 9)) + 4 * np.eye(4, 9)[y] + 0.5, np.full(rows, -2)]))
    features = (teacher[:, :8] @ rng.normal(size=(8, 20)) + 7).astype(np.float32)
    names = [f"axis {j}" for j in range(8)] + ["hidden", "absent"]
    return features, y, {"teacher": teacher[:taught], "concepts": names, "concept_embeddings": np.eye(10)}


def test_cos_cubed_follows_its_definition():
    a, b = np.random.default_rng(0).normal(3, 1, size=(2, 50, 3))
    p, q = (a - a.mean(axis=0)) ** 3, (b - b.mean(axis=0)) ** 3
    expected = (p * q).sum(axis=0) / np.linalg.norm(p, axis=0) / np.linalg.norm(q, axis=0)
    np.testing.assert_allclose(cos_cubed(torch.tensor(a), torch.tensor(b)), expected)
    assert cos_cubed(torch.tensor(a), torch.full((50, 3), 0.3, dtype=torch.float64)).tolist() == [0, 0, 0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_it_keeps_what_the_backbone_can_express_and_names_the_true_concepts(device):
    x, y, teaching = world()
    model = clone(ConceptBottleneck(1, enough_agreement=1, device=device)).fit(x, y, **teaching)
    assert {name: drop.filter for name, drop in model.dropped_.items()} == {"hidden": "agreement", "absent": "presence"}
    assert model.concepts_ == teaching["concepts"][:8] and model.agreement_.min() > 0.98
    np.testing.assert_array_equal(model.coef_ > 0, np.eye(4, 8))
    z = model.transform(x)
    np.testing.assert_allclose([z.mean(axis=0), z.std(axis=0) - 1], 0, atol=1e-2)
    assert (model.predict(x) == (z @ model.coef_.T + model.intercept_).argmax(axis=1)).all()
    assert model.score(x, y) > 0.95


@pytest.mark.parametrize("make", [ConceptBottleneck, ConceptBottleneck.paper])
def test_shuffling_the_labels_changes_no_activation(make):
    x, y, teaching = world()
    true, shuffled = (make(nec=2).fit(x, labels, **teaching) for labels in (y, np.random.default_rng(0).permutation(y)))
    assert true.concepts_ == shuffled.concepts_ and not np.allclose(true.coef_, shuffled.coef_)
    np.testing.assert_array_equal(true.transform(x), shuffled.transform(x))


def test_a_constant_concept_gets_zeros():
    x, _, teaching = world(taught=900)
    images = np.column_stack([teaching["teacher"], np.zeros(900)])
    layer = ConceptBottleneck().fit_layer(x, Lessons(x[:600], images[:600], x[600:], images[600:], np.eye(11)))
    assert layer.agreement[10] == 0 and not layer.weight[10].any() and np.isfinite(layer.weight).all()


def test_cos_cubed_steps_improve_on_the_start_and_stop_at_enough():
    rng = np.random.default_rng(0)
    x = unit(rng.normal(size=(900, 30)) * np.geomspace(1, 0.05, 30))
    lessons = Lessons(x[:600], x[:600], x[600:], x[600:], unit(rng.normal(size=(20, 30))))
    start, trained = (
        ConceptBottleneck(steps=n, enough_agreement=0.9).fit_layer(x, lessons).agreement.mean() for n in (0, 200)
    )
    assert start < 0.9 <= trained < 0.92


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"concepts": ["a"] * 10}, "a name of its own"),
        ({"concept_embeddings": np.eye(10, 7)}, "7 columns where 10"),
        ({"teacher": np.ones((901, 10))}, "first rows of X"),
        ({"teacher": np.ones((600, 10))}, "No concept is left"),
    ],
)
def test_bad_input_is_named(change, message):
    x, y, teaching = world()
    with pytest.raises(ValueError, match=message):
        ConceptBottleneck().fit(x, y, **teaching | change)


def test_auto_cutoffs_keep_a_pool_from_100_cifar_images_where_the_papers_do_not():
    rest = np.load(needs.shared("cifar100-embeddings") / "rest.npz")
    rows = np.flatnonzero(rest["train_labels"][:2000] < 5)
    x = np.load(needs.shared("cifar100-embeddings") / "train.npz")["codes"][rows] * rest["scale"] + rest["offset"]
    teaching = {
        "teacher": rest["teacher"][rows],
        "concepts": range(892),
        "concept_embeddings": rest["concept_embeddings"],
    }
    auto, paper = (ConceptBottleneck(2, **cutoffs) for cutoffs in ({}, {"presence": 0.25, "agreement": 0.45}))
    kept = [len(model.fit(x, rest["train_labels"][rows], **teaching).concepts_) for model in (auto, paper)]
    assert len(rows) == 100 and kept[0] > 446 > 2 * kept[1]


def test_it_works_in_clone_pipeline_and_cross_validation():
    rng = np.random.default_rng(0)
    teacher, y = rng.normal(size=(300, 8)), rng.integers(3, size=300)
    teacher[np.arange(300), y] += 4
    features = 50 + 9 * teacher @ rng.normal(size=(8, 12))
    taught = {"cbm__teacher": teacher, "cbm__concepts": list("abcdefgh"), "cbm__concept_embeddings": np.eye(8)}
    pipeline = clone(Pipeline([("scale", StandardScaler()), ("cbm", ConceptBottleneck(nec=2))]))
    search = GridSearchCV(pipeline, {"cbm__nec": [0.4, 2]}, cv=2).fit(features, y, **taught)
    assert search.best_params_ == {"cbm__nec": 2} and search.best_score_ > 0.9
    stacked = Pipeline([*pipeline.steps, ("tree", DecisionTreeClassifier(max_depth=2))]).fit(features, y, **taught)
    assert stacked.score(features, y) > 0.9
    assert list(stacked[:-1].get_feature_names_out()) == stacked["cbm"].concepts_
