"""Concepts from a local dump of ConceptNet's assertions."""

import gzip
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from cbmflow.concepts.llm.answers import Answers
from cbmflow.concepts.names import words
from cbmflow.concepts.pool import Concept, Pool, merged
from cbmflow.concepts.sources.base import ConceptSource
from cbmflow.data.listing import stamp_of
from cbmflow.errors import UserError
from cbmflow.logs import log

_FROM_CLASS = ("HasA", "IsA", "PartOf", "HasProperty", "MadeOf", "AtLocation")
_TO_CLASS = ("PartOf", "AtLocation")
"""Its parts, and what is found at it. Read backwards, the others would only list its kinds and its owners."""
_ASSERTION = re.compile(rb'[^\t]*\t"?/r/(\w+)"?\t"?/c/en/([^/\t"]+)[^\t]*\t"?/c/en/([^/\t"\r\n]+)')
_FORMAT = "Give ConceptNet's assertions file, .csv or .csv.gz, as it is published: five columns, separated by tabs."


def _lines(path: Path) -> Iterator[bytes]:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            yield from file
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read concepts.conceptnet {path}: {error}. {_FORMAT}") from None


def check(path: Path) -> None:
    """A look at the first lines, as the whole takes a minute."""
    if not any(b"\t/r/" in line.replace(b'"', b"") for _, line in zip(range(5), _lines(path), strict=False)):
        raise UserError(f"concepts.conceptnet {path} holds no assertion. {_FORMAT}")


def _terms(label: str) -> set[str]:
    """ConceptNet files most things under their singular."""
    term = "_".join(re.findall(r"[\w']+", words(label).lower()))
    singulars = re.sub(r"(?<!s)s$", "", term), re.sub(r"ies$", "y", term), re.sub(r"(?<=[hosx])es$", "", term)
    return {term, *singulars}


def related(path: Path, classes: Sequence[str]) -> list[Concept]:
    labels = defaultdict(list)
    for label in classes:
        for term in _terms(label):
            labels[term.encode()].append(label)
    found = []
    for line in _lines(path):
        if (match := _ASSERTION.match(line)) and (match[2] in labels or match[3] in labels):
            for relations, own, other in ((_FROM_CLASS, match[2], match[3]), (_TO_CLASS, match[3], match[2])):
                if match[1].decode() in relations and own in labels:
                    found.append(Concept(other.decode(errors="replace").replace("_", " "), ["conceptnet"], labels[own]))
    if unknown := sorted(set(classes) - {label for concept in found for label in concept.classes}):
        log.warning("ConceptNet has nothing on %d class(es), such as '%s'.", len(unknown), unknown[0])
    return merged(found)


class ConceptNetSource(ConceptSource):
    def is_on(self) -> bool:
        return bool(self.params.concepts.conceptnet)

    def stamp(self) -> tuple[object, ...]:
        """The dump is too large to hash in every run, so it is read again when its size or times change."""
        check(path := self.path_of(str(self.params.concepts.conceptnet)))
        return path, stamp_of(path)

    def propose(self, classes: list[str], answers: Answers) -> Pool:
        log.info("Reading ConceptNet")
        return Pool(source="ConceptNet", concepts=related(self.path_of(str(self.params.concepts.conceptnet)), classes))
