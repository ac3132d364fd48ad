"""Choose each encoder's precision on the user's own images, and give it up where a machine lacks it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cbmflow.audit import fidelity
from cbmflow.data.dataset import Dataset
from cbmflow.encoders.image import reduced_precision
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.flows.embedding import FIRST_TEACHER_IMAGES, Embedder
from cbmflow.flows.examine import Subject
from cbmflow.logs import log
from cbmflow.method.layer import HELD_OUT_ROWS
from cbmflow.model import folder_files, read_folder
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Frozen
from cbmflow.tasks.cache import File
from cbmflow.tasks.filter import read_texts
from cbmflow.tasks.head import store_model

JPEG_HEADROOM = 1.5
LEAST_IMAGES = 100
"""In training and in validation: fewer decisions cannot show that 99% of them stand."""
_COMPARED = 96
_TEACHER_COMPARED = 192
_PILOT = 1000

Check = Callable[[EncoderSpec, EncoderSpec], tuple[bool, dict[str, float]]]


@dataclass(frozen=True)
class Precisions:
    """No test image is looked at."""

    embedder: Embedder
    dataset: Dataset

    def backbone(
        self, spec: EncoderSpec, setting: str, teacher: EncoderSpec, texts: File, corrected: Sequence[str] = ()
    ) -> tuple[EncoderSpec, list[str]]:
        """The spec to use and, if its precision is reduced, the images that are embedded in fp32 as well.

        `corrected` are images that have to be embedded besides those of the data.
        """
        pilot = self.dataset.split("train")[:_PILOT]
        hashes = [item.sha256 for item in pilot]

        def check(reduced: EncoderSpec, exact: EncoderSpec) -> tuple[bool, dict[str, float]]:
            rough, true = (self._features(each, hashes[:_COMPARED]) for each in (reduced, exact))
            figures = {"cosine": fidelity.centred_cosine(rough, true)}
            if spec.fingerprint == teacher.fingerprint:
                figures["agreement_lost"] = fidelity.agreement_lost(rough, rough, true, self._texts(texts))
            if (
                figures["cosine"] < fidelity.LEAST_COSINE
                or figures.get("agreement_lost", 0) > fidelity.MOST_AGREEMENT_LOST
            ):
                return False, figures
            labels = np.unique([item.label for item in pilot], return_inverse=True)[1]
            same = fidelity.same_pilot_decisions(self._features(reduced, hashes), labels, true - rough)
            return same >= fidelity.LEAST_SAME_DECISIONS, figures | {"same_pilot_decisions": same}

        spec, frozen = self._settle("backbone", spec, setting, check, hashes[:_COMPARED])
        spec = self._within_reach("backbone", spec, [*(item.sha256 for item in self.dataset.images), *corrected])
        if spec.precision == "fp32":
            return spec, []
        compared = sorted({item.sha256 for item in self.dataset.split("train")} & set(frozen.compared))
        self.embedder.embed(replace(spec, precision="fp32"), compared)
        return spec, compared

    def confirm(self, backbone: EncoderSpec, same_decisions: float) -> bool:
        """Judge a reduced precision by the first model trained at it. False means that it has given way to fp32."""
        key, workspace = self._key("backbone", backbone), self.embedder.workspace
        frozen = workspace.frozen(key)
        if not frozen or not frozen.on_trial:
            return True
        passed = same_decisions >= fidelity.LEAST_SAME_DECISIONS
        change = {"on_trial": False, "check": frozen.check | {"same_decisions": round(same_decisions, 4)}}
        if not passed:
            log.info(
                "%s changes %.1f%% of decisions, so training again in fp32",
                backbone.precision,
                100 - 100 * same_decisions,
            )
            change |= {"precision": "fp32", "compared": []}
        workspace.freeze(key, frozen.model_copy(update=change))
        return passed

    def _can_tell(self) -> bool:
        return min(self.dataset.counts()[split] for split in ("train", "val")) >= LEAST_IMAGES

    def _key(self, role: str, spec: EncoderSpec) -> str:
        # A check on the built-in sample says nothing about the user's images.
        return f"{role}-{spec.plain.fingerprint}" + "-sample" * self.dataset.synthetic

    def teacher(self, spec: EncoderSpec, setting: str, backbone: EncoderSpec, texts: File) -> EncoderSpec:
        if spec.plain.fingerprint == backbone.plain.fingerprint:
            return replace(backbone, name=spec.name, precision="fp32" if setting == "fp32" else backbone.precision)
        hashes = [item.sha256 for item in self.dataset.split("train")[:_TEACHER_COMPARED]]

        def check(reduced: EncoderSpec, exact: EncoderSpec) -> tuple[bool, dict[str, float]]:
            features, rough, true = (self._features(each, hashes) for each in (backbone, reduced, exact))
            lost = fidelity.agreement_lost(features, rough, true, self._texts(texts))
            return lost <= fidelity.MOST_AGREEMENT_LOST, {"agreement_lost": lost}

        spec = self._settle("teacher", spec, setting, check, [])[0]
        needed = _teacher_sample(self.dataset)
        if spec.precision not in ("fp32", reduced_precision()):  # training may go on to any of its images
            needed += [item.sha256 for item in self.dataset.split("train")]
        return self._within_reach("teacher", spec, needed)

    def _within_reach(self, role: str, spec: EncoderSpec, needed: Sequence[str]) -> EncoderSpec:
        """A precision that cannot be had gives way to fp32 for good, which any later machine can compute."""
        if self.embedder.can_embed(spec, needed):
            return spec
        log.warning(
            "This machine or a Dask worker cannot run %s in %s, so this workspace uses fp32 from now on.",
            spec.name,
            spec.precision,
        )
        key, workspace = self._key(role, spec), self.embedder.workspace
        frozen = workspace.encoders()[key]
        workspace.freeze(key, frozen.model_copy(update={"precision": "fp32", "compared": [], "on_trial": False}))
        return replace(spec, precision="fp32")

    def _texts(self, texts: File) -> np.ndarray:
        return read_texts(self.embedder.workspace, texts)

    def _features(self, spec: EncoderSpec, hashes: Sequence[str]) -> np.ndarray:
        self.embedder.embed(spec, hashes)
        return Database(self.embedder.workspace).embeddings(spec.fingerprint, hashes)

    def _settle(
        self, role: str, spec: EncoderSpec, setting: str, check: Check, compared: list[str]
    ) -> tuple[EncoderSpec, Frozen]:
        key, workspace = self._key(role, spec), self.embedder.workspace
        frozen = workspace.frozen(key)
        if frozen is None:
            frozen = Frozen(model=spec.name, jpeg_headroom=JPEG_HEADROOM)
            if Database(workspace).has_any(spec.fingerprint):
                frozen = Frozen(model=spec.name)  # keep what is embedded already
            elif setting == "fp32":
                return replace(spec, jpeg_headroom=JPEG_HEADROOM), frozen
            elif self._can_tell() and (precision := reduced_precision()):
                reduced = replace(spec, jpeg_headroom=JPEG_HEADROOM, precision=precision)
                if self.embedder.computes(reduced):
                    frozen = _tried(role, reduced, check, compared)
            workspace.freeze(key, frozen)
        precision = "fp32" if setting == "fp32" else frozen.precision
        return replace(spec, precision=precision, jpeg_headroom=frozen.jpeg_headroom), frozen


def _teacher_sample(dataset: Dataset) -> list[str]:
    """What a teacher that is not the backbone sees in any training and audit."""
    counts = {"train": FIRST_TEACHER_IMAGES, "val": HELD_OUT_ROWS, "test": FIRST_TEACHER_IMAGES}
    return [item.sha256 for split, count in counts.items() for item in dataset.split(split)[:count]]


def as_run_here(embedder: Embedder, subject: Subject, dataset: Dataset) -> Subject:
    """A trained model for an audit of `dataset`: in fp32, as it predicts here, if its own precision cannot be had."""
    workspace, model, backbone, teacher = embedder.workspace, subject.model, subject.backbone, subject.teacher
    if not embedder.can_embed(backbone, [item.sha256 for item in dataset.images]):
        log.info(
            "This machine or a Dask worker cannot run the model in %s, so it is audited in fp32.", backbone.precision
        )
        backbone, bottleneck = replace(backbone, precision="fp32"), read_folder(workspace.root / model.folder)[1]
        contents = {name: file.at(workspace).read_bytes() for name, file in model.files.items()}
        model = store_model(workspace, contents | folder_files(backbone, bottleneck))
        model = model.model_copy(update={"model_id": subject.model.model_id})
    if teacher.fingerprint == subject.backbone.fingerprint:
        teacher = replace(teacher, precision=backbone.precision)
    elif not embedder.can_embed(teacher, _teacher_sample(dataset)):
        teacher = replace(teacher, precision="fp32")
    return replace(subject, model=model, backbone=backbone, teacher=teacher)


def _tried(role: str, reduced: EncoderSpec, check: Check, compared: list[str]) -> Frozen:
    frozen = Frozen(model=reduced.name, jpeg_headroom=reduced.jpeg_headroom)
    passed, figures = check(reduced, replace(reduced, precision="fp32"))
    figures = {name: round(value, 4) for name, value in figures.items()}
    shown = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in figures.items())
    log.info(
        "As the %s, %s %s in %s (%s)", role, reduced.name, "passes" if passed else "fails", reduced.precision, shown
    )
    outcome = {"precision": reduced.precision, "compared": compared, "on_trial": bool(compared)} if passed else {}
    return frozen.model_copy(update={"check": figures, **outcome})
