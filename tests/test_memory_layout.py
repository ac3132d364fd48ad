"""Networks that count on how their tensors lie in memory, in every runtime, against their own forward pass."""

import numpy as np
import onnxruntime
import pytest
import torch
from test_backbones import batch, opened
from test_encoders import IMAGES

from cbmflow import export
from cbmflow.encoders import cpu, factories, packed
from cbmflow.encoders.graph import Graph
from cbmflow.encoders.image import Encoder
from cbmflow.encoders.plain import TorchRuntime
from cbmflow.method.bottleneck import Bottleneck

NET = """
import torch
from torchvision import transforms as T

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 8, 8, 8)
        self.hidden = torch.nn.Linear(128, 16)
        self.fc = torch.nn.Linear(16, 5)

    def forward(self, x):
        x = self.conv(x).relu()
        return self.fc(self.hidden(FLATTEN))

def build():
    return Net(), T.Compose([T.Resize(32), T.CenterCrop(32), T.ToTensor(), T.Normalize([0.5] * 3, [0.25] * 3)])
"""
FLATTENINGS = {
    "view": "x.view(x.size(0), -1)",
    "contiguous": "x.contiguous().view(-1, 128)",
    "permuted": "x.permute(0, 2, 3, 1).contiguous().view(x.shape[0], -1)",
    "strided": "x.as_strided((x.size(0), 128), (128, 1))",
    "squeezed": "x.view(-1, 128, 1, 1).squeeze()",
    "branching": "x.view(x.size(0), -1) if x.sum() >= 0 else None",
}


def passing_on(width):
    """A bottleneck whose concepts are the features, so that the ONNX model shows them."""
    arrays = {"centre": np.zeros(width), "projection": np.eye(width), "coef": np.ones((2, width)), "intercept": [0, 0]}
    return Bottleneck(["a", "b"], list(map(str, range(width))), arrays)


@pytest.mark.parametrize("kind", FLATTENINGS)
@torch.no_grad()
def test_a_network_that_flattens_gives_its_own_output_in_every_runtime(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / f"{kind}_net.py").write_text(NET.replace("FLATTEN", FLATTENINGS[kind]))
    spec = opened(tmp_path, model=f"python:{kind}_net:build")
    network, transform, _ = factories.build(spec.name)
    pixels, network.fc = batch(transform), torch.nn.Identity()
    expected, encoder = network(pixels).numpy(), Encoder(spec).cpu()
    views = [encoder.view(image) for image in IMAGES]
    assert ("graphs" in packed.contents(spec)) == (kind != "branching")

    def check(run):
        for count in (1, len(IMAGES)):
            np.testing.assert_allclose(run(count), expected[:count], atol=1e-5)

    check(lambda count: encoder(pixels[:count].to(memory_format=torch.channels_last)))
    check(lambda count: encoder.embed(views[:count]))
    assert isinstance(encoder.runtime(), cpu.CpuRuntime) or kind == "strided"

    monkeypatch.setattr(cpu, "compile_network", lambda *_: None)
    plain = Encoder(spec).cpu()
    check(lambda count: plain.embed(views[:count]))
    assert isinstance(plain.runtime(), TorchRuntime)

    if kind in ("view", "contiguous", "squeezed"):
        session = onnxruntime.InferenceSession(export._onnx(encoder, passing_on(expected.shape[1]), spec))
        check(lambda count: session.run(["concepts"], {"pixels": pixels[:count].numpy()})[0])


def test_a_stored_graph_without_its_contiguous_step_runs_on_any_layout():
    """Another device may lay a result out otherwise than the one that recorded the graph."""
    steps = [{"input": True}, {"op": "aten.view.default", "args": [{"step": 0}, [-1, 48]], "kwargs": {}}]
    pixels = torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last)
    torch.testing.assert_close(Graph(steps, {})(pixels), pixels.contiguous().view(-1, 48))
