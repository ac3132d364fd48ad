"""Pretrained models from the Hugging Face hub. What is on disk is used without asking the network."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cbmflow.errors import UserError

_ADVICE = "Check the name, and that this machine can reach huggingface.co for the first download."


def weights_file(repo: str, filenames: Sequence[str], revision: str | None = None) -> Path:
    """Return the local copy of the first of `filenames` that `repo` has, downloading it if need be."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

    for offline in (True, False):
        for filename in filenames:
            try:
                return Path(hf_hub_download(repo, filename, revision=revision, local_files_only=offline))
            except (EntryNotFoundError, HfHubHTTPError, HFValidationError):
                continue
    raise UserError(f"Could not download the weights of {repo}. {_ADVICE}")


def pretrained(load: Callable[..., Any], name: str, **options: Any) -> Any:
    """Call a transformers ``from_pretrained``."""
    from transformers.utils.logging import set_tqdm_hook

    # Its bar for reading the weights would break into ours. Downloads keep theirs.
    hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
    try:
        for offline in (True, False):
            try:
                return load(name, local_files_only=offline, **options)
            except (OSError, ValueError) as error:
                reason = str(error).splitlines()[0]
    finally:
        set_tqdm_hook(hook)
    raise UserError(f"Could not load the model '{name}': {reason} {_ADVICE}")


def best_device() -> str:
    """Where pretrained models run: CUDA or MPS when present."""
    import torch

    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
