"""Which images count as one picture: copies do, and the frames of a fixed camera do not."""

import json
import shutil
import tarfile
from collections import Counter
from dataclasses import replace

import needs
import numpy as np
import pyarrow.parquet as pq
import pytest
from conftest import read_again, saved
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from scipy.spatial import KDTree

from cbmflow.audit.checks.copies import check_copies
from cbmflow.data.dataset import Item
from cbmflow.data.decode import decode
from cbmflow.data.details import Details
from cbmflow.data.ledger import Ledger
from cbmflow.data.likeness import Signatures, signature
from cbmflow.data.neighbours import nearest_rows
from cbmflow.data.readers.folder import scan
from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.data.snapshot import Snapshot
from cbmflow.data.splits import assign
from cbmflow.files import sha256
from cbmflow.params import DataParams

LABELS = ("empty", "square", "disc")


def scene(n):
    return draw_scene(SIGNS["stop sign"], np.random.default_rng(n))


def frame(n, radius=4, noise=3, light=0.02, kind="JPEG", view=0):
    """Its class is `LABELS[n % 3]`."""
    rng, image = np.random.default_rng([view, n]), scene(view)
    x, y = rng.integers(radius, 224 - radius, 2).tolist()
    if n % 3:
        ImageDraw.Draw(image).regular_polygon((x, y, radius), 4 if n % 3 == 1 else 20, fill="#c060c0")
    pixels = np.asarray(image) * (1 + rng.uniform(-light, light)) + rng.normal(0, noise, (224, 224, 1))
    return saved(Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)), kind, quality=90)


def frames(count, start=0, **camera):
    return {f"{LABELS[n % 3]}/{n}.jpg": frame(n, **camera) for n in range(start, start + count)}


def scenes(count):
    return {f"{LABELS[n % 3]}/{n}.jpg": saved(scene(n), "JPEG", quality=90) for n in range(count)}


def resized(data, scale=0.7):
    image = decode(data)
    return saved(image.resize([round(side * scale) for side in image.size]), "JPEG", quality=85)


class Runs:
    """Ingests one set of files after another, as a workspace does."""

    def __init__(self, root):
        self.root, self.ledger, self.snapshot = root, Ledger(), Snapshot(root / "snapshot")

    def __call__(self, files, copies="similar"):
        shutil.rmtree(self.root / "photos", ignore_errors=True)
        write(self.root / "photos", files)
        seen, _ = self.snapshot.take(scan(self.root / "photos"), self.ledger, lambda: None)
        details = Details(self.root / "cache", self.snapshot.file)
        items, ledger = assign(seen, self.ledger, DataParams(copies=copies), 0, details)
        details.save()
        self.snapshot.keep_only(item.sha256 for item in items)
        self.ledger = read_again(ledger)
        return {item.path: item for item in items}


@pytest.fixture
def ingest(tmp_path):
    return Runs(tmp_path)


def write(folder, files):
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)


def pictures(items):
    """The paths of each group of several."""
    sizes = Counter(item.group for item in items.values())
    several = [group for group, size in sizes.items() if size > 1]
    return {frozenset(path for path, item in items.items() if item.group == group) for group in several}


@pytest.mark.parametrize(
    "camera",
    [{}, {"radius": 2, "kind": "PNG"}, {"radius": 30}, {"light": 0.3}, {"noise": 8, "light": 0}],
    ids=["small things", "specks", "large things", "changing light", "much noise"],
)
def test_frames_are_pictures_of_their_own_and_their_copies_are_found(ingest, camera):
    files = frames(60, **camera)
    copies = {"square/small.jpg": "square/1.jpg", "disc/small.jpg": "disc/2.jpg", "empty/wrong.jpg": "square/4.jpg"}
    items = ingest(files | {copy: resized(files[source]) for copy, source in copies.items()})
    assert pictures(items) == set(map(frozenset, copies.items()))
    assert all(items[copy].split == items[source].split for copy, source in copies.items())
    assert min(Counter((item.label, item.split) for item in items.values()).values()) >= 3


def test_a_few_frames_of_each_of_many_cameras_are_told_apart(ingest):
    files = {f"{LABELS[n % 3]}/{view}-{n}.jpg": frame(n, view=view) for view in range(12) for n in range(3)}
    assert pictures(ingest(files)) == set()


def test_many_copies_of_one_picture_are_no_camera(ingest):
    image = scene(0)
    copies = [saved(image, "JPEG", quality=quality) for quality in range(40, 100, 8)]
    copies += [resized(saved(image), scale) for scale in (0.3, 0.5, 0.8, 2)]
    copies += [saved(ImageEnhance.Brightness(image).enhance(1.02)), saved(image, "WEBP"), saved(image, "BMP")]
    copies += [saved(image, "JPEG", comment=str(n)) for n in range(40)]
    marked, flat = image.copy(), [Image.new("RGB", (32, 32), (n, 0, 0)) for n in range(5)]
    marked.paste("white", (8, 8, 14, 14))
    named = {f"empty/copy-{n}.jpg": copy for n, copy in enumerate(copies)}
    others = {f"disc/other-{n}.png": saved(other) for n, other in enumerate([marked, *flat])}
    assert pictures(ingest(scenes(30) | named | others)) == {frozenset([*named, "empty/0.jpg"])}


def real_photos(name):
    if name == "cifar100":
        table = pq.read_table(needs.shared("cifar100/train-00000-of-00005.parquet"))
        return [cell["bytes"] for cell in table["image"][:200].to_pylist()]
    with tarfile.open(needs.shared("flowers.tar")) as archive:
        return [archive.extractfile(file).read() for file in archive if file.name.endswith(".jpg")][::12]


@pytest.mark.parametrize("name", ["flowers", "cifar100"])
def test_the_closer_look_loses_no_copy_of_a_real_photo(ingest, name):
    changes = [
        resized,
        lambda data: saved(decode(data), "JPEG", quality=60),
        lambda data: saved(decode(data), "WEBP", quality=80),
        lambda data: saved(ImageEnhance.Brightness(decode(data)).enhance(1.02)),
    ]
    photos = real_photos(name)
    copies = [changes[n % 4](photo) for n, photo in enumerate(photos)]
    items = ingest(
        {f"{label}/{n}.jpg": data for label, some in (("a", photos), ("b", copies)) for n, data in enumerate(some)}
    )
    coarse = Signatures([signature(decode(data)) for data in photos + copies])
    alike = [n for n in range(len(photos)) if coarse.alike(n, np.array([len(photos) + n]))[0]]
    assert len(alike) > 0.8 * len(photos)
    assert pictures(items) == {frozenset([f"a/{n}.jpg", f"b/{n}.jpg"]) for n in alike}


def test_a_frame_that_comes_back_resized_returns_to_its_split_and_others_do_not_follow_it(ingest):
    files = frames(60)
    before = ingest(files)
    gone = [path for path, item in before.items() if item.split == "test" and item.label != "empty"]
    ingest(rest := {path: data for path, data in files.items() if path not in gone} | frames(30, start=60))
    after = ingest(rest | {f"{path}.again.jpg": resized(files[path]) for path in gone} | frames(30, start=90))
    assert {(after[f"{path}.again.jpg"].split, after[f"{path}.again.jpg"].group) for path in gone} == {
        ("test", before[path].group) for path in gone
    }
    assert pictures(after) == set()


def test_a_frame_is_looked_at_closely_only_once_and_a_photo_never(ingest, monkeypatch):
    ingest(frames(30))
    looked = []
    monkeypatch.setattr("cbmflow.data.details.decode", lambda data, side: looked.append(data) or decode(data, side))
    photos = {f"disc/photo-{n}.png": saved(scene(n)) for n in range(1, 9)}
    before = ingest(files := frames(33) | photos)
    assert sorted(looked) == sorted(frames(3, start=30).values())
    (cache,) = (ingest.root / "cache").iterdir()
    cache.write_bytes(cache.read_bytes()[:1000])
    assert ingest(files) == before


def test_neighbours_are_found_without_comparing_all():
    rng = np.random.default_rng(0)
    points = rng.normal(100, 1, (3000, 64))
    points = np.concatenate([points, points[:500] + rng.normal(0, 0.05, (500, 64))])
    others, distances = nearest_rows(points, 5)
    assert others[3000:, 0].tolist() == list(range(500))
    assert all(len({row, *found}) == 6 for row, found in enumerate(others.tolist()))
    expected = KDTree(points[:300]).query(points[:300], 6)
    others, distances = nearest_rows(points[:300], 5)
    assert (others == expected[1][:, 1:]).all() and np.allclose(distances, expected[0][:, 1:])


def test_the_setting_takes_effect_either_way(ingest):
    files = scenes(30)
    files |= {f"{path}.small.jpg": resized(data) for path, data in list(files.items())[:12]}
    exact = ingest(files, "exact")
    similar = ingest(files)
    assert (len(pictures(exact)), len(pictures(similar))) == (0, 12)
    assert all(len({similar[path].split for path in paths}) == 1 for paths in pictures(similar))
    moved = {path for path in files if exact[path].split != similar[path].split}
    assert moved and moved <= set().union(*pictures(similar))
    assert len({(item.label, item.split) for item in similar.values()}) == 9
    assert ingest(files) == similar
    again = ingest(files, "exact")
    assert pictures(again) == set() and ingest(files, "exact") == again
    sizes = Counter((item.label, item.split) for item in similar.values())
    for path in (path for path in files if again[path].split != similar[path].split):
        assert path in set().union(*pictures(similar)) and sizes[again[path].label, again[path].split] == 1


def as_one_group(ledger, hashes):
    """As a ledger has frames that were taken for copies."""
    false = {sha: replace(ledger.entries[sha], group=min(hashes)[:16], split="train") for sha in hashes}
    return Ledger(ledger.entries | false, ledger.paths)


def test_false_groups_in_a_ledger_are_dissolved_and_the_splits_they_starved_are_filled(ingest):
    items = ingest(files := frames(90))
    spared = {(item.label, item.split): item for item in items.values() if item.split != "train"}.values()
    ingest.ledger = as_one_group(ingest.ledger, [item.sha256 for item in items.values() if item not in spared])
    mended = ingest(files)
    assert pictures(mended) == set()
    assert all(mended[item.path].split == item.split for item in spared)
    assert min(Counter((item.label, item.split) for item in mended.values()).values()) >= 4
    assert ingest(files) == mended


def test_a_false_group_that_starves_no_split_moves_nothing(ingest):
    items = ingest(files := frames(60))
    ingest.ledger = as_one_group(ingest.ledger, [item.sha256 for item in items.values() if item.split == "train"])
    assert ingest(files) == items


def test_groups_keep_their_names_when_their_first_image_is_not_their_oldest(ingest):
    files = scenes(30)
    before = ingest(files)
    after = ingest(more := files | {f"{path}.small.jpg": resized(data) for path, data in files.items()})
    assert all(after[path] == item for path, item in before.items())
    ledger = ingest.ledger
    assert ingest(more) == after and ingest.ledger == ledger


def near_pairs(images, features, exact=False):
    """The last image is the test split."""
    hashes = [sha256(saved(image)) for image in images]
    items = [Item(path=str(n), label="a", sha256=sha, split="train", group=sha) for n, sha in enumerate(hashes)]
    items[-1] = replace(items[-1], split="test")
    signatures = dict(zip(hashes, map(signature, images), strict=True))
    check = check_copies(
        items, np.array(features, dtype="f4"), ["test"], signatures_of=lambda _: signatures, exact=exact
    )
    return [pair.other.path for pair in check.leaks]


def test_frames_that_the_backbone_cannot_tell_apart_are_no_near_duplicates():
    features = np.random.default_rng(0).normal(size=(21, 32))
    features[10:20] = features[0] + 0.6 * features[10:20]
    features[20] = features[0] + 0.001
    photos, shots = [scene(n) for n in range(1, 10)], [decode(frame(n, radius=12, light=0.2)) for n in range(12)]
    train = [shots[0], *photos, *shots[1:11]]
    assert near_pairs([*train, shots[11]], features) == []
    assert near_pairs([*train, ImageOps.mirror(shots[0])], features) == ["0"]
    assert near_pairs([*train, ImageOps.mirror(shots[0])], features, exact=True) == []


def test_a_near_duplicate_on_a_plain_backdrop_is_still_found():
    features = np.random.default_rng(0).normal(size=(21, 32))
    features[20] = features[0] + 0.001
    products = [ImageOps.expand(scene(n), 120, "white") for n in range(20)]
    assert near_pairs([*products, ImageOps.mirror(products[0])], features) == ["0"]


@pytest.mark.long(seconds=90)
def test_runs_and_audits_follow_the_setting(trained, tmp_path):
    def reported(outcome):
        found = json.loads((trained.root / outcome["report"]).with_suffix(".json").read_bytes())["copies"]
        return [{pair["image"]["path"], pair["other"]["path"]} for pair in found["leaks"] + found["clashes"]]

    def groups():
        return len({image["group"] for image in trained.read("snapshot/manifest.json")["images"]})

    labels = sorted(SIGNS)
    shots = {f"{labels[n % 3]}/frame-{n}.jpg": frame(n, radius=8) for n in range(24)}
    source = f"{labels[1]}/frame-1.jpg"
    write(trained.photos, shots | {f"{labels[2]}/wrong.jpg": resized(shots[source])})
    assert reported(trained.run()) == [{source, f"{labels[2]}/wrong.jpg"}] and groups() == 74

    images = trained.read("snapshot/manifest.json")["images"]
    seen = next(i["path"] for i in images if i["split"] == "train" and i["path"].startswith(f"{labels[2]}/frame"))
    write(tmp_path / "new", {f"{n}.jpg": frame(n, radius=8) for n in range(30, 36)} | {"a.jpg": resized(shots[seen])})
    assert reported(trained("audit", tmp_path / "new", "--model", "2")) == [{"a.jpg", seen}]

    assert reported(trained.run(data__copies="exact")) == [] and groups() == 75
    assert reported(trained("audit", tmp_path / "new", "--model", "2")) == []
