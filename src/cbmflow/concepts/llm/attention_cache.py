"""An attention cache that changes in place. transformers copies all of it for each token, which is slow on a CPU."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

_SPARE_TOKENS = 64


class InPlaceLayer(DynamicLayer):
    """`keys` and `values` (rows, heads, tokens, width) are the starts of larger tensors."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, filled: DynamicLayer) -> None:
        self.__dict__ = dict(vars(filled))
        self._rooms = [self.keys, self.values]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        start, end = self.get_seq_length(), self.get_seq_length() + keys.shape[2]
        if end > self._rooms[0].shape[2]:
            self._rooms = [
                torch.nn.functional.pad(held, (0, 0, 0, end - start + _SPARE_TOKENS)) for held in self._held()
            ]
        for room, new in zip(self._rooms, (keys, values), strict=True):
            room[:, :, start:end] = new
        self._show(end)
        return self._held()

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """It is quick if each row stays, or comes from beyond those that are kept."""
        moved = {place: row for place, row in enumerate(indices.tolist()) if place != row}
        if all(row >= len(indices) for row in moved.values()):
            for room in self._rooms:
                room[list(moved)] = room[list(moved.values())]
            self._rooms = [room[: len(indices)] for room in self._rooms]
        else:
            self._rooms = [room[indices] for room in self._rooms]
        self._show(self.get_seq_length())

    def _held(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.keys, self.values

    def _show(self, tokens: int) -> None:
        self.keys, self.values = (room[:, :, :tokens] for room in self._rooms)


def in_place(cache: Any) -> Any:
    """Empty layers, and those of other kinds, such as a sliding window, stay as they are."""
    for place, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[place] = InPlaceLayer(layer)
    return cache


def with_least_moves(kept: list[int]) -> list[int]:
    """Those rows, in an order in which the last fill the gaps."""
    last = (row for row in kept if row >= len(kept))
    return [row if row in kept else next(last) for row in range(len(kept))]
