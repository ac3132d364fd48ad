"""One request for a chat completion, in a form that the server accepts and with the room that the model needs."""

import threading
from typing import Any

import openai

from cbmflow.concepts.llm.questions import Reply, Request

_FORMS = (
    ("max_completion_tokens", "max_tokens", "seed"),
    ("max_completion_tokens", "seed"),
    ("max_tokens", "seed"),
    ("max_completion_tokens", "max_tokens"),
    ("max_completion_tokens",),
    ("max_tokens",),
    ("seed",),
    (),
)
"""The optional parameters to send, best first. Some servers ignore one of the limits, and others reject one or both."""
_ROOMS = (256, 4096, 16384)
"""Limits in tokens. The first ends a small model's endless list before the time-out. The others are for thinking."""
_FULL_ANSWER = 2 * _ROOMS[0]
"""Characters. A cut-off answer with fewer lost its room to thinking, which a server may not show."""
_CUT_OFF = ("length", "max_tokens", "model_length")
_FILTERED = ("content_filter", "content_policy_violation")


class WrongApi(Exception):
    """The server's answer is not a chat completion."""


class Chat:
    """Threads may share one, and each gains from what the others learn about the server and the model."""

    def __init__(self, client: openai.OpenAI, model: str) -> None:
        self.client, self.model = client, model
        self._form: tuple[str, ...] = _FORMS[0]
        self._room = _ROOMS[0]
        self._choosing_form = threading.Lock()

    def ask(self, question: Request) -> Reply:
        for room in _ROOMS[_ROOMS.index(self._room) :]:
            reply = self._ask_in_any_form(question, room)
            if not reply.cut_off or len(reply.answer() or "") >= _FULL_ANSWER:
                self._room = max(self._room, room)
                break
        return reply

    def _ask_in_any_form(self, question: Request, room: int) -> Reply:
        """Servers word a rejection in any way, so the forms are tried in turn. The last one's error is the true one."""
        form = self._form
        try:
            return self._send(question, room, form)
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if error.code == "model_not_found":
                raise
            rejection = error
        with self._choosing_form:
            if form == self._form:
                for plainer in _FORMS[_FORMS.index(form) + 1 :]:
                    try:
                        reply = self._send(question, room, plainer)
                    except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                        rejection = error
                    else:
                        self._form = plainer
                        return reply
                raise rejection
        return self._ask_in_any_form(question, room)  # another thread has found a form meanwhile

    def _send(self, question: Request, room: int, form: tuple[str, ...]) -> Reply:
        request: dict[str, Any] = {"model": self.model, "messages": question.messages()}
        request |= {name: question.sampling_seed() if name == "seed" else room for name in form}
        try:
            response = self.client.chat.completions.create(**request)
        except openai.BadRequestError as error:
            if error.code in _FILTERED:
                return Reply("")
            if "output limit was reached" in error.message:  # OpenAI's way to say that thinking took all the room
                return Reply("", cut_off=True)
            raise
        except ValueError:
            raise WrongApi from None
        if not hasattr(response, "choices"):
            raise WrongApi
        return _read(response.choices[0]) if response.choices else Reply("")


def _read(choice: Any) -> Reply:
    message = choice.message
    if not message or message.refusal or choice.finish_reason in _FILTERED:
        return Reply("")
    parts = message.content if isinstance(message.content, list) else [message.content or ""]
    texts = list(map(_text_of, parts))
    text = "".join(filter(None, texts))
    thought = None in texts or getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None)
    return Reply(text, cut_off=choice.finish_reason in _CUT_OFF or bool(thought and not text.strip()))


def _text_of(part: Any) -> str | None:
    """None for a part that is not the answer's."""
    if isinstance(part, dict) and part.get("type", "text") in ("text", "output_text") and not part.get("thought"):
        part = part.get("text")
    return part if isinstance(part, str) else None
