"""Step 4: embed images, one shard a task."""

import time

import numpy as np
from pydantic import BaseModel

from cbmflow.data.snapshot import ImageFiles
from cbmflow.encoders.image import shared_encoder
from cbmflow.encoders.spec import EncoderSpec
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
    encoder = shared_encoder(spec)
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
    return _set_aside(workspace, spec, hashes, cluster.call("embed-on-worker", embed_contents, spec, contents))


def embed_contents(spec: EncoderSpec, contents: list[bytes]) -> np.ndarray:
    return np.concatenate(list(shared_encoder(spec).embed_all(contents)))


def _set_aside(workspace: Workspace, spec: EncoderSpec, hashes: list[str], vectors: np.ndarray) -> Shard:
    data = shard_bytes(spec.fingerprint, hashes[: len(vectors)], vectors)
    return Shard(
        file=File.write(workspace, workspace.pending / f"{sha256(data)[:16]}.parquet", data), images=len(vectors)
    )
