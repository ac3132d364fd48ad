"""Give a model the means to decline an image that is unlike its training images. It is given no test image."""

from collections.abc import Iterator

import numpy as np

from cbmflow.edits import Edit, EditStatus, in_force
from cbmflow.files import json_bytes
from cbmflow.method import familiarity
from cbmflow.model_folder import EDIT_STATUSES, ModelFolder, folder_files
from cbmflow.runtime.artifacts import CachedModel, File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext

_IMAGES = 10_000
_IMAGES_A_CLASS = 20


@step("unknown")
def learn_the_familiar(
    run: RunContext, model: CachedModel, manifest: File, scenes: File | None, share: float, edits: list[Edit]
) -> CachedModel:
    """`scenes` are the backbone's own embeddings of phrases for all kinds of pictures."""
    folder, dataset = run.open_model(model), run.dataset(manifest)
    bottleneck, most = folder.bottleneck, max(_IMAGES, _IMAGES_A_CLASS * len(dataset.classes))
    items = list({item.group: item for item in dataset.split("train")[:most] + dataset.split("val")[:most]}.values())
    if len(items) < familiarity.LEAST_IMAGES:
        return model
    features = run.database.embeddings(folder.backbone.fingerprint, [item.sha256 for item in items])
    number = {label: k for k, label in enumerate(bottleneck.classes)}
    labels, texts = np.array([number[item.label] for item in items]), run.texts(scenes) if scenes else None
    with run.remembering(folder.backbone, "empty pictures") as encoder:
        empty = encoder.embed_images(familiarity.empty_pictures())
    units, activations = dataset.units(items), bottleneck.transform(features)
    bottleneck.familiarity = familiarity.fit(features, labels, units, activations, texts, empty, share)
    contents = folder.contents | folder_files(folder.backbone, bottleneck)
    if in_force(edits, "correct"):
        contents[EDIT_STATUSES] = json_bytes(list(_noting_declined_images(run, folder, edits)))
    return run.save_model(contents)


def _noting_declined_images(run: RunContext, folder: ModelFolder, edits: list[Edit]) -> Iterator[EditStatus]:
    """A correction changes an image's nearest class, and cannot make it familiar."""
    images = {edit.id: [edit.sha256] for edit in edits if edit.sha256}
    for status in folder.edit_statuses:
        if status.id in images and status.status != "stale":
            features = run.database.embeddings(folder.backbone.fingerprint, images[status.id])
            if folder.bottleneck.declines(features)[0]:
                note = "But it declines the image as unknown, so that is only its nearest class."
                status = status.model_copy(update={"detail": f"{status.detail} {note}"})
        yield status
