"""Embed the flowers in this process and on two local Dask workers, and measure what the submitting machine can feed."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import flower_photos, sixteen_bits, timed

from cbmflow import files
from cbmflow.data.snapshot import ImageFiles
from cbmflow.encoders.spec import EncoderSpec, resolve
from cbmflow.params import Params
from cbmflow.runtime import prefect_server
from cbmflow.stores.duckdb import Database
from cbmflow.stores.workspace import Workspace

WARM_UP = 64


def zeros(_: EncoderSpec, contents: list[bytes]) -> np.ndarray:
    return np.zeros((len(contents), 512), dtype=np.float32)


def main() -> None:
    from prefect import flow

    from cbmflow.flows.embed import embed as embed_images
    from cbmflow.runtime.cluster import cluster_for
    from cbmflow.runtime.context import RunContext
    from cbmflow.runtime.precision import JPEG_HEADROOM
    from cbmflow.tasks import embed

    photos = {files.sha256(photo): photo for some in flower_photos().values() for photo in some}
    spec = resolve(Params().backbone.model, "backbone.model")
    spec, hashes = replace(spec, precision=sixteen_bits(), jpeg_headroom=JPEG_HEADROOM), sorted(photos)

    with tempfile.TemporaryDirectory() as scratch:
        source = Workspace.at(scratch)
        for sha256, photo in photos.items():
            files.write(source.snapshot.file(sha256), photo)

        @flow
        def measure() -> None:
            files.write(source.root / "params.yaml", b"runner: dask")
            with cluster_for(source) as cluster:
                vectors = []
                for name, where in {
                    "this process": None,
                    "two workers": cluster,
                    "workers that do nothing": cluster,
                }.items():
                    (workspace := Workspace.at(Path(scratch, name))).private.mkdir(parents=True)
                    if len(vectors) == 2:
                        embed._embed_if_able = zeros
                    run = RunContext(workspace)
                    run.images, run.cluster = ImageFiles(source.snapshot), where
                    embed_images(run, spec, hashes[:WARM_UP])
                    rate = (len(hashes) - WARM_UP) / timed(embed_images, run, spec, hashes)[0]
                    vectors.append(Database(workspace).embeddings(spec.fingerprint, hashes))
                    megabytes = rate * sum(map(len, photos.values())) / len(photos) / 1e6
                    print(f"{name:24} {rate:7.1f} images/s  {megabytes:6.1f} MB/s  in {spec.precision}")
                print(f"largest difference between the first two: {abs(vectors[0] - vectors[1]).max()}")

        with prefect_server.started(source) as embedded, prefect_server.connected(embedded, source.cache):
            measure()


if __name__ == "__main__":
    main()
