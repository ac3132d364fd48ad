"""Compare models, sparsity and the concept layer's stopping point, without touching the test split.

    python benchmarks/defaults.py WORKSPACE [MODEL ...]

WORKSPACE has had a run. Its training and validation images are cut into six folds; each in turn is scored, the next
one validates, and the rest train. A CLIP model is its own teacher, and any other is taught by the workspace's.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
from pools import past_text_filters

from cbmflow import ConceptBottleneck, files
from cbmflow.concepts import filters
from cbmflow.concepts.pool import Concept
from cbmflow.data.dataset import Dataset
from cbmflow.encoders.image import shared_encoder
from cbmflow.encoders.spec import EncoderSpec, resolve
from cbmflow.encoders.text import unit
from cbmflow.method.layer import Lessons
from cbmflow.method.probe import fit_dense_probe
from cbmflow.runtime.precision import JPEG_HEADROOM
from cbmflow.stores.duckdb import Database, shard_bytes
from cbmflow.stores.layout import RAW_CONCEPTS
from cbmflow.stores.workspace import Workspace

FOLDS = 6
NECS = (5, 10, 20)
ENOUGH = (0.85, 1.0)


def embeddings(workspace: Workspace, spec: EncoderSpec, hashes: list[str]) -> np.ndarray:
    """Features in fp32, kept in the workspace's store."""
    database, spec = Database(workspace), replace(spec, jpeg_headroom=JPEG_HEADROOM)
    if missing := database.missing(spec.fingerprint, hashes):
        batches = shared_encoder(spec).embed_all(map(workspace.snapshot.file, missing))
        files.write(database.pending / "all.parquet", shard_bytes(spec.fingerprint, missing, np.vstack(list(batches))))
        database.load_shards()
    return database.embeddings(spec.fingerprint, hashes)


def concept_texts(workspace: Workspace, teacher: EncoderSpec, classes: list[str]) -> np.ndarray:
    """The embeddings of the concepts that pass filters 1 to 3."""
    pool = [Concept(**row) for row in json.loads((workspace.root / RAW_CONCEPTS).read_bytes())["concepts"]]
    return np.stack(list(past_text_filters(pool, classes, teacher).values()))


def cross_validate(x: np.ndarray, clip: np.ndarray, y: np.ndarray, texts: np.ndarray) -> dict[str, float]:
    folds = np.array_split(np.random.default_rng(0).permutation(len(y)), FOLDS)
    names = [str(j) for j in range(len(texts))]
    scores = defaultdict(list)
    for k, scored in enumerate(folds):
        val = folds[(k + 1) % FOLDS]
        train = np.setdiff1d(np.arange(len(y)), np.concatenate([scored, val]))
        fitting, held_out = (x[train], y[train]), (x[val], y[val])
        coef, intercept = fit_dense_probe(fitting, held_out)
        scores["dense"].append(np.mean((x[scored] @ coef.T + intercept).argmax(axis=1) == y[scored]))
        absent = filters.absent(names, clip[train], texts, "auto")
        lessons = Lessons(x[train], clip[train], x[val], clip[val], texts[[name not in absent for name in names]])
        for enough in ENOUGH:
            layer = ConceptBottleneck(enough_agreement=enough).fit_layer(x[train], lessons)
            weak = filters.inexpressible(names[: len(lessons.texts)], layer.agreement, "auto")
            kept = [j for j in range(len(lessons.texts)) if names[j] not in weak]
            scores[f"stop {enough}: agreement"].append(layer.agreement[kept].mean())
            for nec in NECS:
                model = ConceptBottleneck(nec).fit_head(
                    *fitting, layer.select(kept), [names[j] for j in kept], held_out
                )
                scores[f"stop {enough}: NEC {nec}"].append(model.score(x[scored], y[scored]))
    return {name: round(float(np.mean(values)), 3) for name, values in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Workspace.at)
    default = ["open_clip:ViT-B-32/openai", "open_clip:ViT-B-16/openai", "timm:resnet18.a1_in1k"]
    parser.add_argument("models", nargs="*", default=default)
    options = parser.parse_args()
    workspace = options.workspace.require()
    dataset = Dataset.model_validate_json(workspace.snapshot.manifest.read_bytes())
    items = list({item.group: item for item in dataset.split("train") + dataset.split("val")}.values())
    hashes, y = [item.sha256 for item in items], np.array([dataset.classes.index(item.label) for item in items])
    print(f"{len(items)} distinct images")
    for name in options.models:
        backbone = resolve(name, "backbone.model")
        own = backbone.library == "open_clip"
        teacher = backbone if own else resolve(workspace.params_file().params().teacher.model, "teacher.model")
        x = embeddings(workspace, backbone, hashes)
        clip = unit(x if own else embeddings(workspace, teacher, hashes))
        scores = cross_validate(x, clip, y, concept_texts(workspace, teacher, dataset.classes))
        print(f"{name}: {scores}", flush=True)


if __name__ == "__main__":
    main()
