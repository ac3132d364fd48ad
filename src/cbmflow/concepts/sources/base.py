"""What every source of concepts is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cbmflow.concepts.llm.answers import Answers
from cbmflow.concepts.pool import Pool
from cbmflow.params import Params


class ConceptSource(ABC):
    needs_class_names = True
    """Whether labels such as 0 or n01440764 would give nonsense."""

    def __init__(self, params: Params, path_of: Callable[[str], Path]) -> None:
        """`path_of` finds the file that a setting names."""
        self.params, self.path_of = params, path_of

    @abstractmethod
    def is_on(self) -> bool: ...

    @abstractmethod
    def stamp(self) -> Any:
        """All that its concepts depend on, but the classes, as JSON. It must be quick, and may raise `UserError`."""

    @abstractmethod
    def propose(self, classes: list[str], answers: Answers) -> Pool:
        """`answers` are the workspace's, for a source that asks an LLM."""

    @property
    def key(self) -> tuple[str, Any]:
        return type(self).__name__, self.stamp()
