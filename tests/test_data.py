import tarfile
from collections import Counter

import needs
import pytest

from cbmflow.data.details import Details
from cbmflow.data.ledger import Ledger
from cbmflow.data.readers.folder import scan
from cbmflow.data.sample import SIGNS, draw_sample
from cbmflow.data.snapshot import Snapshot, check_readable
from cbmflow.data.splits import assign
from cbmflow.errors import UserError
from cbmflow.params import DataParams


def touch(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(b"")


def three(*folders):
    return [f"{folder}/{n}.jpg" for folder in folders for n in range(3)]


def test_scan_passes_over_clutter_and_loops(tmp_path):
    touch(tmp_path, *three("a", "b/nested", ".git", "__MACOSX"), "a/.DS_Store", "a/Thumbs.db", "LICENSE.txt", "x.JPG")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    (tmp_path / "c").mkdir()
    listing = scan(tmp_path)
    assert listing.notes == ["The folder 'c' is empty, so it is not a class."]
    assert [found.path for found in listing.files] == three("a", "b/nested")
    assert (listing.classes, listing.stray) == (["a", "b"], {"x.JPG": "not in a class folder"})


def test_scan_reads_split_folders(tmp_path):
    touch(tmp_path, *three("train/a", "train/b"), "Valid/a/1.jpg", "Test/b/1.jpg")
    found = {(found.split, found.label) for found in scan(tmp_path).files}
    assert found == {("train", "a"), ("train", "b"), ("val", "a"), ("test", "b")}


def test_a_class_without_training_images_is_set_aside(tmp_path):
    touch(tmp_path, *three("train/sea_lion", "train/1"), "validation/Sea Lion/1.jpg", "Test/-1/1.jpg")
    listing = scan(tmp_path)
    assert (listing.classes, len(listing.files), listing.untaught) == (["1", "sea_lion"], 7, {"-1": 1})


def test_links_and_both_forms_of_an_accent(tmp_path):
    touch(tmp_path, *three("data/cafe\u0301 noir", "data/caf\u00e9 noir/more", "elsewhere", "data/.ipynb_checkpoints"))
    (tmp_path / "data" / "thé").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data" / "thé" / "._0.jpg").touch()
    assert Counter(found.label for found in scan(tmp_path / "data").files) == {"caf\u00e9 noir": 6, "thé": 3}


def test_too_many_unreadable_files_stop_a_run_but_sidecars_do_not(tmp_path):
    draw_sample(tmp_path / "data", per_class=3)
    touch(tmp_path / "data", *(f"{label}/00{n}.xmp" for label in SIGNS for n in range(3)), *three("stop sign"))

    def check(most):
        listing = scan(tmp_path / "data")
        check_readable(listing, *Snapshot(tmp_path / "snapshot").take(listing, Ledger(), lambda: None), most)

    check(DataParams().max_skipped)
    touch(tmp_path / "data", "stop sign/notes.txt")
    with pytest.raises(UserError, match=r"(?s)4 of 19 files.*allows 20%.*0\.jpg: the file is empty"):
        check(DataParams().max_skipped)
    check(0.25)


def test_a_class_may_be_called_train(tmp_path):
    touch(tmp_path, *three("bus", "train"))
    assert scan(tmp_path).classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/a", "extra/a"], "mixes split folders"),
        (["train", "test"], "no class folders"),
        (["test/a", "test/b"], "no train folder"),
    ],
)
def test_ambiguous_layouts_are_refused(tmp_path, folders, message):
    touch(tmp_path, *three(*folders))
    with pytest.raises(UserError, match=message):
        scan(tmp_path)


def test_real_photos_are_split_with_their_copies_together(tmp_path):
    with tarfile.open(needs.shared("flowers.tar")) as archive:
        archive.extractall(tmp_path, filter="data")
    snapshot = Snapshot(tmp_path / "snapshot")
    seen, skipped = snapshot.take(scan(tmp_path / "flowers"), Ledger(), lambda: None)
    items, _ = assign(seen, Ledger(), DataParams(), 0, Details(None, snapshot.file))
    groups = {item.group for item in items}
    assert (len(items), skipped) == (2250, [])
    assert 2240 < len(groups) < 2250
    assert len({(item.group, item.split) for item in items}) == len(groups)
    assert len({(item.group, item.label) for item in items}) == len(groups) + 1
