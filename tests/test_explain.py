"""The explainers against known answers."""

from itertools import permutations

import numpy as np
import pytest

from cbmflow import explain

QUARTERS = np.kron(np.arange(4).reshape(2, 2), np.ones((16, 16), dtype=int))
IMAGE = np.repeat(np.array([200, 0, 140, 60], dtype=np.uint8)[QUARTERS][..., None], 3, axis=2)
# Hiding a quarter sets it to the mean, 100.
TRUE_EFFECTS = [2 * (200 - 100), 0, -(140 - 100), 0]
TILES = np.kron(np.arange(25).reshape(5, 5), np.ones((2, 2), dtype=int))
TABLE = np.random.default_rng(0).normal(3, [1, 10, 0.1, 5, 2, 1], (400, 6))
SLOPES = np.array([1, -0.3, 20, 0, 0.1, 0])


def linear(images):
    return 2 * images[:, :16, :16].mean(axis=(1, 2, 3)) - images[:, 16:, :16].mean(axis=(1, 2, 3))


def on_tiles(function, **options):
    """LIME for a function of which of 25 tiles are shown."""
    return explain.lime_image(
        lambda images: function(images[:, ::2, ::2].reshape(-1, 25)),
        np.ones((10, 10)),
        segments=TILES,
        fill=0,
        **options,
    )


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_image_explainers_recover_a_linear_model(batch_size):
    lime = explain.lime_image(linear, IMAGE, segments=QUARTERS, batch_size=batch_size)
    np.testing.assert_allclose(lime.weights, TRUE_EFFECTS, atol=0.1)
    assert lime.r2 > 0.999 and lime.settled and not lime.doubts and lime.indices[:2].tolist() == [0, 2]
    occlusion = explain.occlude_image(linear, IMAGE, grid=2, batch_size=batch_size)
    np.testing.assert_allclose(occlusion.drops.ravel(), TRUE_EFFECTS)
    shap = explain.shap_image(linear, IMAGE, segments=QUARTERS, batch_size=batch_size)
    np.testing.assert_allclose(shap.values, TRUE_EFFECTS, atol=1e-6)
    assert occlusion.score == shap.score == 260 and shap.exact


@pytest.mark.parametrize("correlated", [False, True])
def test_table_explainers_recover_a_linear_model(correlated):
    lime = explain.lime_tabular(lambda rows: rows @ SLOPES, TABLE[0], TABLE, features=4, correlated=correlated)
    assert lime.indices.tolist() == [1, 2, 0, 4] and not lime.doubts
    np.testing.assert_allclose(lime.weights, (SLOPES * TABLE.std(axis=0))[lime.indices], rtol=1e-4)
    contributions = SLOPES * (TABLE[0] - TABLE.mean(axis=0))
    for average in (False, True):
        occlusion = explain.occlude_tabular(lambda rows: rows @ SLOPES, TABLE[0], TABLE, average=average)
        shap = explain.shap_tabular(lambda rows: rows @ SLOPES, TABLE[0], TABLE, 30, average=average)
        np.testing.assert_allclose([occlusion.drops, shap.values], [contributions] * 2, atol=1e-8)


def test_further_outputs_are_mapped_at_no_further_cost():
    asked = []

    def both(images):
        asked.append(len(images))
        return np.column_stack([linear(images), images[:, 16:, 16:].mean(axis=(1, 2, 3))])

    lime = explain.lime_image(both, IMAGE, segments=QUARTERS)
    assert sum(asked) == lime.samples == 128
    np.testing.assert_allclose(lime.maps, [[0, 0, 0, -40]], atol=0.1)
    np.testing.assert_allclose(explain.occlude_image(both, IMAGE, grid=2).maps, [[0, 0, 0, -40]])


def test_noise_spends_the_budget_and_is_shown_as_such():
    rng = np.random.default_rng(0)
    noise = on_tiles(lambda shown: rng.normal(size=len(shown)), samples=320)
    assert noise.samples == 320 and not noise.settled and noise.left_out_r2 < 0.05
    assert "had not settled after 320 samples" in noise.doubts[0] and "linear fit" in noise.doubts[-1]
    flat = on_tiles(lambda shown: np.full(len(shown), 0.3))
    assert flat.r2 == 0 and not flat.weights.any() and "never changed" in flat.doubts[0]
    assert not on_tiles(lambda shown: shown[:, 0], samples=64).settled  # one block cannot be checked against another
    assert np.isinf(on_tiles(lambda shown: shown[:, 0] + rng.normal(size=len(shown)), samples=30).high).all()


def test_table_sampling_goes_on_only_until_it_settles():
    rng = np.random.default_rng(0)
    lime = explain.lime_tabular(lambda x: x[:, 0] + 5 * rng.normal(size=len(x)), TABLE[0], TABLE, 500_000, features=1)
    assert lime.settled and 5000 < lime.samples < 500_000 and lime.indices.tolist() == [0]


def test_an_explanation_that_depends_on_the_width_says_so():
    unit = np.outer([-1, 1], np.ones(3))
    lime = explain.lime_tabular(
        lambda x: np.tanh(9 * x[:, 0]) + x[:, 1] ** 3, np.zeros(3), unit, kernel_width=1, features=1
    )
    assert lime.indices.tolist() == [0] and any("width" in doubt for doubt in lime.doubts)


def test_intervals_cover_the_converged_weights():
    rng = np.random.default_rng(0)
    mixing, out = rng.normal(size=(25, 8)), rng.normal(size=8)

    def network(shown):
        return np.tanh((shown - 0.5) @ mixing) @ out

    truth = on_tiles(network, samples=40_000, stop_early=False, seed=99, batch_size=4096).weights
    runs = [on_tiles(network, samples=128, seed=seed) for seed in range(40)]
    assert 0.92 < np.mean([(run.low < truth) & (truth < run.high) for run in runs]) < 0.99


def test_one_seed_fixes_lime_and_its_segments():
    photo = np.kron(np.random.default_rng(0).integers(0, 255, (8, 8, 3)), np.ones((4, 4, 1))).astype(np.uint8)
    first, again, other = (explain.lime_image(lambda x: linear(x) ** 3, photo, seed=seed) for seed in (1, 1, 2))
    assert first.weights.tolist() == again.weights.tolist() != other.weights.tolist()
    assert (first.segments == again.segments).all() and first.seed == 1


def test_correlated_samples_keep_the_correlations_and_constants_stay_put():
    table = np.column_stack([TABLE[:, 0], -4 * TABLE[:, 0] + TABLE[:, 2], TABLE[:, 1], np.full(400, 0.1)])
    asked = []
    lime = explain.lime_tabular(lambda x: asked.append(x) or x[:, 0], table[0], table, correlated=True)
    assert asked[0][0].tolist() == table[0].tolist() and (asked[0][:, 3] == 0.1).all()
    np.testing.assert_allclose(np.corrcoef(asked[0][:, :3].T), np.corrcoef(table[:, :3].T), atol=0.05)
    assert lime.groups == [[0, 1]] and 3 not in lime.indices


def test_correlated_samples_leave_each_feature_its_own_slope():
    table = TABLE / TABLE.std(axis=0) + np.random.default_rng(1).normal(0, 1.4, (400, 1))
    slopes = np.array([3, -2, 1, 1, 1, 1])
    lime = explain.lime_tabular(lambda rows: rows @ slopes, table[0], table, features=2, correlated=True)
    np.testing.assert_allclose(lime.weights, (slopes * table.std(axis=0))[:2], rtol=1e-3)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_superpixels_follow_an_edge(channels):
    dark = np.add.outer(np.arange(60), np.arange(60)) < 53
    segments = explain.superpixels(np.repeat(np.where(dark, 10, 240).astype("u1")[..., None], channels, axis=2))
    mostly_dark = np.bincount(segments.ravel(), dark.ravel()) > np.bincount(segments.ravel()) / 2
    assert (mostly_dark[segments] != dark).mean() < 0.02  # a plain grid gets 0.05


def test_shap_gives_the_exact_shapley_values_of_a_small_model():
    def model(x):
        return x[:, 0] * x[:, 1] * x[:, 5] + np.maximum(x[:, 3], x[:, 4]) * x[:, 2] ** 2

    x, background, exact = TABLE[0], TABLE[1:9], np.zeros(6)
    for order in permutations(range(6)):
        worth = [model(np.where(np.isin(range(6), order[:n]), x, background)).mean() for n in range(7)]
        exact[list(order)] += np.diff(worth) / 720
    shap = explain.shap_tabular(model, x, background, average=True)
    np.testing.assert_allclose(shap.values, exact, atol=1e-8)
    assert shap.exact and shap.samples == 64

    wide = np.column_stack([TABLE, TABLE, TABLE])
    sampled = explain.shap_tabular(model, wide[0], wide[1:9], 4000, average=True)
    assert not sampled.exact and sampled.baseline + sampled.values.sum() == pytest.approx(model(wide[:1])[0])
    assert (abs(sampled.values - np.pad(exact, (0, 12))) <= 1.6 * (sampled.high - sampled.values)).all()
    assert (sampled.high - sampled.values).max() < 0.1 * abs(exact).max()


def test_deletion_tells_a_true_order_from_a_false_one():
    true = explain.deletion_curves(linear, IMAGE, QUARTERS, TRUE_EFFECTS, steps=4, orders=8)
    assert true.deletion.tolist() == [260, 60, 60, 60, 100] and true.insertion.tolist() == [100, 300, 300, 300, 260]
    false = explain.deletion_curves(linear, IMAGE, QUARTERS, -np.array(TRUE_EFFECTS))
    assert min(true.deletion_gain, true.insertion_gain) > 0 > max(false.deletion_gain, false.insertion_gain)


def test_correlated_features_are_shuffled_together():
    table = np.column_stack([TABLE[:, 0], TABLE[:, 0] + 0.01 * TABLE[:, 3], TABLE[:, 5]])
    truth = table[:, 0] - table[:, 1] + table[:, 2]

    def score(rows):
        return -((rows[:, 0] - rows[:, 1] + rows[:, 2] - truth) ** 2)

    first, second = explain.permutation_importance(score, table)
    assert (first.features, second.features) == ([2], [0, 1]) and second.drop < 0.01
    assert first.low < 2 * table[:, 2].var() < first.high
    assert explain.permutation_importance(score, table, groups=[[0]])[0].drop > 1  # alone, it makes impossible rows


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: explain.lime_tabular(lambda x: x[:, :2], TABLE[0], TABLE), "choose a class"),
        (lambda: explain.lime_tabular(lambda x: x[:, 0] * np.nan, TABLE[0], TABLE), "NaN"),
        (lambda: explain.lime_tabular(np.sum, TABLE[0, :2], TABLE), "x has 2 values"),
        (lambda: explain.lime_tabular(np.sum, TABLE[0], TABLE[:1]), "No feature varies"),
        (lambda: explain.lime_tabular(np.sum, TABLE[0], TABLE, kernel_width=0), "above 0"),
        (lambda: explain.lime_image(linear, IMAGE.transpose(2, 0, 1)), "height, width"),
        (lambda: explain.lime_image(linear, IMAGE, segments=TILES), "one region number a pixel"),
        (lambda: explain.shap_tabular(np.sum, TABLE[0], TABLE, 10), "at least 24"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
