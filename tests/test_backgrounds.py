"""Backgrounds that tell the classes: finding them, and banning them."""

import json
import tarfile
from pathlib import Path

import needs
import numpy as np
import pytest
from PIL import Image, ImageDraw

import cbmflow
from cbmflow.audit import backgrounds, subjects
from cbmflow.audit.checks.backgrounds import findings
from cbmflow.data.dataset import Item

GROUNDS = {"disc": (40, 130, 60), "square": (190, 150, 110)}
CONCEPTS = "a green field, a beige wall, sand, grass, a round shape, sharp corners, a ball, a box, straight edges"


def drawn(shape, ground, rng):
    colour = np.clip(np.array(GROUNDS[ground]) + rng.normal(0, 10, 3) + rng.normal(0, 12, (14, 14, 3)), 0, 255)
    image = Image.fromarray(colour.astype(np.uint8)).resize((224, 224), Image.Resampling.BICUBIC)
    (x, y), half = rng.integers(95, 130, 2), rng.integers(35, 55)
    box, fill = (x - half, y - half, x + half, y + half), (int(rng.integers(200)), 0, int(rng.integers(120, 256)))
    ImageDraw.Draw(image).rounded_rectangle(box, int(half * (1 if shape == "disc" else 0.55)), fill)
    return image


@pytest.mark.parametrize("is_skewed", [True, False])
def test_a_class_is_named_only_if_its_background_tells_it_and_the_model_relies_on_that(is_skewed):
    rng, classes = np.random.default_rng(0), list(GROUNDS)
    items = [Item(path=str(n), label=classes[n % 2], sha256=str(n), split="train", group=str(n)) for n in range(48)]
    images = {item: drawn(item.label, classes[n % 2 if is_skewed else n // 2 % 2], rng) for n, item in enumerate(items)}
    survey, maps = backgrounds.survey(items, images.get)
    assert (survey.accuracy > 0.9) == is_skewed

    def by_corner(pictures):
        return np.array([[0, (picture.getpixel((3, 3))[0] - 115) / 20] for picture in pictures])

    def said(logits):
        tests = backgrounds.swap_backgrounds(survey, maps, images.get, classes, logits, lambda _: "")
        return [(found.kind, sorted(found.classes)) for found in findings(tests, False)]

    assert said(by_corner) == ([("shortcut", classes)] if is_skewed else [])
    assert said(lambda some: np.zeros((len(some), 2))) == ([("telling_backgrounds", classes)] if is_skewed else [])


def test_subjects_match_the_masks_of_the_clothes_photos(tmp_path):
    with tarfile.open(needs.shared("clothes.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    photos = sorted((tmp_path / "clothes" / "images").rglob("*.*"))[:48]
    squares = [subjects.squared(Image.open(photo).convert("RGB")) for photo in photos]
    found = np.array(list(map(subjects.mask_of, squares, subjects.subject_maps(squares))))
    masks = (Image.open(tmp_path / "clothes" / "masks" / f"{photo.stem}.png") for photo in photos)
    true = np.array([np.asarray(mask.resize((224, 224), Image.Resampling.NEAREST)) > 0 for mask in masks])
    assert (found & true).sum() / (found | true).sum() > 0.6


@pytest.mark.long(seconds=90)
def test_a_ban_wins_back_images_on_the_other_background(trained, tmp_path):
    rng = np.random.default_rng(0)
    for shape in GROUNDS:
        (folder := tmp_path / "shapes" / shape).mkdir(parents=True)
        for n in range(40):
            drawn(shape, shape, rng).save(folder / f"{n}.png")
    (trained.root / "concepts.txt").write_text(CONCEPTS.replace(", ", "\n"))
    settings = "audit.backgrounds=true", "registry.name=shapes", "head.nec=4", "filters.presence=0"
    before = trained("run", tmp_path / "shapes", *(f"--set={setting}" for setting in settings))
    (found,) = (f for f in before["findings"] if f["kind"] == "shortcut" and "background" in f["message"])
    assert found["severity"] == "warning" and "--ban background" in found["next_step"]
    swaps = json.loads(Path(before["report"]).with_suffix(".json").read_bytes())["backgrounds"]["tests"][0]["swaps"]
    assert swaps[0]["before"] != swaps[0]["after"] and swaps[0]["picture"][:12] in Path(before["report"]).read_text()

    after = trained("edit", "--ban", "background", "--model", before["version"])
    assert after["edits"][0]["status"] == "applied" and "worst group" in after["edits"][0]["detail"]
    assert not any("relies on the background" in found["message"] for found in after["findings"])
    crossed = [drawn(shape, ground, rng) for shape, ground in [("disc", "square"), ("square", "disc")] * 20]

    def accuracy(result):
        model = cbmflow.load(f"models:/shapes/{result['version']}", trained.root)
        return np.mean(np.array(model.predict(crossed)) == list(GROUNDS) * 20)

    assert accuracy(after) > max(0.8, accuracy(before) + 0.3)
