"""Look at the backgrounds, and swap them: to test a model, and to train one that ignores them."""

import io
from functools import partial

import numpy as np
from PIL import Image
from pydantic import BaseModel

from cbmflow.audit import backgrounds, subjects
from cbmflow.audit.nuisance_search import open_small
from cbmflow.data.dataset import Item
from cbmflow.encoders.image import shared_encoder
from cbmflow.errors import CbmflowError, UserError
from cbmflow.logs import log
from cbmflow.runtime.artifacts import CachedModel, File, TrainingRows
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.tasks.bans import NuisanceFile

_SWAPPED = {"train": 4000, "val": 1000}
_SWAPPED_A_CLASS = 20
_ENOUGH_TO_JUDGE, _MOST_REPEATS = 200, 3
"""Few validation images are each put on several backgrounds."""
_DONORS = 400


class SurveyFiles(BaseModel):
    survey: File
    maps: File
    failed: bool = False


class BackgroundFiles(BaseModel):
    survey: File
    tests: File
    pictures: list[File]


@step("backgrounds", "Looking at the backgrounds", holds=lambda _, found: not found.failed)
def survey_backgrounds(run: RunContext, items: File, bit_depth: int) -> SurveyFiles:
    failed = False
    try:
        survey, maps = backgrounds.survey(run.items(items), partial(open_small, run.images.file, bit_depth))
    except CbmflowError as error:  # a machine without the hub may have every other model
        log.warning("The backgrounds are not checked. %s", error)
        survey, maps, failed = backgrounds.Survey(why_not=backgrounds.NOT_LOADED), np.zeros(0), True
    return SurveyFiles(survey=run.save("survey.json", survey), maps=run.save_arrays("maps", maps=maps), failed=failed)


@step("backgrounds")
def try_other_backgrounds(run: RunContext, model: CachedModel, surveyed: SurveyFiles) -> BackgroundFiles:
    folder, pictures = run.open_model(model), []

    def logits(images: list[Image.Image]) -> np.ndarray:
        with run.remembering(folder.backbone, surveyed.survey.sha256) as encoder:
            return folder.bottleneck.logits(encoder.embed_images(images))

    def keep(image: Image.Image) -> str:
        image.save(out := io.BytesIO(), "JPEG", quality=90)
        pictures.append(run.save("swapped.jpg", out.getvalue()))
        return pictures[-1].sha256

    survey, maps = run.read(surveyed.survey, backgrounds.Survey), run.arrays(surveyed.maps)["maps"]
    open_image = partial(open_small, run.images.file, folder.backbone.bit_depth)
    tests = backgrounds.swap_backgrounds(survey, maps, open_image, folder.bottleneck.classes, logits, keep)
    return BackgroundFiles(survey=surveyed.survey, tests=run.save("swaps.json", tests), pictures=pictures)


class SwappedRows(BaseModel):
    rows: TrainingRows
    """No background in them says anything of the class."""
    change: NuisanceFile
    """The training features before and after."""


@step("swap", "Putting the training images on each other's backgrounds")
def on_random_backgrounds(run: RunContext, rows: TrainingRows, manifest: File, seed: int) -> SwappedRows:
    dataset, rng = run.dataset(manifest), np.random.default_rng(seed)
    open_image = partial(open_small, run.images.file, dataset.bit_depth)
    chosen = {
        split: list(
            dict.fromkeys(dataset.split(split)[:most] + dataset.evenly(split, _SWAPPED_A_CLASS * len(rows.classes)))
        )
        for split, most in _SWAPPED.items()
    }
    items = chosen["train"] + chosen["val"]
    maps = dict(zip(items, subjects.subject_maps(subjects.squared(open_image(item)) for item in items), strict=True))
    chosen["val"] *= min(-(-_ENOUGH_TO_JUDGE // len(chosen["val"])), _MOST_REPEATS)
    donors = (item for item in dataset.evenly("train", _DONORS) if item in maps)
    bare = [
        b
        for item in donors
        if (b := subjects.background_of(subjects.squared(open_image(item)), maps[item])) is not None
    ]
    if not bare:
        raise UserError("These images have no background apart from their subject. Ban something else.")

    def swapped(some: list[Item]) -> np.ndarray:
        images = (subjects.on_background(open_image(item), maps[item], bare[rng.integers(len(bare))]) for item in some)
        return np.concatenate(list(shared_encoder(rows.backbone).embed_all(images)))

    features = {split: swapped(some) for split, some in chosen.items()}
    splits = {
        split: run.save_split(some).model_copy(
            update={"features": run.save_arrays("swapped", features=features[split])}
        )
        for split, some in chosen.items()
    }
    plain = run.database.embeddings(rows.backbone.fingerprint, [item.sha256 for item in chosen["train"]])
    both = run.save_arrays("planted", plain=plain, marked=features["train"])
    change = NuisanceFile(label="", kind="background", copied=True, features=both)
    return SwappedRows(rows=rows.model_copy(update=splits), change=change)
