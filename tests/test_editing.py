"""The arithmetic of interventions and edits, against brute force and general solvers."""

import numpy as np
import pytest
from scipy.optimize import minimize

from cbmflow import SparseHead
from cbmflow.editing.suggestions import score, suggest
from cbmflow.edits import Act, Edit
from cbmflow.errors import UserError
from cbmflow.method import editing
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.stores import edit_log
from cbmflow.stores.workspace import Workspace

CLASSES, CONCEPTS = list("abcd"), ["a hat", "a hut", "x=y", "fur", "wings", "Sky"]


def model(seed):
    rng = np.random.default_rng(seed)
    coef = rng.normal(size=(4, 6)) * (rng.random((4, 6)) < 0.6)
    arrays = {"centre": np.zeros(6), "projection": np.eye(6), "coef": coef, "intercept": rng.normal(size=4)}
    return Bottleneck(CLASSES, CONCEPTS, arrays), rng.normal(size=(1, 6)).astype("f4")


def test_an_override_replaces_one_activation_and_leaves_the_model_alone():
    bottleneck, z = model(0)
    own, changed = bottleneck.decide(z), z.copy()
    changed[0, [0, 5]] = 0, 2.5
    assert bottleneck.overridden({"a hat": 0, " sky": 2.5}).decide(z) == bottleneck.decide(changed) != own
    assert bottleneck.decide(z) == own
    with pytest.raises(UserError, match="nearest are 'a hat', 'a hut'"):
        bottleneck.overridden({"a hatt": 0})
    with pytest.raises(UserError, match="cannot be nan"):
        bottleneck.overridden({"a hat": float("nan")})


@pytest.mark.parametrize("seed", range(8))
def test_flips_flip_and_nothing_smaller_does(seed):
    bottleneck, z = model(seed)
    (coef, intercept), flips, k = bottleneck.head(), bottleneck.flips(z[0]), int(bottleneck.logits(z).argmax())
    for flip in (flips.smallest, flips.one_concept):
        after = bottleneck.overridden({change.concept: change.after for change in flip.changes}).decide(z)[0]
        assert after.label == flip.label != CLASSES[k]

    def nearest(rival):
        lead = {"type": "ineq", "fun": lambda d: np.subtract(*(coef @ (z[0] + d) + intercept)[[rival, k]])}
        return minimize(lambda d: d @ d, np.zeros(6), constraints=lead).fun ** 0.5

    assert flips.smallest.distance == pytest.approx(min(nearest(r) for r in range(4) if r != k), abs=5e-3)
    short = (flips.one_concept.distance - 5e-3) * np.vstack([np.eye(6), -np.eye(6)])
    assert (bottleneck.logits((z + short).astype("f4")).argmax(axis=1) == k).all()


def test_a_correction_wins_by_the_margin_unless_a_third_class_is_named():
    outcomes = set()
    for seed in range(60):
        bottleneck, z = model(seed)
        (coef, intercept), z = bottleneck.head(), z[0].astype(float)
        logits = coef @ z + intercept
        label, predicted = logits.argsort()[[seed % 3, -1]]
        after = editing.correction(z, logits, label, seed % 6).applied(coef) @ z + intercept
        assert after[label] - after[predicted] == pytest.approx(0.2)
        third = editing.third_class(logits, label)
        assert after.argmax() == (label if third is None else third)
        outcomes.add(third is None)
    assert outcomes == {True, False}


def test_erasure_blinds_a_layer_to_a_direction_and_decorrelates_it_from_a_concept():
    rng = np.random.default_rng(0)
    x, weight, mark = (
        rng.normal(size=(2000, 20)) @ rng.normal(size=(20, 20)),
        rng.normal(size=(7, 20)),
        rng.normal(size=20),
    )
    directions = editing.nuisance_directions(x[:50], x[:50] + rng.uniform(1, 2, (50, 1)) * mark)
    blind = editing.erased(weight, directions, weight[:0], np.cov(x.T))
    assert abs(blind @ mark).max() < 1e-9 and np.linalg.matrix_rank(blind) == 7
    apart, banned = editing.erased(weight[1:], directions[:0], weight[:1], np.cov(x.T)), x @ weight[0]
    assert (
        editing.carried(x @ weight[1:].T, banned) > 0.1 and abs(editing.correlations(x @ apart.T, banned)).max() < 1e-9
    )


def test_suggestions_find_a_missing_weight_and_count_their_gain_truly():
    rng = np.random.default_rng(0)
    truth, z = 3 * rng.normal(size=(6, 12)), rng.normal(size=(8000, 12))
    truth[:2] = truth[0]
    truth[:2, 7] = 2, -2
    labels, coef = (z @ truth.T).argmax(axis=1), truth.copy()
    coef[:2, 7], coef[0, 3] = 0, coef[0, 3] + 0.5
    chosen, scored = (z[:4000], labels[:4000], coef, np.zeros(6)), (z[4000:], labels[4000:], coef, np.zeros(6))
    best = suggest(*chosen, 5)[0]
    assert best.correction.concept == 7 and best.correction.label in (0, 1)
    own = score(*chosen, best.correction.applied(coef))
    assert own.fixed - own.broken == best.gain and score(*scored, best.correction.applied(coef)).lead.low > 0
    assert all(found.correction.concept != 7 for found in suggest(*chosen, 5, np.tile(np.arange(12) == 7, (6, 1))))


@pytest.mark.parametrize("refit", [True, False])
def test_barred_weights_stay_zero(refit):
    rng = np.random.default_rng(0)
    z, barred = rng.normal(size=(300, 6)), np.zeros((3, 6), bool)
    barred[0, 0] = barred[1] = True
    coef = SparseHead(nec=3, refit=refit).fit(z, z[:, :3].argmax(axis=1), barred=barred).coef_
    assert not coef[barred].any() and coef[2, 2] > 0


def test_the_edits_file_keeps_comments_and_odd_text_and_names_a_mistake(tmp_path):
    workspace, path = Workspace(tmp_path), tmp_path / "edits.yaml"
    edits = [Edit(id=n, kind="add", concept=text) for n, text in enumerate(["no", "007", "a: [b", "é #1", "null"], 1)]
    edit_log.save(workspace, edits[:3])
    path.write_text("\ufeff" + path.read_text().replace("- id: 2", "# mine\n- id: 2").replace("\n", "\r\n"))
    edits[0] = edits[0].model_copy(update={"undone": Act()})
    edit_log.save(workspace, [edits[0], *edits[3:]])
    assert edit_log.read(tmp_path) == edits and "# mine" in path.read_text()
    good = path.read_text()
    for old, new, message in [
        ("kind: add", "kind: bann", "entry 1, 'kind'"),
        ("id: 2", "id: 1", "same id"),
        ("format: 1", "format: 9", "Upgrade"),
    ]:
        path.write_text(good.replace(old, new))
        with pytest.raises(UserError, match=message):
            edit_log.read(tmp_path)
