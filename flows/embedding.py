"""Embed images in shards, and give the teacher no more of them than it needs."""

from collections.abc import Generator, Sequence
from contextlib import closing

from cbmflow.data.snapshot import ImageFiles
from cbmflow.encoders.image import computes_as_named, reduced_precision
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.files import json_bytes
from cbmflow.logs import log
from cbmflow.method.layer import HELD_OUT_ROWS
from cbmflow.params import Params
from cbmflow.progress import progress
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File
from cbmflow.tasks.cluster import Cluster
from cbmflow.tasks.embed import Shard, embed_on_cluster, embed_shard
from cbmflow.tasks.layer import Taught, try_layer

FIRST_TEACHER_IMAGES = 1000
_LEAST_SHARD = 1024
_SENT_IMAGES = 256
_SENT_BYTES = 32 * 2**20


def worth_doubling(before: float, reached: float, params: Params) -> bool:
    """From the agreement before and after the last doubling. The next one gains about half as much."""
    return (reached - before) / 2 >= params.teacher.min_gain and reached < params.layer.enough_agreement


class Embedder:
    """One run's embedding. `done` holds the hashes of the images that it had to embed."""

    def __init__(self, workspace: Workspace, images: ImageFiles, cluster: Cluster | None) -> None:
        self.workspace, self.images, self.cluster = workspace, images, cluster
        self.done: set[str] = set()
        self.encoders: set[str] = set()

    def computes(self, spec: EncoderSpec) -> bool:
        """Whether this machine and every worker have the spec's precision."""
        if not computes_as_named(spec):
            return False
        return not self.cluster or set(self.cluster.ask_workers(reduced_precision)) <= {spec.precision}

    def can_embed(self, spec: EncoderSpec, hashes: Sequence[str]) -> bool:
        """Whether these images can be had at the spec's precision. If all are stored, any machine will do."""
        if spec.precision == "fp32":
            return True
        database = Database(self.workspace)
        database.load_shards()
        return not database.missing(spec.fingerprint, hashes) or self.computes(spec)

    def embed(self, spec: EncoderSpec, hashes: Sequence[str]) -> None:
        """Embed what the database lacks."""
        self.encoders.add(spec.fingerprint)
        database = Database(self.workspace)
        database.load_shards()  # those of a run that was cut short
        if not (missing := database.missing(spec.fingerprint, hashes)):
            return
        log.info("Embedding %d distinct images with %s in %s", len(missing), spec.name, spec.precision)
        shards = self._spread(spec, missing, self.cluster) if self.cluster else self._here(spec, missing)
        with closing(shards), progress("embedded", len(missing), "images") as bar:
            for shard in shards:
                bar.update(shard.images)
        database.load_shards()
        self.done.update(missing)

    def _here(self, spec: EncoderSpec, hashes: list[str]) -> Generator[Shard, None, None]:
        count, offered = 0, _LEAST_SHARD
        while count < len(hashes):
            some = hashes[count : count + offered]
            yield (shard := embed_shard(self.workspace, spec, some, len(hashes) - count, self.images))
            count, offered = count + shard.images, max(_LEAST_SHARD, 2 * shard.images)

    def _spread(self, spec: EncoderSpec, hashes: list[str], cluster: Cluster) -> Generator[Shard, None, None]:
        at_once = 2 * cluster.threads()  # one on its way, and one being worked on
        most, size = min(_SENT_IMAGES, 8 * -(-len(hashes) // (8 * max(at_once, 1)))), 0
        shards: list[list[str]] = [[]]
        for sha256 in hashes:
            if len(shards[-1]) == most or size >= _SENT_BYTES:
                shards.append([])
                size = 0
            shards[-1].append(sha256)
            size += self.images.file(sha256).stat().st_size
        return cluster.spread(
            lambda some: embed_on_cluster(self.workspace, spec, some, self.images, cluster), shards, at_once
        )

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
