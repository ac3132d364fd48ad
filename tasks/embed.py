"""Step 4: embed images, one shard a task."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from pydantic import BaseModel

from cbmflow.encoders.image import shared_encoder
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.stores.database import Database, shard_bytes
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step

SHARD_IMAGES = 1024
SHARD_SECONDS = 10.0


class Shard(BaseModel):
    file: File
    images: int


@step("embed")
def embed_shard(workspace: Workspace, spec: EncoderSpec, hashes: list[str]) -> Shard:
    """Embed `hashes` from the start, stopping after the batch that passes SHARD_SECONDS: a crash loses no more."""
    encoder = shared_encoder(spec)
    deadline = time.monotonic() + SHARD_SECONDS
    batches = []
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(hashes), size := encoder.batch_size):
            views = pool.map(
                lambda sha256: encoder.view(workspace.snapshot.image(sha256)), hashes[start : start + size]
            )
            batches.append(encoder.embed(list(views)))
            if time.monotonic() > deadline:
                break
    vectors = np.concatenate(batches)
    data = shard_bytes(spec.fingerprint, hashes[: len(vectors)], vectors)
    return Shard(file=File.store(workspace, "shard.parquet", data), images=len(vectors))


def load_shard(workspace: Workspace, shard: Shard) -> None:
    """Move a finished shard into the database. Until that has worked, the cached task still holds it."""
    Database(workspace).load_shard(shard.file.at(workspace))
    shard.file.at(workspace).unlink()
