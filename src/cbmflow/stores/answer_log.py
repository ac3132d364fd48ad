"""``answers.jsonl``: what people have answered on the review page. It is only added to, even during a run."""

import os
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from cbmflow.concepts.labels.known import Mark
from cbmflow.errors import UserError, check_format
from cbmflow.stores.layout import ANSWERS
from cbmflow.stores.workspace import Workspace

FORMAT = 1
Answer = Literal["yes", "no", "unsure"]
_SHOWS: dict[Answer, bool | None] = {"yes": True, "no": False, "unsure": None}


class _Format(BaseModel):
    format: int = FORMAT


class Entry(_Format):
    concept: str
    answers: dict[str, Answer | None]
    """By content hash. None takes an answer back."""
    weights: dict[str, float] = Field(default={}, exclude_if=lambda weights: not weights)
    by: str = ""
    at: datetime | None = None


def _is_whole(line: bytes) -> bool:
    try:
        _Format.model_validate_json(line)
    except ValidationError:
        return False
    return True


def append(
    workspace: Workspace, concept: str, answers: Mapping[str, Answer | None], weights: Mapping[str, float], by: str
) -> None:
    """It is on the disk once this returns."""
    at = datetime.now(UTC).replace(microsecond=0)
    entry = Entry(concept=concept, answers=dict(answers), weights=dict(weights), by=by, at=at)
    with FileLock(workspace.private / "answers.lock"), (workspace.root / ANSWERS).open("a+b") as file:
        file.seek(max(0, file.tell() - 2**16))
        if tail := file.read().rpartition(b"\n")[2]:
            if _is_whole(tail):
                file.write(b"\n")
            else:  # its writer died, and so never said that it was saved
                file.truncate(file.tell() - len(tail))
        file.write(entry.model_dump_json().encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


class Reader:
    """It parses only the lines that are new since it last looked."""

    def __init__(self, workspace: Workspace) -> None:
        self._path, self._seen = workspace.root / ANSWERS, b""
        self._marks: dict[str, dict[str, Mark | None]] = {}

    def marks(self) -> dict[str, dict[str, Mark | None]]:
        """The last word on each concept in each image."""
        data = self._path.read_bytes() if self._path.exists() else b""
        whole, newline, tail = data.rpartition(b"\n")
        data = data + b"\n" if _is_whole(tail) else whole + newline
        if not data.startswith(self._seen):
            self._seen, self._marks = b"", {}
        for number, line in enumerate(data[len(self._seen) :].split(b"\n"), self._seen.count(b"\n") + 1):
            if line.strip():
                entry = self._entry(number, line)
                self._marks[entry.concept] = self._marks.get(entry.concept, {}) | {
                    sha256: Mark(_SHOWS[answer], entry.weights.get(sha256, 1.0)) if answer else None
                    for sha256, answer in entry.answers.items()
                }
        self._seen = data
        return self._marks

    def _entry(self, number: int, line: bytes) -> Entry:
        try:
            check_format(_Format.model_validate_json(line).format, FORMAT, f"Line {number} of {self._path}")
            return Entry.model_validate_json(line)
        except ValidationError:
            raise UserError(f"Line {number} of {self._path} is damaged. Correct or remove that line.") from None
