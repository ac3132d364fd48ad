"""The sources of concepts, as ``module:class``."""

import pkgutil
from collections.abc import Callable
from pathlib import Path

from cbmflow.concepts.sources.base import ConceptSource
from cbmflow.concepts.sources.llm import LlmSource
from cbmflow.params import Params

SOURCES = [
    "file:FileSource",
    "conceptnet:ConceptNetSource",
    "llm:LlmSource",
]


def open_sources(params: Params, path_of: Callable[[str], Path]) -> list[ConceptSource]:
    """Those that the settings turn on, or else the LLM. Bad input is refused now, before any training."""
    every = (pkgutil.resolve_name(f"{__package__}.{entry}")(params, path_of) for entry in SOURCES)
    sources = [source for source in every if source.is_on()]
    for source in sources:
        if not isinstance(source, LlmSource):  # choosing a model takes seconds
            source.stamp()
    return sources or [LlmSource(params, path_of)]
