"""The questions asked about each class and each confused pair, and how their answers are read."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from cbmflow.concepts.llm.thinking import BULLET, answer_in
from cbmflow.concepts.names import words
from cbmflow.concepts.wording import is_adjective
from cbmflow.files import digest

_SYSTEM = (
    "Name only what can be seen in an image. Answer with short phrases, separated by commas. After each, put in "
    "brackets how that part may look otherwise."
)
# The worked examples are far from one another, so that an answer follows the class.
_PUFFIN = 'The images show sea birds. The other classes are "gull", "penguin".'
_CACTUS = 'The images show plants. The other classes are "fern", "palm", "ivy".'
_KINDS: dict[str, tuple[str, tuple[str, str]]] = {
    "colours": (
        "Which colours do the parts of {} have?",
        (
            "an orange beak (not a grey beak), a black back (not a white back), a white face (not a dark face), "
            "orange feet (not pink feet)",
            "a green stem (not a brown stem), white spines (not black spines), red buds (not yellow buds)",
        ),
    ),
    "shapes": (
        "Which shapes and parts tell {} apart?",
        (
            "a thick beak (not a thin beak), a plump body (not a slender body), short wings (not long wings), "
            "webbed feet (not clawed feet)",
            "a column shape (not a flat shape), upright arms (not drooping arms), sharp spines (not soft leaves), "
            "a round top (not a pointed top)",
        ),
    ),
    "markings": (
        "Which markings and textures does {} show?",
        (
            "a striped beak (not a plain beak), smooth feathers (not fluffy feathers), a ring around the eye (not a "
            "bare eye)",
            "vertical ribs (not horizontal ribs), waxy skin (not rough bark), rows of dots (not a plain surface)",
        ),
    ),
}
_CONTRAST = (
    "What can be seen in an image of {} that is missing from an image of {}?",
    (
        "a thick orange beak (not a thin black beak), a white face (not a black face), orange feet (not dark feet)",
        "sharp spines (not soft fronds), a thick stem (not a thin stem), vertical ribs (not feathery leaves)",
    ),
)
_EXAMPLES = ((_PUFFIN, "puffin", "penguin"), (_CACTUS, "cactus", "fern"))
_MOST_OTHERS = 12
_BRACKETS = re.compile(r"\(([^()\n]*)\)")
_INSTEAD = re.compile(r"^\s*(not|instead of|rather than)\s", re.IGNORECASE)
_VAGUE = re.compile(r"\b(other|another|different)\b")
_UNSEEN = re.compile(r"(no|not) ")
_BEFORE_A_COMMA = re.compile(r"([\w-]+),(?= (?!an? |the )[^()\n]*\()", re.IGNORECASE)
_REFUSAL = re.compile(r"^\W*(i['\u2019]m|i|sorry|unfortunately|as an ai|my apologies)\b(?!-)", re.IGNORECASE)
_MOST_ITEMS = 128
"""Of a list that never ended."""


class Request(Protocol):
    """What a server can be asked."""

    def messages(self) -> Sequence[Mapping[str, Any]]: ...
    def sampling_seed(self) -> int: ...


@dataclass(frozen=True)
class Question:
    label: str
    kind: str
    sample: int
    domain: str | None
    seed: int
    rival: str | None = None
    """The class that `label` is to be told from."""
    others: tuple[str, ...] = field(default=(), compare=False)
    """Some of the other classes."""
    guessed_domain: str | None = field(default=None, compare=False)
    """It comes from the images, so only an embedded model is told it."""

    def messages(self) -> list[dict[str, str]]:
        """The chat to send. Nothing of the user's is in it but class names and the domain."""
        question, answers = _CONTRAST if self.rival else _KINDS[self.kind]
        chat = [{"role": "system", "content": _SYSTEM}]
        for (setting, *names), answer in zip(_EXAMPLES, answers, strict=True):
            chat.append({"role": "user", "content": f"{setting} {question.format(*map(_quoted, names))}"})
            chat.append({"role": "assistant", "content": answer})
        domain, parts = self.domain or self.guessed_domain, []
        if domain:
            parts.append(f"The images show {domain}.")
        if self.others:
            parts.append(f"The other classes are {', '.join(map(_quoted, self.others))}.")
        if self.others and not domain:
            parts.append("Work out from them what the images show.")
        parts.append(question.format(_quoted(self.label), _quoted(str(self.rival))))
        return [*chat, {"role": "user", "content": " ".join(parts)}]

    def key(self, model: str) -> str:
        """What the answer is stored under. Other classes and images are no part of it, so that updates keep it."""
        return digest(model, replace(self, others=(), guessed_domain=None).messages(), self.sample, self.seed)

    def sampling_seed(self) -> int:
        return int(self.key("")[:7], 16)


@dataclass(frozen=True)
class Reply:
    text: str
    cut_off: bool = False

    def answer(self) -> str | None:
        """The text without the model's thinking, or None if it never got past that."""
        return answer_in(unicodedata.normalize("NFC", self.text), self.cut_off)


def _quoted(label: str) -> str:
    return f'"{words(label)}"'


def questions(
    classes: Sequence[str], samples: int, domain: str | None, seed: int, guessed_domain: str | None = None
) -> list[Question]:
    asked = []
    for place, label in enumerate(classes):
        others = (*classes[place + 1 :], *classes[:place])[:_MOST_OTHERS]
        asked += [
            Question(label, kind, n, domain, seed, None, others, guessed_domain)
            for kind in _KINDS
            for n in range(samples)
        ]
    return asked


def contrasts(pairs: Sequence[tuple[str, str]], samples: int, domain: str | None, seed: int) -> list[Question]:
    """Each pair is asked about from both sides."""
    sides = [side for pair in pairs for side in (pair, pair[::-1])]
    return [Question(label, "contrast", n, domain, seed, rival) for label, rival in sides for n in range(samples)]


def _without_comma_if_adjective(found: re.Match[str]) -> str:
    """As in "a large, round center (not a small one)"."""
    return found[1] if is_adjective(found[1]) else found[0]


def _cleaned(item: str) -> str:
    """Empty, if it is no phrase."""
    item = " ".join(item.replace("*", "").lower().split()).strip(" .,!\"'`[]")
    item = re.sub(r"^(and|or) ", "", item)
    if item.count('"') % 2:  # its partner stood at an end
        item = " ".join(item.replace('"', "").split())
    return item if item.isprintable() and re.search(r"[^\W\d_]", item) else ""


def parse(reply: Reply) -> dict[str, list[str]]:
    """The concepts in a reply, each with its alternatives.

    A refusal has none, what is absent cannot be seen, and the last item of a cut-off reply is not trusted.
    """
    text = reply.answer()
    if not text or _REFUSAL.match(text):
        return {}
    text = _BRACKETS.sub(lambda found: re.sub(r"[,;:]( not\b)?| or ", "|", found[0]), text)
    lines = _BEFORE_A_COMMA.sub(_without_comma_if_adjective, text).split("\n")
    if any(BULLET.match(line) for line in lines):  # a list, perhaps with chatter around it
        items = [BULLET.sub("", line).partition(":")[0] if BULLET.match(line) else "" for line in lines]
    else:
        items = [item for line in lines for item in re.split(r"[,;]", line.rpartition(":")[2])]
    if reply.cut_off:
        items = items[:-1][:_MOST_ITEMS]
    concepts: dict[str, list[str]] = {}
    for item in items:
        instead = [_INSTEAD.sub("", inside) for inside in _BRACKETS.findall(item) if _INSTEAD.match(inside)]
        others = [_cleaned(other) for inside in instead for other in inside.split("|") if not _VAGUE.search(other)]
        if (concept := _cleaned(_BRACKETS.sub("", item))) and not _UNSEEN.match(concept):
            concepts.setdefault(concept, [other for other in others if other not in ("", concept)])
    return concepts


def is_unfinished(reply: Reply) -> bool:
    """Whether it ended before its first concept. Unlike a refusal, that says nothing about the question."""
    return reply.answer() is None or (reply.cut_off and not parse(reply))
