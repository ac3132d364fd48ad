"""Embed images in shards, and give the teacher no more of them than it needs."""

from collections.abc import Sequence

from cbmflow.data.snapshot import ImageFiles
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.files import json_bytes
from cbmflow.method.layer import HELD_OUT_ROWS
from cbmflow.params import Params
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, log
from cbmflow.tasks.embed import embed_shard, load_shard
from cbmflow.tasks.layer import Taught, try_layer
from cbmflow.tasks.progress import progress

FIRST_TEACHER_IMAGES = 1000
_LEAST_SHARD = 1024


def worth_doubling(before: float, reached: float, params: Params) -> bool:
    """From the agreement before and after the last doubling. The next one gains about half as much."""
    return (reached - before) / 2 >= params.teacher.min_gain and reached < params.layer.enough_agreement


class Embedder:
    """One run's embedding. `done` holds the hashes of the images that it had to embed."""

    def __init__(self, workspace: Workspace, images: ImageFiles) -> None:
        self.workspace = workspace
        self.images = images
        self.done: set[str] = set()

    def embed(self, spec: EncoderSpec, hashes: Sequence[str]) -> None:
        """Embed what the database lacks."""
        missing = Database(self.workspace).missing(spec.fingerprint, hashes)
        if not missing:
            return
        log.info("Embedding %d distinct images with %s in %s", len(missing), spec.name, spec.precision)
        with progress("embedded", len(missing), "images") as bar:
            count, offered = 0, _LEAST_SHARD
            while count < len(missing):
                some = missing[count : count + offered]
                shard = embed_shard(self.workspace, spec, some, len(missing) - count, self.images)
                load_shard(self.workspace, shard)
                count, offered = count + shard.images, max(_LEAST_SHARD, 2 * shard.images)
                bar.update(shard.images)
        self.done.update(missing)

    def teach(
        self, backbone: EncoderSpec, teacher: EncoderSpec, train: list[str], val: list[str], texts: File, params: Params
    ) -> Taught:
        """Run the teacher on ever more of `train`, until doubling them again would gain too little agreement.

        Both lists are in the order of their hashes, so their starts are random samples that an update barely moves.
        """

        def first(count: int) -> Taught:
            chosen = train[:count], val[:HELD_OUT_ROWS]
            self.embed(teacher, [*chosen[0], *chosen[1]])
            lists = [File.store(self.workspace, "images.json", json_bytes(hashes)) for hashes in chosen]
            return Taught(backbone=backbone.fingerprint, teacher=teacher.fingerprint, train=lists[0], val=lists[1])

        free = teacher.fingerprint == backbone.fingerprint
        count, before = len(train) if free or not params.teacher.min_gain else FIRST_TEACHER_IMAGES, -1.0
        while count < len(train):
            reached = try_layer(self.workspace, first(count), texts).agreement
            log.info("  With the teacher on %d images, agreement starts at %.3f", count, reached)
            if not worth_doubling(before, reached, params):
                break
            count, before = 2 * count, reached
        return first(count)
