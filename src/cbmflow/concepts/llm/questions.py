"""The questions asked about each class and each confused pair, and how their answers are read."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from cbmflow.concepts.llm.thinking import BULLET, answer_in
from cbmflow.concepts.names import words
from cbmflow.files import digest

# kind: (question, worked examples). The examples are far from one another, so that an answer follows the class.
_KINDS: dict[str, tuple[str, dict[str, str]]] = {
    "features": (
        "Which colours, shapes and parts tell {} apart in a photo?",
        {
            "puffin": "a thick orange beak, a black back, a round white face, webbed feet, short wings, a plump body",
            "cactus": "sharp white spines, a thick green stem, vertical ribs, waxy skin, upright arms, small red buds",
        },
    ),
    "context": (
        "What else is often in a photo of {}?",
        {
            "puffin": "a rocky cliff, the open sea, small silver fish, a grassy burrow, a grey sky",
            "kettle": "a gas stove, rising steam, a tea cup, a kitchen counter, a tiled wall",
        },
    ),
    "superclass": (
        "Which broader groups include {}?",
        {
            "puffin": "a seabird, a bird, an animal",
            "kettle": "a kitchen appliance, a container, a household object",
        },
    ),
}
_CONTRAST = (
    "What can be seen in a photo of {} that is missing from a photo of {}?",
    {
        ("puffin", "penguin"): "a thick orange beak, a white face, orange feet, a grassy cliff, wings spread in flight",
        ("kettle", "teapot"): "polished steel, a power cord, a whistle cap, a handle on top, a flat wide base",
    },
)
_REFUSAL = re.compile(r"^\W*(i['\u2019]m|i|sorry|unfortunately|as an ai|my apologies)\b(?!-)", re.IGNORECASE)
_MOST_ITEMS = 128
"""Of a list that never ended."""


@dataclass(frozen=True)
class Question:
    label: str
    kind: str
    sample: int
    domain: str | None
    seed: int
    rival: str | None = None
    """The class that `label` is to be told from."""

    def messages(self) -> list[dict[str, str]]:
        """The chat to send. Nothing of the user's is in it but class names and the domain."""
        if self.rival:
            question, examples = _CONTRAST[0], list(_CONTRAST[1].items())
        else:
            question, single = _KINDS[self.kind]
            examples = [((name, ""), answer) for name, answer in single.items()]
        chat = [{"role": "system", "content": "Answer with short phrases, separated by commas."}]
        for names, answer in examples:
            chat.append({"role": "user", "content": question.format(*(f'"{name}"' for name in names))})
            chat.append({"role": "assistant", "content": answer})
        subject = f'"{words(self.label)}"' + (f" ({self.domain})" if self.domain else "")
        return [*chat, {"role": "user", "content": question.format(subject, f'"{words(str(self.rival))}"')}]

    def key(self, model: str) -> str:
        """What the answer is stored under: all that decides it, and nothing about other classes."""
        return digest(model, self.messages(), self.sample, self.seed)

    def sampling_seed(self) -> int:
        return int(self.key("")[:7], 16)


@dataclass(frozen=True)
class Reply:
    text: str
    cut_off: bool = False

    def answer(self) -> str | None:
        """The text without the model's thinking, or None if it never got past that."""
        return answer_in(unicodedata.normalize("NFC", self.text), self.cut_off)


def questions(classes: Sequence[str], samples: int, domain: str | None, seed: int) -> list[Question]:
    return [Question(label, kind, n, domain, seed) for label in classes for kind in _KINDS for n in range(samples)]


def contrasts(pairs: Sequence[tuple[str, str]], samples: int, domain: str | None, seed: int) -> list[Question]:
    """Each pair is asked about from both sides."""
    sides = [side for pair in pairs for side in (pair, pair[::-1])]
    return [Question(label, "contrast", n, domain, seed, rival) for label, rival in sides for n in range(samples)]


def parse(reply: Reply) -> list[str]:
    """The concepts in a reply. A refusal has none, and the last item of a cut-off reply is not trusted."""
    text = reply.answer()
    if not text or _REFUSAL.match(text):
        return []
    lines = text.split("\n")
    if any(BULLET.match(line) for line in lines):  # a list, perhaps with chatter around it
        items = [BULLET.sub("", line).partition(":")[0] if BULLET.match(line) else "" for line in lines]
    else:
        items = [item for line in lines for item in re.split(r"[,;]", line.rpartition(":")[2])]
    if reply.cut_off:
        items = items[:-1][:_MOST_ITEMS]
    cleaned = (" ".join(item.replace("*", "").lower().split()).strip(" .,!\"'`[]") for item in items)
    cleaned = (re.sub(r"^(and|or) ", "", item) for item in cleaned)
    return list(dict.fromkeys(item for item in cleaned if item.isprintable() and re.search(r"[^\W\d_]", item)))


def is_unfinished(reply: Reply) -> bool:
    """Whether it ended before its first concept. Unlike a refusal, that says nothing about the question."""
    return reply.answer() is None or (reply.cut_off and not parse(reply))
