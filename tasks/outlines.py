"""Find where the report's concepts are in their pictures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from cbmflow import files
from cbmflow.audit.outlines import Outline, frame_of, outline, with_bands_hidden
from cbmflow.encoders.image import shared_encoder
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.matrices import spans
from cbmflow.runtime.artifacts import CachedModel
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.software import code_version

_MOST_A_CONCEPT = 4
_PICTURES_AT_ONCE = 8


def find_outlines(
    run: RunContext, model: CachedModel, profiles: Sequence[Mapping[str, Any]], count: int
) -> dict[str, dict[str, Outline | None]]:
    """By concept and content hash. The `count` pictures are dealt out among the concepts in use, the highest first."""
    folder, used = run.open_model(model), [profile for profile in profiles if profile["weights"]]
    pairs = [
        (profile["concept"], image["sha256"])
        for rank in range(_MOST_A_CONCEPT)
        for profile in used
        for image in profile["highest"][rank : rank + 1]
    ][:count]
    stored = _embed_bands(run, folder.backbone, {sha256 for _, sha256 in pairs})
    found = defaultdict[str, dict[str, Outline | None]](dict)
    for concept, sha256 in pairs:
        bands, place = safetensors.numpy.load_file(stored[sha256]), folder.bottleneck.concepts.index(concept)
        found[concept][sha256] = outline(folder.bottleneck.transform(bands["features"])[:, place], bands["frame"])
    return dict(found)


def _embed_bands(run: RunContext, backbone: EncoderSpec, hashes: set[str]) -> dict[str, Path]:
    """No concept has a part in these files, so they serve every later model."""
    keys = {sha256: files.digest(code_version(), backbone.fingerprint, sha256) for sha256 in sorted(hashes)}
    paths = {sha256: run.workspace.cached_file(key, "bands.safetensors") for sha256, key in keys.items()}
    new = [sha256 for sha256, path in paths.items() if not path.exists()]
    for some in (new[span] for span in spans(len(new), _PICTURES_AT_ONCE)):
        encoder, views, frames = shared_encoder(backbone), [], []
        for image in map(encoder.open, map(run.images.file, some)):
            views += with_bands_hidden(encoder.view(image))
            frames.append(frame_of(encoder, image.size))
        for sha256, features, frame in zip(some, np.split(encoder.embed(views), len(some)), frames, strict=True):
            files.write(paths[sha256], safetensors.numpy.save({"features": features, "frame": frame}))
    return paths
