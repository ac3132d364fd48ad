"""Compare models, sparsity and the concept layer's stopping point, without touching the test split.

    python benchmarks/defaults.py WORKSPACE [MODEL ...]

WORKSPACE has had a run. Its training and validation images are cut into six folds; each in turn is scored, the next
one validates, and the rest train. A CLIP model is its own teacher, and any other is taught by the workspace's.
"""

import argparse
import json
import time
from collections import defaultdict

import numpy as np

from cbmflow.concepts import filters
from cbmflow.concepts.questions import words
from cbmflow.concepts.sources import Concept
from cbmflow.data.dataset import Dataset
from cbmflow.encoders.image import shared_encoder
from cbmflow.encoders.spec import EncoderSpec, resolve
from cbmflow.encoders.text import clip_embeddings, mixed_similarity, sentence_embeddings, unit
from cbmflow.method.head import fit_dense_probe, fit_head
from cbmflow.method.projection import fit_concept_layer
from cbmflow.params import FilterParams
from cbmflow.stores.database import Database, shard_bytes
from cbmflow.stores.workspace import RAW_CONCEPTS, Workspace

FOLDS = 6
NECS = (5, 10, 20)
ENOUGH = (0.85, 1.0)


def embeddings(workspace: Workspace, spec: EncoderSpec, hashes: list[str]) -> tuple[np.ndarray, float]:
    """Features, kept in the workspace's store, and the images embedded a second."""
    encoder, database = shared_encoder(spec), Database(workspace)

    def embed(some: list[str]) -> np.ndarray:
        return encoder.embed([encoder.view(workspace.snapshot.image(sha256)) for sha256 in some])

    if missing := database.missing(spec.fingerprint, hashes):
        shard = workspace.cache / "benchmark.parquet"
        shard.write_bytes(shard_bytes(spec.fingerprint, missing, embed(missing)))
        database.load_shard(shard)
        shard.unlink()
    embed(hashes[:16])
    started = time.perf_counter()
    rate = len(embed(hashes[:64])) / (time.perf_counter() - started)
    return database.embeddings(spec.fingerprint, hashes), rate


def concept_texts(workspace: Workspace, teacher: EncoderSpec, classes: list[str]) -> np.ndarray:
    """The embeddings of the concepts that pass filters 1 to 3."""
    pool = [Concept(**row) for row in json.loads((workspace.root / RAW_CONCEPTS).read_bytes())["concepts"]]
    names = filters.survivors(pool, filters.by_wording(pool, classes, FilterParams()))
    texts = names + [words(label) for label in classes]
    clip = clip_embeddings(teacher, texts)
    drops = filters.by_meaning(names, classes, mixed_similarity(sentence_embeddings(texts), clip), FilterParams())
    return clip[[i for i, name in enumerate(names) if name not in drops]]


def cross_validate(x: np.ndarray, clip: np.ndarray, y: np.ndarray, texts: np.ndarray) -> dict[str, float]:
    folds = np.array_split(np.random.default_rng(0).permutation(len(y)), FOLDS)
    names = [str(j) for j in range(len(texts))]
    scores = defaultdict(list)
    for k, scored in enumerate(folds):
        val = folds[(k + 1) % FOLDS]
        train = np.setdiff1d(np.arange(len(y)), np.concatenate([scored, val]))
        scores["dense"].append(fit_dense_probe((x[train], y[train]), (x[val], y[val])).accuracy(x[scored], y[scored]))
        absent = filters.absent(names, filters.presence(clip[train], texts), "auto")
        present = texts[[name not in absent for name in names]]
        for enough in ENOUGH:
            layer = fit_concept_layer(x[train], clip[train], x[val], clip[val], present, enough=enough)
            weak = filters.inexpressible(names[: len(present)], layer.agreement, "auto")
            layer = layer.select([j for j in range(len(present)) if names[j] not in weak])
            z = layer.transform(x)
            scores[f"stop {enough}: agreement"].append(layer.agreement.mean())
            for nec in NECS:
                head = fit_head((z[train], y[train]), (z[val], y[val]), nec).solution
                scores[f"stop {enough}: NEC {nec}"].append(head.accuracy(z[scored], y[scored]))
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
        x, rate = embeddings(workspace, backbone, hashes)
        clip = unit(x if own else embeddings(workspace, teacher, hashes)[0])
        scores = cross_validate(x, clip, y, concept_texts(workspace, teacher, dataset.classes))
        print(f"{name}: {rate:.1f} images a second, {scores}", flush=True)


if __name__ == "__main__":
    main()
