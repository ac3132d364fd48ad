"""Answer questions through OpenAI's API, or any server that speaks it."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any
from urllib.parse import urlsplit

from cbmflow.concepts.questions import Question, Reply
from cbmflow.errors import CbmflowError, UserError
from cbmflow.params import LlmParams

DEFAULT_MODEL = "gpt-4.1-mini"
_OPENAI = "https://api.openai.com/v1"
_MAX_TOKENS = 256
_REASONING_TOKENS = 4096


def configured() -> bool:
    return bool(os.environ.get("OPENAI_API_KEY") or os.environ.get("OPENAI_BASE_URL"))


class RemoteLlm:
    batch = 1

    def __init__(self, params: LlmParams) -> None:
        self.params = params
        self.url = os.environ.get("OPENAI_BASE_URL") or _OPENAI
        self.model = params.model or DEFAULT_MODEL
        try:
            address = urlsplit(self.url)
            valid = address.hostname and address.scheme in ("http", "https") and address.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise UserError("OPENAI_BASE_URL is not an address. Write it as in http://localhost:8000/v1.")
        if not (_key().isascii() and _key().isprintable()):
            raise UserError("OPENAI_API_KEY holds a character that no key has. Copy the key again.")
        self.server = address.netloc.rpartition("@")[2] + address.path.rstrip("/")  # without any password
        self.key = f"{self.model} at {self.server}"

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[Question, Reply]]:
        """Yield replies as they arrive. After a failure nothing more is asked, and what was under way is yielded."""
        import openai

        failure: CbmflowError | None = None
        client = openai.OpenAI(
            api_key=_key() or "none", base_url=self.url, timeout=self.params.timeout, max_retries=self.params.retries
        )

        def ask(question: Question) -> Reply | None:
            nonlocal failure
            if failure:
                return None
            try:
                return self._ask(client, question)
            except openai.OpenAIError as error:
                failure = failure or self._describe(error)
            except CbmflowError as error:
                failure = failure or error
            return None

        pool = ThreadPoolExecutor(self.params.concurrency)
        try:
            asked = {pool.submit(ask, question): question for question in questions}
            for future in as_completed(asked):
                if (reply := future.result()) is not None:
                    yield asked[future], reply
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            client.close()
        if failure:
            raise failure

    def _ask(self, client: Any, question: Question) -> Reply:
        import openai

        # OpenAI's newer models refuse max_tokens, and many other servers ignore its successor.
        limit = {"max_completion_tokens": _REASONING_TOKENS} if self.url == _OPENAI else {"max_tokens": _MAX_TOKENS}
        try:
            response = client.chat.completions.create(
                model=self.model, messages=question.messages(), seed=question.sampling_seed(), **limit
            )
        except openai.BadRequestError as error:
            if error.code in ("content_filter", "content_policy_violation"):
                return Reply("")
            raise
        except ValueError:
            response = None
        if not hasattr(response, "choices"):
            raise UserError(f"{self.server} did not answer like OpenAI's API. Check OPENAI_BASE_URL; most end in /v1.")
        choice = response.choices[0] if response.choices else None
        if not choice or not choice.message or choice.message.refusal or choice.finish_reason == "content_filter":
            return Reply("")
        return Reply(choice.message.content or "", cut_off=choice.finish_reason == "length")

    def _describe(self, error: Exception) -> CbmflowError:
        status = getattr(error, "status_code", None)
        if status in (401, 403):  # the server's own text often quotes the key
            return UserError(
                f"The LLM server {self.server} rejected the API key (HTTP {status}). Set OPENAI_API_KEY to a valid "
                "key, or unset it and OPENAI_BASE_URL to use the embedded model."
            )
        detail = " ".join((str(error).replace(_key(), "[key]") if _key() else str(error)).split())[:300].rstrip(".")
        if status in (400, 404, 422):
            return UserError(
                f"The LLM server {self.server} refused a request for the model '{self.model}' ({detail}). Set "
                "llm.model to a model that it serves, and check OPENAI_BASE_URL."
            )
        return CbmflowError(
            f"The LLM server {self.server} gave no answer in {self.params.retries + 1} tries ({detail}). The answers "
            "so far are kept. Run again when it is reachable, or raise llm.timeout or llm.retries."
        )


def _key() -> str:
    return os.environ.get("OPENAI_API_KEY", "").strip()
