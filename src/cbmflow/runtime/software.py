"""Which code computes a result."""

import functools
from importlib import metadata, resources
from pathlib import Path

from cbmflow import files

_LIBRARIES = "numpy open_clip_torch openvino pillow pillow-heif scikit-image scipy timm torch transformers".split()  # noqa: SIM905


@functools.cache
def source_version() -> str:
    roots = [Path(str(resources.files(package))) for package in ("cbmflow", "cbmflow.tasks", "cbmflow.flows")]
    sources = {path for root in roots for path in root.rglob("*") if path.suffix in (".py", ".html", ".css", ".js")}
    return files.digest(sorted(map(files.file_sha256, sources)))


@functools.cache
def code_version() -> str:
    """Changes with any source file of cbmflow, and with the libraries that compute its results.

    An upgrade thus reruns the steps, but embeds no image and asks no question: those have keys of their own.
    """
    return files.digest(source_version(), _installed())


@functools.cache
def _installed() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("cbmflow", *_LIBRARIES)}


def software() -> dict[str, str]:
    return {"code_version": code_version()[:12]} | _installed()
