"""What the benchmarks share: the data, the random-projection control, and a clock."""

import sys
import tarfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from cbmflow import SparseHead
from cbmflow.encoders.image import reduced_precisions
from cbmflow.method.layer import Lessons

Rows = tuple[np.ndarray, np.ndarray]
T = TypeVar("T")


def data(name: str) -> Path:
    """A file or folder in the data folder that the command line names. Without it, the benchmark is skipped."""
    path = Path(sys.argv[1] if len(sys.argv) > 1 else "data") / name
    if not path.exists():
        print(f"Skipped: there is no {path}. See docs/benchmarks.md.")
        sys.exit()
    return path


def flower_photos() -> dict[str, list[bytes]]:
    """The files of each class."""
    photos = defaultdict(list)
    with tarfile.open(data("flowers.tar")) as archive:
        for member in archive:
            if member.name.endswith(".jpg"):
                photos[Path(member.name).parent.name].append(archive.extractfile(member).read())
    return dict(photos)


def sixteen_bits() -> str:
    """This machine's precision of 16 bits, which most data passes in, or else fp32."""
    return next((name for name in reduced_precisions() if name != "int8"), "fp32")


def timed(function: Callable[..., T], *arguments: Any, **options: Any) -> tuple[float, T]:
    started = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - started, result


def control(train: Rows, scored: Rows, width: int, nec: float, seed: int) -> float:
    """The accuracy, in per cent, of the same head on `width` random directions in place of concepts."""
    weight = np.random.default_rng(seed).normal(size=(width, train[0].shape[1])).astype(np.float32)
    z, scored_z = ((rows - train[0].mean(axis=0)) @ weight.T for rows in (train[0], scored[0]))
    head = SparseHead(nec, seed=seed).fit(z / z.std(axis=0), train[1])
    return 100 * head.score(scored_z / z.std(axis=0), scored[1])


@dataclass(frozen=True)
class Cifar:
    features: np.ndarray
    labels: np.ndarray
    test_features: np.ndarray
    test_labels: np.ndarray
    classes: list[str]
    teacher: np.ndarray
    concepts: list[str]
    texts: np.ndarray

    @classmethod
    def load(cls) -> "Cifar":
        folder = data("cifar100-embeddings")
        rest = np.load(folder / "rest.npz")
        train, test = (
            (np.load(folder / name)["codes"] * rest["scale"] + rest["offset"]).astype(np.float32)
            for name in ("train.npz", "test.npz")
        )
        concepts = data("concepts/cifar100_filtered.txt").read_text().splitlines()
        teacher, texts = (rest[name].astype(np.float32) for name in ("teacher", "concept_embeddings"))
        return cls(
            train, rest["train_labels"], test, rest["test_labels"], list(rest["classes"]), teacher, concepts, texts
        )

    @property
    def teaching(self) -> dict[str, Any]:
        return {"teacher": self.teacher, "concepts": self.concepts, "concept_embeddings": self.texts}

    @property
    def lessons(self) -> Lessons:
        """8,000 of the teacher's rows to learn from, and 2,000 held out."""
        x = self.features[: len(self.teacher)]
        return Lessons(x[:8000], self.teacher[:8000], x[8000:], self.teacher[8000:], self.texts)
