"""The audit's checks of the data: shortcuts, wrong labels and copies."""

from functools import partial

import numpy as np
from PIL import Image
from pydantic import BaseModel

from cbmflow.audit import classifier, copies, labels, shortcuts
from cbmflow.audit.summary import examined
from cbmflow.data.dataset import Dataset, Item
from cbmflow.data.decode import decode
from cbmflow.data.details import Details
from cbmflow.data.groups import group_copies
from cbmflow.data.ledger import Ledger
from cbmflow.data.likeness import THUMBNAIL_FROM, signature
from cbmflow.data.snapshot import ImageFiles
from cbmflow.encoders.image import shared_encoder
from cbmflow.files import json_bytes
from cbmflow.matrices import UnitRows, spans
from cbmflow.model import read_applied, read_folder
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import LEDGER, Workspace
from cbmflow.tasks.baselines import read_linear
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.cases import Prediction
from cbmflow.tasks.filter import read_texts
from cbmflow.tasks.head import Stored

_DECODED_SIDE = 336


class Watched(BaseModel):
    """The images that the teacher looks for watermarks in."""

    teacher: str
    images: File
    direction: File


def watermark_scores(workspace: Workspace, watched: Watched) -> dict[str, float]:
    hashes, direction = watched.images.read(workspace, list[str]), read_texts(workspace, watched.direction)
    with Database(workspace).matrix(watched.teacher, hashes) as embeddings:
        scores = np.concatenate([UnitRows(embeddings)[rows] @ direction for rows in spans(len(hashes))])
    return dict(zip(hashes, scores.tolist(), strict=True))


def open_small(images: ImageFiles, item: Item) -> Image.Image:
    image = decode(images.file(item.sha256), _DECODED_SIDE)
    return image.reduce(max(1, min(image.size) // _DECODED_SIDE))


@step("shortcuts", "Looking for shortcuts")
def check_shortcuts(
    workspace: Workspace, model: Stored, items: File, new: bool, watched: Watched, images: ImageFiles
) -> File:
    backbone, bottleneck = read_folder(workspace.root / model.folder)
    found = shortcuts.find_shortcuts(
        items.read(workspace, list[Item]),
        partial(open_small, images),
        watermark_scores(workspace, watched),
        bottleneck.classes,
        lambda some: bottleneck.logits(np.concatenate(list(shared_encoder(backbone).embed_all(some)))),
        new,
        [pair for edit in read_applied(workspace.root / model.folder) for pair in edit.erased],
    )
    return File.store(workspace, "shortcuts.json", json_bytes(found))


@step("labels")
def check_labels(
    workspace: Workspace, manifest: File, new: bool, classes: list[str], backbone: str, judge: File | Stored | None
) -> File:
    """`judge` is a classifier that has seen none of the images. Without one, each is judged by all the others."""
    items = [item for item in examined(manifest.read(workspace, Dataset), new) if item.label]
    found, number = None, {label: k for k, label in enumerate(classes)}
    if len(items) >= labels.LEAST_IMAGES:
        given = np.array([number[item.label] for item in items])
        with Database(workspace).matrix(backbone, [item.sha256 for item in items]) as features:
            if judge:
                linear = (
                    read_linear(workspace, judge)
                    if isinstance(judge, File)
                    else read_folder(workspace.root / judge.folder)[1]
                )
                found = labels.check_labels(items, classes, given, lambda rows: linear.logits(features[rows]))
            else:
                found = labels.check_labels(items, classes, given, labels.leave_one_out(features, given, len(classes)))
    return File.store(workspace, "labels.json", json_bytes(found))


@step("classifier")
def check_classifier(
    workspace: Workspace, scores: str, classes: list[str], train: File, tested: File, units: list[int]
) -> File:
    """`scores` is the fingerprint of the backbone up to its own classifier. `tested` are predictions."""
    database, number = Database(workspace), {label: k for k, label in enumerate(classes)}
    items, rows = train.read(workspace, list[Item]), tested.read(workspace, list[Prediction])
    found = classifier.compare(
        database.embeddings(scores, [item.sha256 for item in items]),
        np.array([number[item.label] for item in items]),
        database.embeddings(scores, [row.sha256 for row in rows]),
        np.array([number[row.predicted] for row in rows]),
        np.array([number.get(row.label, -1) for row in rows]),
        len(classes),
        np.array(units),
    )
    return File.store(workspace, "classifier.json", json_bytes(found))


@step("copies")
def check_copies(
    workspace: Workspace, manifest: File, new: bool, backbone: str, exact: bool, images: ImageFiles
) -> File:
    """The images are grouped again, as the manifest may be that of a model trained under another setting."""
    items, known = examined(manifest.read(workspace, Dataset), new=False), Ledger.read(workspace.root / LEDGER).entries

    def signature_of(sha256: str) -> bytes:
        return known[sha256].signature if sha256 in known else signature(decode(images.file(sha256), THUMBNAIL_FROM))

    signatures = {item.sha256: signature_of(item.sha256) for item in items}
    group_of = group_copies(signatures, Ledger(), Details(workspace.cache, images.file), not exact)[0]
    with Database(workspace).matrix(backbone, [item.sha256 for item in items]) as features:
        held_out = ["test"] if new else ["test", "val"]
        found = copies.check_copies(items, features, held_out, group_of, signatures, exact)
    return File.store(workspace, "copies.json", json_bytes(found))
