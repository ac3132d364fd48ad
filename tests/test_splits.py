from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from conftest import read_again
from hypothesis import given, settings
from hypothesis import strategies as st

from cbmflow.audit.checks import copies
from cbmflow.data.ledger import Ledger
from cbmflow.data.splits import HashedImage, assign
from cbmflow.errors import UserError
from cbmflow.files import digest
from cbmflow.params import DataParams


def picture(n, label, given=None, saved=0, path=None):
    """Picture `n` after being saved `saved` times: other bytes, nearly the same pixels."""
    pixels = np.random.default_rng(n).integers(5, 250, 432) + saved % 2
    path = path or f"{given}/{label}/{n}-{saved}.jpg"
    return HashedImage(path, label, digest(n, saved), pixels.astype(np.uint8).tobytes(), given)


def pictures(a, b, given=None, start=0):
    return [picture(start + n, "a" if n < a else "b", given) for n in range(a + b)]


def split(images, ledger=None, seed=0):
    items, ledger = assign(images, ledger or Ledger(), DataParams(), seed)
    return [item.split for item in items], read_again(ledger)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.integers(3, 20), st.integers(3, 20), st.lists(st.tuples(st.integers(0, 4), st.integers(0, 999)), max_size=12))
def test_no_picture_ever_changes_split(a, b, changes):
    current = list(enumerate(pictures(a, b)))
    splits, ledger = split([image for _, image in current])
    home = {n: s for (n, _), s in zip(current, splits, strict=True)}
    for turn, (change, pick) in enumerate(changes, start=1):
        at = pick % len(current)
        n, image = current[at]
        if change == 0:
            current.append((100 + turn, picture(100 + turn, image.label)))
        elif change == 1:
            current[at] = n, replace(image, path=f"moved/{turn}.jpg")
        elif change == 2:  # saved again and moved at once
            current[at] = n, picture(n, image.label, saved=turn)
        else:
            current.append((n, picture(n, image.label if change == 3 else "a", saved=turn)))
        splits, ledger = split([image for _, image in current], ledger, seed=turn)
        assert all(home.setdefault(n, s) == s for (n, _), s in zip(current, splits, strict=True))
        assert len({(image.label, s) for (_, image), s in zip(current, splits, strict=True)}) == 6


def test_splits_follow_the_shares_and_the_seed_but_not_the_order():
    images = pictures(100, 20)
    splits, _ = split(images)
    assert Counter(splits[:100]) == {"train": 70, "val": 15, "test": 15}
    assert split(images[::-1])[0] == splits[::-1]
    assert split(images, seed=1)[0] != splits


def test_an_image_that_comes_back_returns_to_its_split():
    images = pictures(30, 30)
    before, ledger = split(images)
    _, ledger = split(images[5:], ledger)
    assert split(images, ledger, seed=9)[0] == before


def test_an_overwritten_file_keeps_its_split():
    images = pictures(10, 10)
    before, ledger = split(images)
    edited = [picture(500 + n, image.label, path=image.path) for n, image in enumerate(images)]
    assert split(edited, ledger)[0] == before


def test_own_splits_are_kept_and_validation_comes_from_train():
    splits, _ = split(pictures(20, 20, "train") + pictures(2, 2, "test", start=100))
    assert splits[40:] == ["test"] * 4
    assert Counter(splits[:40]) == {"train": 34, "val": 6}


def test_a_copy_across_own_splits_is_kept_and_reported():
    images = pictures(5, 5, "train") + pictures(2, 2, "test", start=100) + [picture(0, "a", "test", saved=1)]
    items, _ = assign(images, Ledger(), DataParams(), 0)
    assert (items[0].split, items[-1].split) == ("train", "test")
    check = copies.check_copies(items, np.eye(len(items), dtype="f4"), ["test", "val"])
    (finding,) = copies.findings(check, 5, 5, new=False)
    assert (finding.kind, finding.severity) == ("split_leak", "critical")


def test_copies_do_not_make_a_class_large_enough():
    with pytest.raises(UserError, match=r"'b' is too small to split.*2 distinct"):
        split([*pictures(5, 2), picture(6, "b", saved=1)])


def test_look_alikes_can_be_told_to_be_distinct():
    images = pictures(5, 0) + [picture(6, "b", saved=n) for n in range(3)]
    with pytest.raises(UserError, match=r"data\.copies=exact"):
        split(images)
    items, _ = assign(images, Ledger(), DataParams(copies="exact"), 0)
    assert {item.split for item in items[5:]} == {"train", "val", "test"}


def test_bursts_of_one_picture_do_not_fill_a_held_out_split():
    bursts = [picture(n, "a", saved=saved) for n in (100, 101, 102) for saved in range(6)]
    assert set(split(bursts + pictures(12, 5))[0][:18]) == {"train"}


def test_a_class_may_be_missing_from_an_own_test_split_but_not_from_val():
    assert split(pictures(5, 5, "train") + pictures(2, 0, "test", start=100))[0].count("test") == 2
    with pytest.raises(UserError, match="'b' has no readable image for your val split"):
        split(pictures(5, 5, "train") + pictures(2, 0, "val", start=100))


def patients(sizes, classes, start=0):
    owners = [f"p{start + number}" for number, size in enumerate(sizes) for _ in range(size)]
    return [replace(picture(1000 * start + n, classes[n % len(classes)]), cohort=p) for n, p in enumerate(owners)]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.integers(3, 12), min_size=3, max_size=30), st.sampled_from(["a", "ab", "abc"]), st.integers(0, 9))
def test_a_group_never_spans_splits(sizes, classes, seed):
    images = patients(sizes, classes)
    before, ledger = split(images, seed=seed)
    # More of the first patient, a new patient, and that one's copy of another's picture.
    more = [replace(picture(900, "a"), cohort="p0"), *patients([4], classes, start=50)]
    more.append(replace(picture(len(images) - 1, "a", saved=1), cohort="p50"))
    after, _ = split(images + more, ledger, seed)
    assert after[: len(images)] == before and after[-1] == before[-1]
    assert len({(i.cohort, s) for i, s in zip(images + more, after, strict=True)}) == len(sizes) + 1
    assert len({(i.label, s) for i, s in zip(images, before, strict=True)}) == 3 * len(classes)


@pytest.mark.parametrize(("sizes", "classes"), [([10] * 20, "abcde"), ([2] * 100, "ab"), ([40] * 7, "ab")])
def test_groups_fill_the_shares(sizes, classes):
    counts = Counter(split(patients(sizes, classes))[0])
    assert all(abs(counts[name] / sum(sizes) - 0.15) < 0.02 for name in ("val", "test"))


def test_groups_that_come_later_are_placed_afresh_and_too_few_are_refused():
    images = patients([10] * 20, "ab")
    splits, _ = split(images, split([replace(image, cohort="") for image in images])[1])
    assert len(set(zip((image.cohort for image in images), splits, strict=True))) == 20
    assert Counter(splits) == {"train": 140, "val": 30, "test": 30}
    with pytest.raises(UserError, match="lies in 2 group"):
        split(images[:20])


def test_a_ledger_from_a_later_release_is_refused(tmp_path):
    (path := tmp_path / "ledger.json").write_bytes(b'{"format": 2}')
    with pytest.raises(UserError, match="Upgrade"):
        Ledger.read(path)
