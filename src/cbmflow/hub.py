"""Pretrained models from the Hugging Face hub. What is on disk is used without asking the network."""

import errno
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from cbmflow.errors import CbmflowError, FullDisk, UserError

WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
TOKENIZER = (["tokenizer_config.json"], ["tokenizer.json"])
_VOCABULARIES = ("tokenizer.json", "vocab.txt")
_LOG_IN = "set HF_TOKEN or run 'hf auth login'."


class UnknownModel(UserError):
    pass


def weights_file(repo: str, filenames: Sequence[str], revision: str | None = None) -> Path:
    """Return the local copy of the first of `filenames` that `repo` has, downloading it if need be."""
    if path := _first_file(repo, filenames, revision):
        return path
    raise UnknownModel(
        f"The hub has no {' or '.join(filenames)} for '{repo}'. Check the name, or choose another model."
    )


def _first_file(repo: str, filenames: Sequence[str], revision: str | None = None) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    with downloading(repo):
        for filename in filenames:
            with suppress(LocalEntryNotFoundError):
                return Path(hf_hub_download(repo, filename, revision=revision, local_files_only=True))
        for filename in filenames:
            try:
                return Path(hf_hub_download(repo, filename, revision=revision))
            except OSError as error:
                if not _is_missing_file(error):
                    raise
    return None


def fetch(repo: str, needs: Sequence[Sequence[str]]) -> None:
    """Download, for each need, the first of its files that `repo` has, if it has any.

    transformers takes a file that it failed to get for one that does not exist, and goes on without it.
    """
    from huggingface_hub import try_to_load_from_cache

    for filenames in needs:
        with downloading(repo):
            states = {filename: try_to_load_from_cache(repo, filename) for filename in filenames}
        _first_file(repo, [filename for filename, state in states.items() if isinstance(state, str | None)])


def tokenizer_folder(repo: str, revision: str | None = None) -> Path:
    """The local copy of a tokenizer's files. It is named by their commit."""
    folder = weights_file(repo, ["tokenizer_config.json"], revision).parent
    if not any((folder / name).exists() for name in _VOCABULARIES):
        weights_file(repo, _VOCABULARIES, folder.name)
    return folder


def pretrained(
    load: Callable[..., Any],
    name: str,
    needs: Sequence[Sequence[str]] = (),
    is_whole: Callable[[Any], bool] = lambda _: True,
    **options: Any,
) -> Any:
    """Call a transformers ``from_pretrained``. If that fails on the cache, first `fetch` what it `needs`."""
    from transformers.utils.logging import set_tqdm_hook

    # Its bar for reading the weights would break into ours. Downloads keep theirs.
    hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
    try:
        if not Path(name).is_dir():
            with suppress(OSError, ValueError):
                if is_whole(cached := load(name, local_files_only=True, **options)):
                    return cached
            fetch(name, [["config.json"], *needs])
        with downloading(name):
            return load(name, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"Could not load the model '{name}': {reason} Check its files, or choose another.") from None
    finally:
        set_tqdm_hook(hook)


def tokenizer(name: str, chat: bool = False) -> Any:
    """After a cut download, transformers would make one that knows no word, or has no template for a `chat`."""
    from transformers import AutoTokenizer

    def is_whole(found: Any) -> bool:
        return len(found) > len(found.added_tokens_decoder) + 1 and bool(found.chat_template or not chat)

    return pretrained(AutoTokenizer.from_pretrained, name, [*TOKENIZER, ["chat_template.jinja"]], is_whole)


@contextmanager
def downloading(name: str) -> Iterator[None]:
    """Turn a failure to get the files of the model `name`, through whatever library, into one message."""
    try:
        yield
    except CbmflowError:
        raise
    except Exception as error:
        if failure := _diagnose(name, error):
            raise failure from None
        raise


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _refusal(error: BaseException) -> Any:
    """The hub's HTTP error behind `error`, if there is one."""
    from huggingface_hub.errors import HfHubHTTPError

    return next((cause for cause in _causes(error) if isinstance(cause, HfHubHTTPError)), None)


def _is_missing_file(error: BaseException) -> bool:
    """A mirror may send a 404 without the hub's code for it."""
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    refusal = _refusal(error)
    if refusal is None or isinstance(refusal, RepositoryNotFoundError | RevisionNotFoundError):
        return False
    return bool(refusal.response.status_code == 404)


def _diagnose(name: str, error: BaseException) -> CbmflowError | None:
    """The libraries' own texts are not quoted, as they may hold a token or a signed address."""
    from huggingface_hub import constants, errors

    causes = list(_causes(error))
    host, cache = urlsplit(constants.ENDPOINT).netloc.rpartition("@")[2], constants.HF_HUB_CACHE
    start = f"Could not download '{name}'"

    def caused_by(kind: type[BaseException]) -> bool:
        return any(isinstance(cause, kind) for cause in causes)

    if any(os.strerror(code) in str(cause) for cause in causes for code in (errno.ENOSPC, errno.EDQUOT)):
        return FullDisk(f"{start}: the disk of {cache} is full. Free some space, or set HF_HOME to another disk.")
    if caused_by(errors.HFValidationError):
        return UnknownModel(f"'{name}' is neither a folder nor a model's name on the hub. Write it as owner/model.")
    if (refusal := _refusal(error)) is not None:
        return _diagnose_refusal(name, host, refusal)
    if caused_by(errors.LocalEntryNotFoundError):
        if constants.HF_HUB_OFFLINE:
            return UserError(f"{start}: HF_HUB_OFFLINE is set, and {cache} lacks it. Unset that for one run.")
        if caused_by(errors.FileMetadataError):
            return UserError(f"{start}: {host} did not answer like the hub. Check HF_ENDPOINT and any proxy.")
        return UserError(
            f"{start}: this machine cannot reach {host}. Check the network and any proxy, or copy the model into "
            f"{cache} from another machine."
        )
    frames = (frame for cause in causes for frame, _ in traceback.walk_tb(cause.__traceback__))
    if not any(frame.f_globals.get("__name__") == "huggingface_hub.file_download" for frame in frames):
        return None
    if any(getattr(cause, "errno", None) in (errno.EACCES, errno.EROFS) for cause in causes):
        return UserError(f"{start}: cannot write to {cache}. Allow that, or set HF_HOME to another folder.")
    return UserError(
        f"{start}: the download from {host} broke off ({type(error).__name__}). Check the network and any proxy, "
        "and run again. Finished files are kept."
    )


def _diagnose_refusal(name: str, host: str, refusal: Any) -> UserError:
    from huggingface_hub import errors

    status, start = refusal.response.status_code, f"Could not download '{name}'"
    if isinstance(refusal, errors.GatedRepoError):
        return UserError(
            f"{start}: it is gated. Accept its terms on its page at {host}. Then, with that account, {_LOG_IN}"
        )
    if isinstance(refusal, errors.DisabledRepoError):
        return UserError(f"{start}: {host} has disabled it. Choose another model.")
    if isinstance(refusal, errors.RevisionNotFoundError):
        return UserError(f"{start}: {host} no longer has the revision that was trained with. Train the model again.")
    if isinstance(refusal, errors.RepositoryNotFoundError) or status == 404:
        return UnknownModel(f"{start}: {host} has no such model. Check the name. If it is private, {_LOG_IN}")
    if status == 401:
        return UserError(f"{start}: {host} rejected the token (HTTP 401). Make a new one and {_LOG_IN}")
    if status == 402 or refusal.response.headers.get("X-Error-Code") == "EgressLimitReached":
        return UserError(
            f"{start}: the download quota at {host} is used up. Wait until it is renewed, or raise the account's "
            f"allowance. To use another account, {_LOG_IN}"
        )
    if status == 429:
        return UserError(
            f"{start}: {host} is limiting the rate of requests (HTTP 429). Run again in a few minutes. For an "
            f"account's higher limit, {_LOG_IN}"
        )
    if status == 403:
        return UserError(
            f"{start}: {host} denies access to it (HTTP 403). Check that any proxy allows it. For a token that may "
            f"read it, {_LOG_IN}"
        )
    return UserError(f"{start}: {host} had a server error (HTTP {status}). Run again later.")
