"""Embed images, one shard a task."""

import time

import numpy as np
from pydantic import BaseModel

from cbmflow import files
from cbmflow.encoders.image import computes_as_named, exact_encoder, shared_encoder
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.stores.duckdb import shard_bytes

SHARD_SECONDS = 10.0


class Shard(BaseModel):
    file: File
    images: int


@step("embed")
def embed_shard(run: RunContext, spec: EncoderSpec, hashes: list[str], pending: int) -> Shard:
    """Embed `hashes` from the start, stopping after the batch that passes SHARD_SECONDS: a crash loses no more.

    `pending` counts the images of this shard and the later ones.
    """
    encoder = exact_encoder(spec)
    encoder.expect(pending)
    deadline = time.monotonic() + SHARD_SECONDS
    batches = []
    for batch in encoder.embed_all(map(run.images.file, hashes)):
        batches.append(batch)
        if time.monotonic() > deadline:
            break
    return _set_aside(run, spec, hashes, np.concatenate(batches))


@step("embed")
def embed_on_cluster(run: RunContext, spec: EncoderSpec, hashes: list[str]) -> Shard:
    assert run.cluster
    contents = [run.images.file(image).read_bytes() for image in hashes]
    vectors = run.cluster.call("embed-on-worker", _embed_if_able, spec, contents)
    if vectors is None:  # the worker may have joined after the precision was chosen
        vectors = np.concatenate(list(exact_encoder(spec).embed_all(contents)))
    return _set_aside(run, spec, hashes, vectors)


def _embed_if_able(spec: EncoderSpec, contents: list[bytes]) -> np.ndarray | None:
    return np.concatenate(list(shared_encoder(spec).embed_all(contents))) if computes_as_named(spec) else None


def _set_aside(run: RunContext, spec: EncoderSpec, hashes: list[str], vectors: np.ndarray) -> Shard:
    data = shard_bytes(spec.fingerprint, hashes[: len(vectors)], vectors)
    return Shard(
        file=run.write(run.workspace.pending / f"{files.sha256(data)[:16]}.parquet", data), images=len(vectors)
    )
