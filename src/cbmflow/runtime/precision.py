"""Choose each encoder's precision on the user's own images, and give it up where a machine lacks it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cbmflow.audit import fidelity
from cbmflow.data.dataset import Dataset
from cbmflow.encoders.image import computes_as_named, reduced_precisions
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.logs import log
from cbmflow.method.layer import HELD_OUT_ROWS
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.context import RunContext
from cbmflow.stores.workspace import EncoderChoice

FIRST_TEACHER_IMAGES = 1000
JPEG_HEADROOM = 1.5
LEAST_IMAGES = 100
"""In training and in validation: fewer decisions cannot show that 99% of them stand."""
_COMPARED = 96
_TEACHER_COMPARED = 192
_PILOT = 1000
_INT8_PILOT, _INT8_SAME_DECISIONS = 250, 0.997
"""int8 often fails, so its trial is short. It must pass with room to spare, as failing later costs a whole pass."""
INT8_FROM_IMAGES = 2000
"""With fewer, what it gains on bf16 does not repay the trial."""

Trial = Callable[[EncoderSpec, EncoderSpec], tuple[bool, dict[str, float]]]


@dataclass(frozen=True)
class Precisions:
    """No test image is looked at."""

    run: RunContext
    dataset: Dataset
    embed: Callable[[EncoderSpec, Sequence[str]], None]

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
                figures["agreement_lost"] = fidelity.agreement_lost(rough, rough, true, self.run.texts(texts))
            if (
                figures["cosine"] < fidelity.LEAST_COSINE
                or figures.get("agreement_lost", 0) > fidelity.MOST_AGREEMENT_LOST
            ):
                return False, figures
            count, least = _PILOT, fidelity.LEAST_SAME_DECISIONS
            if reduced.precision == "int8":
                has_a_choice = len({item.label for item in pilot[:_INT8_PILOT]}) > 1
                count, least = _INT8_PILOT if has_a_choice else _PILOT, _INT8_SAME_DECISIONS
            labels = np.unique([item.label for item in pilot[:count]], return_inverse=True)[1]
            same = fidelity.same_pilot_decisions(self._features(reduced, hashes[:count]), labels, true - rough)
            return same >= least, figures | {"same_pilot_decisions": same}

        spec, choice = self._settle("backbone", spec, setting, check, hashes[:_COMPARED])
        spec = self._within_reach("backbone", spec, [*(item.sha256 for item in self.dataset.images), *corrected])
        if spec.precision == "fp32":
            return spec, []
        compared = sorted({item.sha256 for item in self.dataset.split("train")} & set(choice.compared))
        self.embed(replace(spec, precision="fp32"), compared)
        return spec, compared

    def confirm(self, backbone: EncoderSpec, same_decisions: float) -> bool:
        """Judge a reduced precision by the first model trained at it. False means that it has given way."""
        key, workspace = self._key("backbone", backbone), self.run.workspace
        choice = workspace.encoders().get(key)
        if not choice or not choice.on_trial:
            return True
        passed = same_decisions >= fidelity.LEAST_SAME_DECISIONS
        change = {"on_trial": False, "check": choice.check | {"same_decisions": round(same_decisions, 4)}}
        if not passed:
            log.info(
                "%s changes %.1f%% of decisions, so training again more precisely",
                backbone.precision,
                100 - 100 * same_decisions,
            )
            slower = [each for each in reduced_precisions()[1:] if each != backbone.precision]
            change |= {"precision": "fp32", "compared": [], "next_to_try": slower}
        workspace.freeze(key, choice.model_copy(update=change))
        return passed

    def _can_tell(self) -> bool:
        return min(self.dataset.counts()[split] for split in ("train", "val")) >= LEAST_IMAGES

    def _worth_trying(self) -> list[str]:
        precisions = reduced_precisions()
        if "bf16" in precisions and len(self.dataset.images) < INT8_FROM_IMAGES:
            return ["bf16"]
        return precisions

    def _key(self, role: str, spec: EncoderSpec) -> str:
        # A check on the built-in sample says nothing about the user's images.
        key = f"{role}-{spec.plain.fingerprint}"
        return f"{key}-sample" if self.dataset.synthetic else key

    def teacher(self, spec: EncoderSpec, setting: str, backbone: EncoderSpec, texts: File) -> EncoderSpec:
        if spec.plain.fingerprint == backbone.plain.fingerprint:
            precision = "fp32" if setting == "fp32" else backbone.precision
            return replace(spec, precision=precision, jpeg_headroom=backbone.jpeg_headroom)
        hashes = [item.sha256 for item in self.dataset.split("train")[:_TEACHER_COMPARED]]

        def check(reduced: EncoderSpec, exact: EncoderSpec) -> tuple[bool, dict[str, float]]:
            features, rough, true = (self._features(each, hashes) for each in (backbone, reduced, exact))
            lost = fidelity.agreement_lost(features, rough, true, self.run.texts(texts))
            return lost <= fidelity.MOST_AGREEMENT_LOST, {"agreement_lost": lost}

        spec = self._settle("teacher", spec, setting, check, [])[0]
        needed = _teacher_sample(self.dataset)
        if spec.precision not in ("fp32", *reduced_precisions()):  # training may go on to any of its images
            needed += [item.sha256 for item in self.dataset.split("train")]
        return self._within_reach("teacher", spec, needed)

    def _within_reach(self, role: str, spec: EncoderSpec, needed: Sequence[str]) -> EncoderSpec:
        """A precision that cannot be had gives way to fp32 for good, which any later machine can compute."""
        if self._can_embed(spec, needed):
            return spec
        log.warning(
            "This machine or a Dask worker cannot run %s in %s, so this workspace uses fp32 from now on.",
            spec.name,
            spec.precision,
        )
        key, workspace = self._key(role, spec), self.run.workspace
        choice = workspace.encoders()[key]
        workspace.freeze(key, choice.model_copy(update={"precision": "fp32", "compared": [], "on_trial": False}))
        return replace(spec, precision="fp32")

    def for_audit(self, backbone: EncoderSpec, teacher: EncoderSpec) -> tuple[EncoderSpec, EncoderSpec]:
        """A trained model's encoders, each in fp32 if its own precision cannot be had."""
        is_one_encoder = teacher.fingerprint == backbone.fingerprint
        if not self._can_embed(backbone, [item.sha256 for item in self.dataset.images]):
            log.info(
                "This machine or a Dask worker cannot run the model in %s, so it is audited in fp32.",
                backbone.precision,
            )
            backbone = replace(backbone, precision="fp32")
        if is_one_encoder:
            return backbone, replace(teacher, precision=backbone.precision)
        can_embed = self._can_embed(teacher, _teacher_sample(self.dataset))
        return backbone, teacher if can_embed else replace(teacher, precision="fp32")

    def _computes(self, spec: EncoderSpec) -> bool:
        """Whether this machine and every worker have the spec's precision."""
        cluster = self.run.cluster
        return computes_as_named(spec) and (
            not cluster or all(spec.precision in theirs for theirs in cluster.ask_workers(reduced_precisions))
        )

    def _can_embed(self, spec: EncoderSpec, hashes: Sequence[str]) -> bool:
        """Whether these images can be had at the spec's precision. If all are stored, any machine will do."""
        if spec.precision == "fp32":
            return True
        return not self.run.database.missing(spec.fingerprint, hashes) or self._computes(spec)

    def _features(self, spec: EncoderSpec, hashes: Sequence[str]) -> np.ndarray:
        self.embed(spec, hashes)
        return self.run.database.embeddings(spec.fingerprint, hashes)

    def _settle(
        self, role: str, spec: EncoderSpec, setting: str, check: Trial, compared: list[str]
    ) -> tuple[EncoderSpec, EncoderChoice]:
        def first_to_pass(choice: EncoderChoice, precisions: list[str]) -> EncoderChoice:
            for precision in precisions:
                reduced = replace(spec, jpeg_headroom=JPEG_HEADROOM, precision=precision)
                if choice.precision == "fp32" and self._computes(reduced):
                    choice = _tried(role, reduced, check, compared)
            return choice

        key, workspace = self._key(role, spec), self.run.workspace
        choice = workspace.encoders().get(key)
        if choice is None:
            choice = EncoderChoice(model=spec.name, jpeg_headroom=JPEG_HEADROOM)
            if self.run.database.has_any(spec.fingerprint):
                choice = EncoderChoice(model=spec.name)  # keep what is embedded already
            elif setting == "fp32":
                return replace(spec, jpeg_headroom=JPEG_HEADROOM), choice
            elif self._can_tell():
                choice = first_to_pass(choice, self._worth_trying())
            workspace.freeze(key, choice)
        elif choice.next_to_try and setting != "fp32":
            choice = first_to_pass(choice.model_copy(update={"next_to_try": []}), choice.next_to_try)
            workspace.freeze(key, choice)
        precision = "fp32" if setting == "fp32" else choice.precision
        return replace(spec, precision=precision, jpeg_headroom=choice.jpeg_headroom), choice


def for_a_few_images(spec: EncoderSpec, backbone: EncoderSpec) -> EncoderSpec:
    """An encoder that is not worth a check of its precision stays in fp32, unless it is the backbone anyway."""
    return backbone if spec.fingerprint == backbone.plain.fingerprint else replace(spec, jpeg_headroom=JPEG_HEADROOM)


def _teacher_sample(dataset: Dataset) -> list[str]:
    """What a teacher that is not the backbone sees in any training and audit."""
    counts = {"train": FIRST_TEACHER_IMAGES, "val": HELD_OUT_ROWS, "test": FIRST_TEACHER_IMAGES}
    return [item.sha256 for split, count in counts.items() for item in dataset.split(split)[:count]]


def _tried(role: str, reduced: EncoderSpec, check: Trial, compared: list[str]) -> EncoderChoice:
    choice = EncoderChoice(model=reduced.name, jpeg_headroom=reduced.jpeg_headroom)
    passed, figures = check(reduced, replace(reduced, precision="fp32"))
    figures = {name: round(value, 4) for name, value in figures.items()}
    shown = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in figures.items())
    log.info(
        "As the %s, %s %s in %s (%s)", role, reduced.name, "passes" if passed else "fails", reduced.precision, shown
    )
    outcome = {"precision": reduced.precision, "compared": compared, "on_trial": bool(compared)} if passed else {}
    return choice.model_copy(update={"check": figures, **outcome})
