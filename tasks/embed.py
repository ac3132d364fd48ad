"""Step 4: embed images, one shard a task."""

import time

import numpy as np
from pydantic import BaseModel

from cbmflow.data.snapshot import ImageFiles
from cbmflow.encoders.image import shared_encoder
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.stores.database import Database, shard_bytes
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step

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
    vectors = np.concatenate(batches)
    data = shard_bytes(spec.fingerprint, hashes[: len(vectors)], vectors)
    return Shard(file=File.store(workspace, "shard.parquet", data), images=len(vectors))


def load_shard(workspace: Workspace, shard: Shard) -> None:
    """Move a finished shard into the database. Until that has worked, the cached task still holds it."""
    Database(workspace).load_shard(shard.file.at(workspace))
    shard.file.at(workspace).unlink()
