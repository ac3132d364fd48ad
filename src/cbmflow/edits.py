"""What a person has asked to change in every model of a workspace, and what came of it in one model."""

import re
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from cbmflow.files import digest

NUISANCES = {
    "watermark": ("watermark", "mark"),
    "logo": ("watermark", "mark"),
    "border": ("border",),
    "colour cast": ("cast",),
    "background": ("background",),
}
"""What can be banned without being a concept, with the kinds of shortcut that each stands for."""
_WORDS = {
    "watermark": r"water ?mark(s|ed)?|logos?|text|letter(s|ing)|words|writing|captions?|copyright|signatures?|stamps?",
    "border": r"borders?|frames?",
    "colour cast": r"colou?r casts?|tint(s|ed)?",
    "background": r"^background$",  # "a yellow background" is a concept like any other
}


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Effect(_Entry):
    """On the validation images, without any that chose an edit."""

    images: int
    fixed: int
    broken: int

    def __str__(self) -> str:
        return f"fixed {self.fixed} and broke {self.broken} of {self.images} validation images"


class Act(_Entry):
    """The making of an edit, or its undoing."""

    reason: str = ""
    by: str | None = None
    at: datetime | None = None
    parent: int | None = None
    effect: Effect | None = None


class EditCommand(Act):
    """What one command did, as its version records it."""

    ids: list[int]
    what: str
    undoes: bool


class Edit(_Entry):
    id: int = Field(ge=1)
    kind: Literal["correct", "ban", "add", "pin", "rename"]
    concept: str = Field(pattern=r"\S")
    name: str | None = Field(default=None, pattern=r"\S")
    """The new one, of a concept or pattern that is renamed."""
    label: str | None = None
    image: str | None = None
    sha256: str | None = Field(default=None, pattern=r"^[0-9a-f]{64}$")
    copy_of: str | None = None
    """The content hash of the same picture in the data, if that is saved in another way."""
    erase: bool = False
    made: Act = Act()
    undone: Act | None = None

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.kind == "correct" and not (self.label and self.sha256):
            raise ValueError("a correction needs a label and a sha256")
        if bool(self.name) != (self.kind == "rename"):
            raise ValueError("a rename needs a name, and no other edit takes one")
        if (self.erase and (self.kind != "ban" or self.label)) or (self.label and self.kind not in ("ban", "correct")):
            raise ValueError("only a ban for all classes takes erase, and only a ban or a correction takes a label")
        return self

    @property
    def wish(self) -> tuple[object, ...]:
        """All that decides what it does."""
        return self.kind, self.concept, self.label or self.name, self.sha256, self.erase

    def signed(self, act: Act) -> "Edit":
        """With who made it or, if it is undone, who undid it."""
        return self.model_copy(update={"undone" if self.undone else "made": act})

    @property
    def spent(self) -> list[str]:
        """The content hashes of the images that can no longer score a model."""
        return [sha256 for sha256 in (self.sha256, self.copy_of) if sha256]

    @property
    def key(self) -> str:
        return f"{self.id}-{digest(self.wish)[:8]}"

    @property
    def shortcuts(self) -> set[str]:
        """The kinds of shortcut that a ban's words name."""
        named = (name for name, words in _WORDS.items() if re.search(rf"\b({words})\b", self.concept, re.IGNORECASE))
        kinds = {kind for name in named for kind in NUISANCES[name]} if self.kind == "ban" else set()
        return kinds - {"background"} if self.label else kinds  # backgrounds are swapped among all classes

    def bans(self, label: str, kind: str) -> bool:
        """Whether it is meant for that class's shortcut."""
        return kind in self.shortcuts and self.label in (None, label)

    def __str__(self) -> str:
        if self.kind == "correct":
            return f"make an image '{self.label}' through '{self.concept}'"
        if self.kind == "rename":
            return f"rename '{self.concept}' to '{self.name}'"
        scope = f" for '{self.label}'" if self.label else ""
        return f"ban '{self.concept}' and erase it" if self.erase else f"{self.kind} '{self.concept}'{scope}"


class EditStatus(BaseModel):
    """In a model's edits.json, which leaves out who made the edit and why."""

    id: int
    what: str
    status: Literal["applied", "unneeded", "stale"]
    detail: str
    spent: list[str] = []
    erased: list[tuple[str, str]] = []
    """The class and the kind of each shortcut that the concepts were made blind to."""


def in_force(edits: Sequence[Edit], *kinds: str) -> list[Edit]:
    return [edit for edit in edits if not edit.undone and (not kinds or edit.kind in kinds)]


def bare(edits: Sequence[Edit]) -> list[Edit]:
    """Those in force, without the notes that change no model."""
    return [edit.model_copy(update={"made": Act(), "image": None}) for edit in in_force(edits)]


def current_name(concept: str, edits: Sequence[Edit], kept: Collection[str]) -> str:
    """What a concept is called in a model that has the `kept` ones."""
    name = concept
    for edit in in_force(edits, "rename"):
        if name not in kept and edit.concept == name:
            name = str(edit.name)
    return name if name in kept else concept


def edits_version(edits: Sequence[Edit]) -> dict[str, str]:
    """A version's tag. An undoing counts, so that it too makes a version."""
    return {"edits_version": digest([(edit.key, bool(edit.undone)) for edit in edits])[:32]} if edits else {}


def records_of(edits: Sequence[Edit], statuses: Sequence[EditStatus]) -> list[dict[str, Any]]:
    """Each edit with what came of it, as in audit.json. A model folder knows only the second."""
    outcomes = {each.id: each.model_dump(mode="json") for each in statuses}
    if not edits:
        return [{"image": None, "made": None, "undone": None} | outcome for outcome in outcomes.values()]
    return [
        edit.model_dump(mode="json") | outcomes.get(edit.id, {"what": str(edit), "status": "undone", "detail": ""})
        for edit in edits
    ]
