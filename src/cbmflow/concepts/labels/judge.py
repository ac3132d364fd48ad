"""Ask a vision model whether images show concepts."""

import base64
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from cbmflow.concepts.labels.known import NO, OPEN, YES, JudgeGrid
from cbmflow.concepts.llm import remote
from cbmflow.concepts.llm.answers import AnswerStore
from cbmflow.concepts.llm.questions import Reply
from cbmflow.concepts.llm.thinking import answer_in
from cbmflow.errors import UserError
from cbmflow.files import digest
from cbmflow.logs import log
from cbmflow.params import LlmParams
from cbmflow.progress import progress
from cbmflow.prose import counted

SIDE = 512
_VERDICT = re.compile(r"\W*(?:answer\W+)?(yes|no)\b", re.IGNORECASE)

Picture = Callable[[str], bytes]
"""From a content hash to a JPEG without metadata."""


@dataclass(frozen=True)
class ImageQuestion:
    """It tells the server neither the image's name nor its class."""

    concept: str
    sha256: str
    picture: Picture = field(compare=False)

    def text(self) -> str:
        return f'Look at the image. Can you see "{self.concept}" in it? Answer with one word: yes or no.'

    def messages(self) -> list[dict[str, Any]]:
        url = f"data:image/jpeg;base64,{base64.b64encode(self.picture(self.sha256)).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": self.text()}]
        return [{"role": "user", "content": content}]

    def key(self, model: str) -> str:
        return digest(model, self.sha256, self.text())

    def sampling_seed(self) -> int:
        return int(self.key("")[:7], 16)


def mark_in(reply: Reply) -> str:
    found = _VERDICT.match(answer_in(reply.text, cut_off=False) or "")
    return OPEN if not found else YES if found[1].lower() == "yes" else NO


def check_server(model: str) -> None:
    """A key alone does not choose OpenAI, as it does for the LLM: it may be set for quite another reason."""
    if not os.environ.get("OPENAI_BASE_URL"):
        raise UserError(
            f"concepts.judge is '{model}', but no server is set. Name one in OPENAI_BASE_URL, such as "
            "http://localhost:8000/v1 or https://api.openai.com/v1. Images will be sent there."
        )


def ask_judge(
    params: LlmParams,
    concepts: Sequence[str],
    images: Sequence[str],
    picture: Picture,
    store: AnswerStore,
    earlier: JudgeGrid,
) -> JudgeGrid:
    """`params.model` is the judge. What is in `earlier` or in the `store` is not asked again."""
    model, picture = str(params.model), cache(picture)
    marks = {
        (concept, sha256): mark
        for concept, row in (earlier.marks if earlier.model == model else {}).items()
        for sha256, mark in zip(earlier.images, row, strict=True)
    }
    wanted = (ImageQuestion(concept, sha256, picture) for sha256 in images for concept in concepts)
    if questions := [question for question in wanted if (question.concept, question.sha256) not in marks]:
        replies = _replies(params, questions, store)
        marks |= {(question.concept, question.sha256): mark_in(reply) for question, reply in replies.items()}
    rows = {concept: "".join(marks[concept, sha256] for sha256 in images) for concept in sorted(concepts)}
    return JudgeGrid(model=model, images=list(images), marks=rows)


def _replies(params: LlmParams, questions: list[ImageQuestion], store: AnswerStore) -> dict[ImageQuestion, Reply]:
    check_server(str(params.model))
    server, stored = remote.RemoteLlm(params, "concepts.judge"), store.answers() | store.pending_answers()
    replies = {question: stored[key] for question in questions if (key := question.key(server.key)) in stored}
    if new := [question for question in questions if question not in replies]:
        images = counted(len({question.sha256 for question in new}), "training image", "training images")
        log.warning("Sending %s to %s, in %s.", images, server.key, counted(len(new), "request", "requests"))
        with progress(server.key, len(new), "answers") as bar:
            for question, reply in server.answer(new):
                store.add_answer(question.key(server.key), reply)
                replies[question] = reply
                bar.update()
    store.load_answers()
    if unread := sum(mark_in(reply) == OPEN for reply in replies.values()):
        log.warning(
            "%d of the judge's %d replies begin with neither yes nor no, and are not used.", unread, len(replies)
        )
    return replies
