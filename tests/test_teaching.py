"""Training a concept from answers, and measuring its truth."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from cbmflow.concepts.filters import Fate
from cbmflow.concepts.labels.known import ConceptLabels, JudgeGrid, Mark
from cbmflow.concepts.labels.layer import TaughtLayer, priors_bytes, read_priors
from cbmflow.concepts.labels.learning import Learner
from cbmflow.data.dataset import Dataset, Item
from cbmflow.edits import Edit
from cbmflow.method import teaching
from cbmflow.method.truth import Answered, measure
from cbmflow.review.advice import advise
from cbmflow.review.grids import GRID, Grids

AXES = np.eye(24, dtype=np.float32)
FEATURES = np.random.default_rng(0).normal(size=(1500, 24)).astype(np.float32)
SHOWS = FEATURES[:, 0] > 0.4
TRAIN, VAL, TEST = range(900), range(900, 1100), range(1100, 1500)
DATASET = Dataset(
    images=[
        Item(path=f"{n}.jpg", label="ab"[n % 2], sha256=str(n), split=split, group=str(n))
        for split, rows in (("train", TRAIN), ("val", VAL), ("test", TEST))
        for n in rows
    ],
    skipped=[],
)
LEARNER = Learner(DATASET, lambda hashes: FEATURES[list(map(int, hashes))])


def answered(shows, weights=None, groups=None, classes=None):
    count = len(shows)
    defaults = np.ones(count), np.arange(count), np.zeros(count, int)
    return Answered(
        shows, *(d if given is None else given for given, d in zip((weights, groups, classes), defaults, strict=True))
    )


def marks(rows, shows=SHOWS):
    return {str(n): Mark(bool(shows[n])) for n in rows}


def learn(given, prior=AXES[1], trusted=False, judge=None):
    return LEARNER.learn("c", prior, trusted, ConceptLabels(review={"c": given}, judge=judge or JudgeGrid()))


def truth_of(weight):
    return roc_auc_score(SHOWS[TEST], FEATURES[TEST] @ weight)


@pytest.mark.parametrize("seed", range(5))
def test_truth_is_scikit_learns_area_with_ties_and_weights(seed):
    rng = np.random.default_rng(seed)
    shows, weights = rng.random(80) < 0.3, rng.uniform(0.1, 2, 80)
    scores = (rng.normal(size=80) + shows).round()
    expected = roc_auc_score(shows, scores, sample_weight=weights)
    assert measure(scores, answered(shows, weights)).overall.value == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("shift", "true"), [(0, 0.5), (1.19, 0.8), (2.33, 0.95)])
@pytest.mark.parametrize(("yes", "no"), [(4, 44), (24, 24)])
def test_the_interval_covers_the_truth(shift, true, yes, no):
    rng, shows = np.random.default_rng(1), np.arange(yes + no) < yes
    stated = [measure(rng.normal(size=yes + no) + shift * shows, answered(shows)).overall for _ in range(200)]
    assert np.mean([each.low <= true <= each.high for each in stated]) >= 0.92


def test_copies_count_once_and_a_class_in_disguise_is_at_chance_within_classes():
    rng, classes = np.random.default_rng(0), np.arange(400) % 2
    shows, scores = rng.random(400) < np.where(classes, 0.85, 0.15), classes + 0.1 * rng.normal(size=400)
    truth = measure(scores, answered(shows, classes=classes))
    assert truth.overall.low > 0.7 and truth.within_classes.low < 0.5 < truth.within_classes.high
    once = measure(scores[:30], answered(shows[:30])).overall
    assert (
        measure(scores[:30].repeat(9), answered(shows[:30].repeat(9), groups=np.arange(30).repeat(9))).overall == once
    )


@pytest.mark.parametrize("count", [15, 60])
def test_one_ridge_and_weight_is_scikit_learns_ridge(count):
    odds = np.full((6, 4), 1e-300)
    odds[2, 2] = 1
    x, by_teacher, shows = FEATURES[:count].astype(float), FEATURES[:count, 3].astype(float), SHOWS[:count]
    weights, of_teacher = teaching._regress(x, by_teacher, shows, odds)
    expected = Ridge(alpha=1).fit(x, shows / shows.std() - 0.3 * by_teacher).coef_
    assert of_teacher == pytest.approx(0.3) and weights == pytest.approx(expected, abs=1e-6)


def test_answers_teach_a_false_concept_and_confirm_it():
    lesson = learn(marks(range(48)))
    assert truth_of(AXES[1]) < 0.6 and truth_of(lesson.weight) > 0.88
    assert (
        lesson.truth.outcome == "holds"
        and lesson.truth.overall.low < truth_of(lesson.weight) < lesson.truth.overall.high
    )
    assert (FEATURES[TRAIN] @ lesson.weight).std() == pytest.approx(1, abs=1e-3)


def test_random_answers_confirm_nothing_and_spare_a_true_concept():
    lessons = [learn(marks(range(48), np.random.default_rng(s).random(48) < 0.5), AXES[0], True) for s in range(40)]
    assert sum(lesson.truth.outcome == "holds" for lesson in lessons) <= 2
    assert np.mean([lesson.truth.overall.value for lesson in lessons]) < 0.53  # no answer measured its own training
    assert np.median([truth_of(lesson.weight) for lesson in lessons]) > 0.9


def test_held_out_answers_only_measure():
    plain, more = learn(marks(range(30))), learn(marks(range(30)) | marks([*VAL, *TEST], ~SHOWS))
    assert np.array_equal(plain.weight, more.weight) and more.truth.overall.value < 0.3
    assert more.without_test.yes + more.without_test.no == 30 + len(VAL)


def judged(rows, shows=SHOWS):
    return JudgeGrid(model="m", images=list(map(str, rows)), marks={"c": "".join(str(int(shows[n])) for n in rows)})


def test_a_judge_gives_way_to_a_person():
    wrong = judged(range(100), ~SHOWS)
    assert np.array_equal(learn(marks(range(200, 230)), judge=wrong).weight, learn(marks(range(200, 230))).weight)
    mixed = learn({"0": Mark(None), "1": Mark(not SHOWS[1])}, judge=judged(range(100))).truth
    assert (mixed.by, mixed.yes + mixed.no) == ("model", 99)
    assert mixed.yes == SHOWS[2:100].sum() + (not SHOWS[1])


def taught(fate, labels, *renames):
    layer = TaughtLayer([fate], {fate.concept: AXES[1]})
    edits = [Edit(id=1, kind="rename", concept=fate.concept, name=name) for name in renames]
    layer.learn(LEARNER, labels, edits)
    return layer


def fate(dropped_by=None, sources=("file",)):
    return Fate(
        "c",
        list(sources),
        [],
        not dropped_by,
        dropped_by,
        0.5,
        None,
        None,
        "unsupported" if dropped_by else "supported",
    )


NOISE = np.random.default_rng(5).random(1500) < 0.5


@pytest.mark.parametrize(
    ("before", "labels", "after"),
    [
        (fate("evidence"), {"review": {"c": marks(range(48))}}, (None, "confirmed")),
        (fate("agreement"), {"review": {"c": marks(range(48))}}, (None, "confirmed")),
        (fate("class_similarity"), {"review": {"c": marks(range(48))}}, ("class_similarity", "unsupported")),
        (fate("evidence"), {"review": {"c": marks(range(10))}}, ("evidence", "unsupported")),
        (fate("evidence"), {"judge": judged(range(48))}, (None, "supported")),
        (fate(), {"review": {"c": marks(range(10))}}, (None, "supported")),
        (fate(), {"review": {"c": marks(range(99), NOISE)}}, ("answers", "unsupported")),
        (fate(sources=["pinned"]), {"review": {"c": marks(range(99), NOISE)}}, (None, "unsupported")),
        (fate(), {"review": {"c": marks(TEST)}}, (None, "unsupported")),
    ],
)
def test_a_name_is_confirmed_or_lost(before, labels, after):
    found = taught(before, ConceptLabels(**labels)).fates["c"]
    assert (found.dropped_by, found.evidence) == after and found.kept == (not found.dropped_by)


def test_a_named_pattern_needs_answers_of_its_own():
    pattern = Fate("pattern 1", ["pattern"], [], True, None, 0, None, None, "unnamed")

    def kept(given):
        layer = taught(pattern, ConceptLabels(review={"red": given}), "red")
        assert np.array_equal(read_priors(priors_bytes(layer.priors))["red"].weight, AXES[1])
        return {name: fate.evidence for name, fate in layer.fates.items() if fate.kept}

    assert kept({}) == {"red": "unsupported"}
    assert kept(marks(range(48))) == {"red": "confirmed"}
    assert kept(marks(range(99), NOISE)) == {"pattern 1": "unnamed"}


def test_a_new_name_is_not_flattered_by_what_the_old_one_learned():
    labels = ConceptLabels(review=dict.fromkeys(["c", "new"], marks(range(30), NOISE)))
    assert taught(fate(sources=["pinned"]), labels, "new").fates["new"].truth.overall.value < 0.7


def test_answers_outlast_a_failed_old_name_and_a_changed_pool():
    labels = ConceptLabels(review={"c": marks(range(99), NOISE), "new": marks(range(48))})
    for renames in (["new"], []):
        fates = taught(fate(), labels, *renames).fates
        assert (fates["new"].kept, fates["new"].evidence, fates["c"].kept) == (True, "confirmed", False)


def test_the_advice_says_when_to_stop():
    assert not advise(None, True).is_done and advise(None, False).is_done
    assert "12 more" in advise(learn(marks(range(12))).truth, True).text
    assert advise(learn(marks(range(48))).truth, True).is_done
    assert "would not help" in advise(learn(marks(range(99), NOISE)).truth, True).text
    assert "too rare" in advise(learn(marks(range(99), np.arange(99) == 0)).truth, True).text


def test_a_rare_class_fills_half_a_grid_and_the_weights_undo_that():
    items = [Item(path="", label=str(n % 50), sha256=str(n), split="train", group=str(n)) for n in range(5000)]
    grids, asked = Grids(items), {}
    for _ in range(5):
        grid = grids.next("a mane", ["7"], asked)
        assert len(grid) == GRID and not grid.keys() & asked.keys()
        asked |= grid
    its = [weight for sha256, weight in asked.items() if int(sha256) % 50 == 7]
    assert len(its) == 30 and sum(its) / sum(asked.values()) == pytest.approx(1 / 50)
    assert set(grids.next("fur", list(map(str, range(20))), ()).values()) == {1}
    assert len(Grids(items[:5]).next("fur", (), ["0"])) == 4
