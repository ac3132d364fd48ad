import numpy as np
import pytest

from cbmflow.audit.cases import choose_examples
from cbmflow.data.dataset import Item
from cbmflow.explain import lime_image, occlude_image
from cbmflow.method.bottleneck import Decision

QUARTERS = np.kron(np.arange(4).reshape(2, 2), np.ones((16, 16), dtype=int))
IMAGE = np.repeat(np.array([200, 0, 140, 60], dtype=np.uint8)[QUARTERS][..., None], 3, axis=2)
# Hiding a quarter sets it to the mean, 100.
TRUE_EFFECTS = [2 * (200 - 100), 0, -(140 - 100), 0]


def linear(images):
    return 2 * images[:, :16, :16].mean(axis=(1, 2, 3)) - images[:, 16:, :16].mean(axis=(1, 2, 3))


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_both_explainers_recover_a_linear_model(batch_size):
    lime = lime_image(linear, IMAGE, segments=QUARTERS, batch_size=batch_size)
    np.testing.assert_allclose(lime.weights, TRUE_EFFECTS, atol=0.5)
    assert lime.r2 > 0.999
    occlusion = occlude_image(linear, IMAGE, grid=2, batch_size=batch_size)
    np.testing.assert_allclose(occlusion.drops.ravel(), TRUE_EFFECTS)
    assert occlusion.score == 260


def test_lime_claims_no_fit_to_noise_or_a_constant():
    rng = np.random.default_rng(0)
    assert lime_image(lambda images: rng.normal(size=len(images)), IMAGE, samples=64).r2 < 0.1
    assert lime_image(lambda images: np.full(len(images), 0.3), IMAGE).r2 == 0


def test_one_seed_fixes_lime():
    first, again, other = (lime_image(lambda x: linear(x) ** 2, IMAGE, seed=seed).weights for seed in (1, 1, 2))
    assert first.tolist() == again.tolist() != other.tolist()


def test_examples_are_confident_errors_and_right_answers_of_different_classes():
    items = [Item(path="", label=label, sha256="", split="test", group="") for label in "aaaaaabb"]
    decisions = [Decision(label, 0.5 + i / 20, 0, 0, 0, []) for i, label in enumerate("bbbaaabb")]
    chosen = choose_examples(items, decisions, 4, 0)
    assert chosen[::2] == [2, 1]
    assert {items[i].label for i in chosen[1::2] if i > 2} == {"a", "b"}
    assert sorted(choose_examples(items, decisions, 99, 0)) == list(range(8))
