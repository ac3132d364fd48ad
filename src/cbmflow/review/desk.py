"""What the review page can do, apart from HTTP. It moves on to each version that it has retrained."""

import threading
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from cbmflow.editing.request import EditRequest, check_record, entries_for
from cbmflow.edits import Act
from cbmflow.errors import UserError, describe
from cbmflow.review.commands import Command
from cbmflow.review.outcome import side_by_side
from cbmflow.review.session import Session
from cbmflow.stores import edit_log
from cbmflow.stores.model_versions import ModelVersions


class Desk:
    def __init__(self, versions: ModelVersions, number: int, person: str) -> None:
        self._versions, self._workspace, self.person = versions, versions.workspace, person
        self.session = Session(versions, number)
        self._command: Command | None = None
        self._retraining: dict[str, Any] = {"state": "idle"}
        self._starting = threading.Lock()

    def overview(self) -> dict[str, Any]:
        session = self.session
        edits, answered = session.pending_edits(), session.answered()
        concepts = [
            {key: value for key, value in asdict(listed).items() if key != "classes"} | {"answered": name in answered}
            for name, listed in session.concepts(edits).items()
        ]
        return {
            "version": session.version.number,
            "person": self.person,
            "concepts": concepts,
            "edits": [{"id": edit.id, "what": str(edit)} for edit in edits],
            "new_answers": session.new_answers(),
        }

    def edit(self, request: EditRequest, reason: str, by: str) -> None:
        """It goes into edits.yaml now, and into a model with the next retrain."""
        check_record(reason, by)
        version, now = self.session.version, datetime.now(UTC).replace(microsecond=0)
        act = Act(reason=reason, by=by or self.person, at=now, parent=version.number)
        if request.undo is not None and request.undo not in [edit.id for edit in self.session.pending_edits()]:
            raise UserError(f"A version has that edit already. Take it back with: cbmflow edit --undo {request.undo}")
        with self._workspace.locked():
            entries = entries_for(request, edit_log.read(self._workspace.root), version.folder, None)
            edit_log.save(self._workspace, [entry.signed(act) for entry in entries])

    def retrain(self, by: str) -> None:
        with self._starting:
            if self._retraining["state"] != "running":
                words = "--retrain", "--model", str(self.session.version.number), f"--by={by or self.person}"
                self._command, self._retraining = Command(self._workspace, "review", *words), {"state": "running"}
                threading.Thread(target=self._follow, args=[self._command], daemon=True).start()

    def _follow(self, command: Command) -> None:
        try:
            result, before = command.result(), self.session
            self.session = Session(self._versions, result["version"])
            compared = side_by_side(before, self.session, self._versions.registry)
            shown = {key: result[key] for key in ("version", "champion", "gate", "verdict", "report", "edits")}
            self._retraining = {"state": "done", **shown, **compared}
        except Exception as error:  # the page must hear of any, or it would wait for ever
            self._retraining = {"state": "failed", "error": describe(error)}

    def retraining(self) -> dict[str, Any]:
        status = self._retraining
        return (
            status | {"progress": self._command.progress()}
            if self._command and status["state"] == "running"
            else status
        )

    def promote(self, version: int, reason: str, by: str) -> None:
        check_record(reason, by)
        words = str(version), f"--reason={reason}", f"--by={by or self.person}"
        self._retraining |= {"champion": Command(self._workspace, "promote", *words).result()["champion"]}

    def close(self) -> None:
        if self._command:
            self._command.stop()
