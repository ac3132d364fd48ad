"""A bottleneck as a PyTorch module, for gradients and for ONNX."""

import copy

import torch

from cbmflow.method.bottleneck import ARRAYS, Bottleneck
from cbmflow.method.familiarity import Familiarity


class BottleneckModule(torch.nn.Module):
    def __init__(self, bottleneck: Bottleneck) -> None:
        super().__init__()
        self._plain = bottleneck
        familiar = vars(bottleneck.familiarity) if bottleneck.familiarity else {}
        self.familiarity = torch.nn.Module()
        for name, array in familiar.items():
            self.familiarity.register_buffer(name, torch.tensor(array))
        for name in ARRAYS:
            self.register_buffer(name, torch.tensor(getattr(bottleneck, name)))

    def forward(self, features: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The logits; the activations; and, if the model declines images, whether each is unknown."""
        model = copy.copy(self._plain)
        vars(model).update({name: getattr(self, name) for name in ARRAYS})
        activations, unknown = model.activations(features), []
        if model.familiarity:
            familiarity = Familiarity(**{name: getattr(self.familiarity, name) for name in vars(model.familiarity)})
            unknown = [familiarity.excess(features, torch) > 0]
        return model.scores(activations), activations, *unknown
