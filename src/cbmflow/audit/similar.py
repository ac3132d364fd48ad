"""The rows of features that are most like each of some others, by the cosine once the mean is removed."""

from functools import cached_property

import numpy as np
import torch
from usearch.index import Index

from cbmflow.matrices import Matrix, spans
from cbmflow.method.algebra import product, read

EXACT_UP_TO = 10_000
_BLOCK = 4096
_AXES = 32
"""With more, the search loses its way in a large graph."""
_CANDIDATES = 16


class SimilarRows:
    """A search among the rows that have been added.

    A few are compared with every query. Many go into USearch's graph, by their main axes, and only the candidates that
    it gives are compared in full. One thread builds the graph, so that it is the same each time.
    """

    def __init__(self, features: Matrix) -> None:
        self._features, self._rows = features, np.zeros(0, dtype=np.intp)

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, rows: np.ndarray) -> None:
        self._rows = np.concatenate([self._rows, rows])

    def nearest(self, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For each of `rows`, `count` of the added ones, nearest first, and the cosines: -1 where too few are there."""
        search = self._exactly if len(self) <= EXACT_UP_TO else self._by_index
        found = [search(self._unit(rows[some]), count) for some in spans(len(rows), _BLOCK)]
        cosines, places = (torch.cat(parts).numpy() for parts in zip(*found, strict=True))
        return self._rows[places], cosines

    @cached_property
    def _sample(self) -> np.ndarray:
        """Of the rows that are there at the first search."""
        return self._rows[:: -(-len(self) // _BLOCK)]

    @cached_property
    def _centre(self) -> torch.Tensor:
        return torch.tensor(self._features[self._sample].mean(axis=0))

    def _unit(self, rows: np.ndarray) -> torch.Tensor:
        return torch.nn.functional.normalize(read(self._features, rows, torch.device("cpu")) - self._centre)

    def _exactly(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        cosines = torch.full((len(queries), count), -1.0)
        places = torch.zeros(cosines.shape, dtype=torch.int64)
        for block in spans(len(self), _BLOCK):
            best = product(queries, self._unit(self._rows[block]).T).topk(min(count, block.stop - block.start))
            cosines, kept = torch.cat([cosines, best.values], dim=1).topk(count)
            places = torch.cat([places, best.indices + block.start], dim=1).gather(1, kept)
        return cosines, places

    @cached_property
    def _axes(self) -> torch.Tensor:
        sample = self._unit(self._sample)
        return torch.linalg.eigh(product(sample.T, sample)).eigenvectors[:, -_AXES:].contiguous()

    @cached_property
    def _index(self) -> Index:
        return Index(
            ndim=self._axes.shape[1], metric="cos", dtype="i8", connectivity=12, expansion_add=48, expansion_search=96
        )

    def _by_index(self, queries: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        new = np.arange(len(self._index), len(self))
        for some in spans(len(new), _BLOCK):
            self._index.add(new[some], product(self._unit(self._rows[new[some]]), self._axes).numpy(), threads=1)
        matches = self._index.search(product(queries, self._axes).numpy(), max(count, _CANDIDATES))
        is_found = matches.keys.reshape(len(queries), -1) < len(self)
        places = np.where(is_found, matches.keys.reshape(is_found.shape), 0).astype(np.int64)
        cosines = torch.stack([(self._unit(self._rows[column]) * queries).sum(dim=1) for column in places.T], dim=1)
        best = torch.where(torch.from_numpy(is_found), cosines, -1).topk(count)
        return best.values, torch.from_numpy(places).gather(1, best.indices)
