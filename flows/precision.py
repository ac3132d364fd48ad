"""Choose each encoder's precision on the user's own images, once for a workspace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cbmflow.audit import fidelity
from cbmflow.data.dataset import Dataset
from cbmflow.encoders.image import reduced_precision, shared_encoder
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.flows.embedding import Embedder
from cbmflow.logs import log
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Frozen
from cbmflow.tasks.cache import File
from cbmflow.tasks.filter import read_texts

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
        self, spec: EncoderSpec, setting: str, teacher: EncoderSpec, texts: File
    ) -> tuple[EncoderSpec, list[str]]:
        """The spec to use and, if its precision is reduced, the images that are embedded in fp32 as well."""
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

        return self._settle("teacher", spec, setting, check, [])[0]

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
                frozen = _tried(role, replace(spec, jpeg_headroom=JPEG_HEADROOM, precision=precision), check, compared)
            workspace.freeze(key, frozen)
        precision = "fp32" if setting == "fp32" else frozen.precision
        return replace(spec, precision=precision, jpeg_headroom=frozen.jpeg_headroom), frozen


def _tried(role: str, reduced: EncoderSpec, check: Check, compared: list[str]) -> Frozen:
    frozen = Frozen(model=reduced.name, jpeg_headroom=reduced.jpeg_headroom)
    if shared_encoder(reduced).runtime().precision != reduced.precision:
        return frozen
    passed, figures = check(reduced, replace(reduced, precision="fp32"))
    figures = {name: round(value, 4) for name, value in figures.items()}
    shown = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in figures.items())
    log.info(
        "As the %s, %s %s in %s (%s)", role, reduced.name, "passes" if passed else "fails", reduced.precision, shown
    )
    outcome = {"precision": reduced.precision, "compared": compared, "on_trial": bool(compared)} if passed else {}
    return frozen.model_copy(update={"check": figures, **outcome})
