"""Embed the flowers in this process and on two local Dask workers, and measure what the submitting machine can feed."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import flower_photos, timed

from cbmflow import files
from cbmflow.data.snapshot import ImageFiles
from cbmflow.encoders.image import reduced_precision
from cbmflow.encoders.spec import EncoderSpec, resolve
from cbmflow.flows import server
from cbmflow.params import Params
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Workspace

WARM_UP = 64


def zeros(_: EncoderSpec, contents: list[bytes]) -> np.ndarray:
    return np.zeros((len(contents), 512), dtype=np.float32)


def main() -> None:
    from prefect import flow

    from cbmflow.flows.embedding import Embedder
    from cbmflow.flows.precision import JPEG_HEADROOM
    from cbmflow.tasks import embed
    from cbmflow.tasks.cluster import cluster_for

    photos = {files.sha256(photo): photo for some in flower_photos().values() for photo in some}
    spec = resolve(Params().backbone.model, "backbone.model")
    spec, hashes = replace(spec, precision=reduced_precision() or "fp32", jpeg_headroom=JPEG_HEADROOM), sorted(photos)

    with tempfile.TemporaryDirectory() as scratch:
        source = Workspace.at(scratch)
        for sha256, photo in photos.items():
            files.write(source.snapshot.file(sha256), photo)

        @flow
        def measure() -> None:
            with cluster_for(Params(runner="dask")) as cluster:
                vectors = []
                for name, where in {
                    "this process": None,
                    "two workers": cluster,
                    "workers that do nothing": cluster,
                }.items():
                    (workspace := Workspace.at(Path(scratch, name))).private.mkdir(parents=True)
                    if len(vectors) == 2:
                        embed._embed_if_able = zeros
                    embedder = Embedder(workspace, ImageFiles(source.snapshot), where)
                    embedder.embed(spec, hashes[:WARM_UP])
                    rate = (len(hashes) - WARM_UP) / timed(embedder.embed, spec, hashes)[0]
                    vectors.append(Database(workspace).embeddings(spec.fingerprint, hashes))
                    megabytes = rate * sum(map(len, photos.values())) / len(photos) / 1e6
                    print(f"{name:24} {rate:7.1f} images/s  {megabytes:6.1f} MB/s  in {spec.precision}")
                print(f"largest difference between the first two: {abs(vectors[0] - vectors[1]).max()}")

        with server.started(source) as embedded, server.connected(embedded, source.cache):
            measure()


if __name__ == "__main__":
    main()
