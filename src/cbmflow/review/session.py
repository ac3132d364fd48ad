"""One registered version, opened for a person's answers."""

import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from cbmflow.concepts.filters import Fate
from cbmflow.concepts.labels.known import ConceptLabels
from cbmflow.concepts.labels.layer import Prior, can_be_taught
from cbmflow.concepts.labels.learning import Learner
from cbmflow.concepts.patterns import is_pattern
from cbmflow.concepts.pool import Pool
from cbmflow.editing.request import pending
from cbmflow.edits import Edit
from cbmflow.errors import UserError
from cbmflow.method.rules import contribution_sizes
from cbmflow.method.truth import Truth
from cbmflow.report.thumbnails import small_copy
from cbmflow.review.advice import advise
from cbmflow.review.grids import GRID, Grids
from cbmflow.stores import answer_log, edit_log
from cbmflow.stores.model_versions import ModelVersions

_MOST_ASKED = 50_000
_WEIGHED = 5000
_CAN_COME_BACK = (None, "answers", "evidence", "agreement", "presence")
"""A concept that was dropped for its wording is not worth a person's time."""


@dataclass(frozen=True)
class Listed:
    """A concept as the page lists it."""

    name: str
    standing: str
    """Its evidence; or "dropped", or "new" if the next retrain brings it in."""
    share: float = 0
    """Of the absolute contributions."""
    note: str = ""
    classes: tuple[str, ...] = ()
    """Those that use it, or that it was proposed for. The page is never told."""
    made_from: str | None = None


class Session:
    """Threads may share one. It reads what other tabs and programs have saved."""

    def __init__(self, versions: ModelVersions, number: int) -> None:
        self.workspace, self._versions, self.version = versions.workspace, versions, versions.open(number)
        version, self._lock = self.version, threading.Lock()
        dataset = version.require_images()
        self._pool = Pool.model_validate_json(versions.pool_and_lock(version)[0])
        self._log, self._bit_depth = answer_log.Reader(self.workspace), dataset.bit_depth
        training = dataset.split("train")[:_MOST_ASKED]
        self._askable, self._grids = {item.sha256 for item in training}, Grids(training)
        labels = self._pool.labels.with_review(self._log.marks())
        wanted = self._askable.union(labels.table.images, *labels.review.values())
        images = [item for item in dataset.images if item.split != "test" and item.sha256 in wanted]
        blocks = list(versions.features(version.backbone, sorted({item.sha256 for item in images})))
        row = {sha256: row for row, sha256 in enumerate(sha256 for hashes, _ in blocks for sha256 in hashes)}
        features = np.concatenate([rows for _, rows in blocks])
        self.learner = Learner(
            dataset.model_copy(update={"images": images}), lambda hashes: features[[row[sha256] for sha256 in hashes]]
        )
        self._shown = {*row, *(sha256 for pattern in self._pool.patterns for sha256 in pattern.pictures)}

        model = version.bottleneck
        self._rows = dict(zip(model.concepts, model.projection, strict=True))
        self._priors = versions.priors(version) or {name: Prior(row, True) for name, row in self._rows.items()}
        self._blank = Prior(np.zeros(features.shape[1], np.float32), False)
        self._own = self._listed(features[:_WEIGHED])
        self._truths: dict[str, tuple[object, Truth | None]] = {}
        self.picture = lru_cache(maxsize=20 * GRID)(self._picture)

    def _listed(self, features: np.ndarray) -> list[Listed]:
        """By how much the decisions rest on each. Dropped names follow, a person's own and the likeliest first."""
        model = self.version.bottleneck
        sizes = contribution_sizes(model.counted(model.transform(features)), *model.head())
        shares = dict(zip(model.concepts, (sizes / (sizes.sum() or 1)).tolist(), strict=True))
        users = dict(zip(model.concepts, model.head()[0].T > 0, strict=True))

        def listed(fate: Fate) -> Listed:
            if not fate.kept:
                return Listed(fate.concept, "dropped", 0, f"It was dropped as {fate.reason}.", tuple(fate.classes))
            classes = (*fate.classes, *(model.classes[k] for k in np.flatnonzero(users[fate.concept])))
            note = f"It is unsupported: {fate.doubt}." if fate.doubt else ""
            return Listed(fate.concept, fate.evidence, shares[fate.concept], note, classes)

        def rank(fate: Fate) -> tuple[float, ...]:
            is_own = not {"file", "labels", "added"}.isdisjoint(fate.sources)
            return -shares.get(fate.concept, 0), not fate.kept, not is_own, -(fate.support or 0)

        fates = self.version.folder.fates
        worthwhile = [f for f in fates if f.kept or (can_be_taught(f) and f.dropped_by in _CAN_COME_BACK)]
        return list(map(listed, sorted(worthwhile, key=rank)))

    def pending_edits(self) -> list[Edit]:
        return pending(edit_log.read(self.workspace.root))

    def concepts(self, edits: list[Edit]) -> dict[str, Listed]:
        """As they will be once these `edits` are made."""
        concepts = list(self._own)
        for edit in edits:
            place = next((j for j, listed in enumerate(concepts) if listed.name == edit.concept), None)
            if edit.kind == "add" and place is None:
                concepts.insert(0, Listed(edit.concept, "new", note="It comes in with the next retrain."))
            elif edit.kind == "ban" and place is not None:
                del concepts[place]
            elif edit.kind == "rename" and place is not None:
                old, note = concepts[place], f"It was “{edit.concept}”. Your answers now test the new name."
                new = replace(old, name=str(edit.name), standing="new", note=note, made_from=old.made_from or old.name)
                concepts = [new if each is old else each for each in concepts if each.name != edit.name]
        return {listed.name: listed for listed in concepts}

    def _concept(self, name: str) -> Listed:
        if not (listed := self.concepts(self.pending_edits()).get(name)):
            raise UserError(f"'{name:.200}' is no longer among the concepts. Reload the page.")
        return listed

    def _labels(self, name: str) -> ConceptLabels:
        with self._lock:
            given, recorded = self._log.marks().get(name, {}), self._pool.labels
        return recorded.model_copy(update={"review": {name: recorded.review.get(name, {})}}).with_review({name: given})

    def _prior(self, listed: Listed) -> Prior:
        source = listed.made_from or listed.name
        if is_pattern(source) and source in self._rows:
            return Prior(self._rows[source], True)
        return self._priors.get(source, self._blank)

    def _truth(self, listed: Listed, labels: ConceptLabels) -> Truth | None:
        key = listed.made_from, labels.review
        if self._truths.get(listed.name, (None,))[0] != key:
            prior = self._prior(listed)
            lesson = self.learner.learn(listed.name, prior.weight, prior.trusted, labels)
            self._truths[listed.name] = key, lesson.without_test if lesson else None
        return self._truths[listed.name][1]

    def truth_so_far(self, name: str) -> Truth | None:
        """Of the concept as this version has it, on today's answers if it has learned from none."""
        fate = next((fate for fate in self.version.folder.fates if fate.concept == name), None)
        if (fate and fate.truth) or name not in self._priors:
            return fate.truth if fate else None
        return self.learner.measure(self._priors[name].weight, self._labels(name).by_people(name))

    def progress(self, name: str) -> dict[str, object]:
        listed, labels = self._concept(name), self._labels(name)
        truth, asked = self._truth(listed, labels), labels.by_people(name)
        advice = advise(truth, bool(self._grids.next(name, (), asked)))
        outcome = truth.outcome if truth else "open"
        return {
            "answers": len(asked),
            "truth": truth,
            "outcome": outcome,
            "advice": advice.text,
            "done": advice.is_done,
        }

    def answered(self) -> set[str]:
        with self._lock:
            return self._pool.labels.concepts() | self._log.marks().keys()

    def new_answers(self) -> int:
        """How many this version has not learned from."""
        with self._lock:
            recorded, given = self._pool.labels.review, dict(self._log.marks())
        return sum(recorded.get(name, {}).get(h) != mark for name in given for h, mark in given[name].items())

    def grid(self, name: str, skipped: Collection[str]) -> dict[str, float]:
        """For a pattern, the pictures that define it."""
        if (listed := self._concept(name)).standing == "unnamed":
            pictures = next((pattern.pictures for pattern in self._pool.patterns if pattern.name == name), [])
            return dict.fromkeys([sha256 for sha256 in pictures if sha256 in self._askable][:GRID], 1.0)
        return self._grids.next(name, listed.classes, {*self._labels(name).by_people(name), *skipped})

    def save(
        self,
        name: str,
        answers: Mapping[str, answer_log.Answer | None],
        weights: Mapping[str, float],
        by: str,
        only_open: bool,
    ) -> list[str]:
        """Returns the images that it was saved for. With `only_open`, those answered meanwhile stay as they are.

        Whatever has become of the concept or the images, a person's answer is never turned away.
        """
        taken = self._labels(name).by_people(name) if only_open else {}
        answers = {sha256: answer for sha256, answer in answers.items() if sha256 not in taken}
        answer_log.append(self.workspace, name, answers, {h: weights[h] for h in answers if weights.get(h, 1) != 1}, by)
        return list(answers)

    def _picture(self, sha256: str, side: int) -> bytes | None:
        path = self._versions.locate(sha256) if sha256 in self._shown else None
        return small_copy(path, side, self._bit_depth, "jpeg", quality=88) if path else None
