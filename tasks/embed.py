"""Step 4: embed images, one shard a task."""

import time

import numpy as np
from pydantic import BaseModel

from cbmflow.data.snapshot import ImageFiles
from cbmflow.encoders.image import Encoder, computes_as_named, shared_encoder
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.errors import CbmflowError
from cbmflow.files import sha256
from cbmflow.stores.database import shard_bytes
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.cluster import Cluster

SHARD_SECONDS = 10.0


class Shard(BaseModel):
    file: File
    images: int


@step("embed")
def embed_shard(workspace: Workspace, spec: EncoderSpec, hashes: list[str], pending: int, images: ImageFiles) -> Shard:
    """Embed `hashes` from the start, stopping after the batch that passes SHARD_SECONDS: a crash loses no more.

    `pending` counts the images of this shard and the later ones.
    """
    encoder = _true_encoder(spec)
    encoder.expect(pending)
    deadline = time.monotonic() + SHARD_SECONDS
    batches = []
    for batch in encoder.embed_all(map(images.file, hashes)):
        batches.append(batch)
        if time.monotonic() > deadline:
            break
    return _set_aside(workspace, spec, hashes, np.concatenate(batches))


@step("embed")
def embed_on_cluster(
    workspace: Workspace, spec: EncoderSpec, hashes: list[str], images: ImageFiles, cluster: Cluster
) -> Shard:
    contents = [path.read_bytes() for path in map(images.file, hashes)]
    vectors = cluster.call("embed-on-worker", _embed_if_able, spec, contents)
    if vectors is None:  # the worker may have joined after the precision was chosen
        vectors = _embed_contents(spec, contents)
    return _set_aside(workspace, spec, hashes, vectors)


def _embed_if_able(spec: EncoderSpec, contents: list[bytes]) -> np.ndarray | None:
    return _embed_contents(spec, contents) if computes_as_named(spec) else None


def _embed_contents(spec: EncoderSpec, contents: list[bytes]) -> np.ndarray:
    return np.concatenate(list(_true_encoder(spec).embed_all(contents)))


def _true_encoder(spec: EncoderSpec) -> Encoder:
    """What is stored under a fingerprint must have been computed at its precision."""
    if not computes_as_named(spec):
        raise CbmflowError(
            f"This machine cannot run {spec.name} in {spec.precision}. Set backbone.precision and teacher.precision "
            "to fp32."
        )
    return shared_encoder(spec)


def _set_aside(workspace: Workspace, spec: EncoderSpec, hashes: list[str], vectors: np.ndarray) -> Shard:
    data = shard_bytes(spec.fingerprint, hashes[: len(vectors)], vectors)
    return Shard(
        file=File.write(workspace, workspace.pending / f"{sha256(data)[:16]}.parquet", data), images=len(vectors)
    )
