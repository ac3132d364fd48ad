import numpy as np
import pytest

from cbmflow.concepts.patterns import Pictures

LOOKS = 4 * np.random.default_rng(0).normal(size=(7, 48))


def pictures(numbers, looks=6):
    """Image n has the look n modulo `looks`, whatever its company. From 1,000 on, all have the last."""
    rows = [LOOKS[-1 if n >= 1000 else n % looks] + np.random.default_rng(n).normal(size=48) for n in numbers]
    return Pictures([str(n) for n in numbers], np.array(rows, np.float32), "net"), np.array(rows)


def first_patterns(seed=0):
    some, features = pictures(range(240))
    return some, features, some.extend([], some.find(seed))


@pytest.mark.parametrize("seed", range(3))
def test_patterns_find_the_looks_and_are_standardised(seed):
    some, features, known = first_patterns(seed)
    assert [pattern.name for pattern in known] == [f"pattern {n + 1}" for n in range(len(known))]
    looks = [{int(sha256) % 6 for sha256 in pattern.pictures} for pattern in known]
    assert all(len(look) == 1 for look in looks) and set.union(*looks) == set(range(6))
    np.testing.assert_allclose((features @ np.array(list(some.weights(known).values())).T).std(axis=0), 1, atol=1e-3)
    assert some.extend(known, some.find(seed)) == known


def test_an_update_keeps_each_patterns_number_and_meaning():
    before, features, known = first_patterns()
    after, _ = pictures(range(10, 270))
    extended = after.extend(known, after.find(0))
    assert extended[: len(known)] == known and len(extended) <= len(known) + 2
    old, new = before.weights(known), after.weights(extended)
    assert len(old.keys() & new.keys()) >= 0.9 * len(old)
    assert min(np.corrcoef(features @ old[name], features @ new[name])[0, 1] for name in old.keys() & new.keys()) > 0.9


def test_a_new_look_gets_new_numbers_and_a_lost_one_rests():
    _, _, known = first_patterns()
    after, _ = pictures([*(n for n in range(240) if n % 6), *range(1000, 1040)])
    extended = after.extend(known, after.find(0))
    assert extended[len(known) :] and all(int(p.pictures[0]) >= 1000 for p in extended[len(known) :])
    resting = {pattern.name for pattern in extended} - set(after.weights(extended))
    assert resting == {pattern.name for pattern in known if int(pattern.pictures[0]) % 6 == 0}


def test_patterns_belong_to_their_backbone_and_few_or_equal_images_have_none():
    _, features, known = first_patterns()
    assert not Pictures([str(n) for n in range(240)], features.astype(np.float32), "other").weights(known)
    assert pictures(range(7))[0].find(0) == []
    assert Pictures(list(map(str, range(40))), np.ones((40, 8), np.float32), "net").find(0) == []
