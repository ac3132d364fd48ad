"""Answer questions through OpenAI's API, or any server that speaks it."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from cbmflow.concepts.llm.questions import Reply, Request
from cbmflow.errors import CbmflowError, UserError
from cbmflow.logs import without_requests
from cbmflow.params import LlmParams

DEFAULT_MODELS = ("gpt-4.1-mini", "gpt-6-luna")
"""The last is the default. To change it, add to the end: workspaces go on using the answers of the others."""
_OPENAI = "https://api.openai.com/v1"
_BAD_KEY = re.compile(
    r"(invalid|incorrect|expired|missing).api.?key|api.?key.(is )?(not valid|invalid|expired)", re.IGNORECASE
)
_NO_CREDIT = re.compile(
    r"insufficient.(\w+_)?(quota|balance|credit|funds)|credit balance|hard.limit|budget.{0,10}exceeded|"
    r"quota.{0,10}(exceeded|exhausted)|exceeded your (current )?quota",
    re.IGNORECASE,
)
_LONG_SECRET = 12
Asked = TypeVar("Asked", bound=Request)


def configured() -> bool:
    return bool(os.environ.get("OPENAI_API_KEY") or os.environ.get("OPENAI_BASE_URL"))


class RemoteLlm:
    batch = 1

    def __init__(self, params: LlmParams, setting: str = "llm.model") -> None:
        """`setting` is the one that names the model."""
        self.params, self._setting = params, setting
        self.url = os.environ.get("OPENAI_BASE_URL") or _OPENAI
        self.model = params.model or DEFAULT_MODELS[-1]
        self.former_models: tuple[str, ...] = () if params.model else DEFAULT_MODELS[:-1]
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
        self.place = f" at {self.server}"
        self.key = self.model + self.place

    def answer(self, questions: Sequence[Asked]) -> Iterator[tuple[Asked, Reply]]:
        """Yield replies as they arrive. After a failure nothing more is asked, and what was under way is yielded."""
        import openai

        from cbmflow.concepts.llm.chat import Chat, WrongApi

        failure: CbmflowError | None = None
        client = openai.OpenAI(
            api_key=_key() or "none", base_url=self.url, timeout=self.params.timeout, max_retries=self.params.retries
        )
        chat = Chat(client, self.model)

        def ask(question: Asked) -> Reply | None:
            nonlocal failure
            if failure:
                return None
            try:
                return chat.ask(question)
            except openai.OpenAIError as error:
                failure = failure or self._describe(error)
            except WrongApi:
                failure = failure or UserError(
                    f"{self.server} did not answer like OpenAI's API. Check OPENAI_BASE_URL; most end in /v1."
                )
            return None

        with without_requests():  # the address may hold a password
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

    def _describe(self, error: Exception) -> CbmflowError:
        status, server = getattr(error, "status_code", None), f"The LLM server {self.server}"
        detail = " ".join(self._without_secrets(str(error)).split())[:300].rstrip(".")
        said = f"{error} {getattr(error, 'body', '')}"
        if status == 402 or _NO_CREDIT.search(said):
            return UserError(
                f"{server} says that the account's quota or credit is used up ({detail}). The answers so far are kept. "
                "Add credit, raise the quota or wait until it is renewed, and run again."
            )
        if status == 401 or (status in (400, 403) and _BAD_KEY.search(said)):
            fault = "rejected the API key" if _key() else "needs an API key"
            return UserError(
                f"{server} {fault} (HTTP {status}). Set OPENAI_API_KEY to a valid key, or unset it and "
                "OPENAI_BASE_URL to use the embedded model."
            )
        if status == 403:
            return UserError(
                f"{server} denies access to the model '{self.model}' ({detail}). Ask for access to it, or set "
                f"{self._setting} to a model that your account may use."
            )
        if status in (400, 404, 410, 422):
            return UserError(
                f"{server} refused a request for the model '{self.model}' ({detail}). Set {self._setting} to a model "
                "that it serves, and check OPENAI_BASE_URL."
            )
        if status == 429:
            return CbmflowError(
                f"{server} keeps limiting the rate of requests ({detail}). The answers so far are kept. Run again "
                "later, or lower llm.concurrency."
            )
        return CbmflowError(
            f"{server} gave no answer in {self.params.retries + 1} tries ({detail}). The answers so far are kept. "
            "Run again when it is reachable, or raise llm.timeout or llm.retries."
        )

    def _without_secrets(self, text: str) -> str:
        """A server may quote a key whole, or only its ends."""
        for secret in filter(None, (_key(), unquote(urlsplit(self.url).password or ""))):
            text = text.replace(secret, "[key]")
            if len(secret) >= _LONG_SECRET:
                text = re.sub(rf"[\w*.-]*({re.escape(secret[:6])}|{re.escape(secret[-4:])})[\w*.-]*", "[key]", text)
        return text


def _key() -> str:
    return os.environ.get("OPENAI_API_KEY", "").strip()
