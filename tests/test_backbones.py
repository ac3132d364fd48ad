"""A user's own network: what is read from it is compared with its own library's forward pass."""

import argparse
import json
import os
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from test_encoders import IMAGES

from cbmflow.audit.checks import classifier
from cbmflow.encoders import factories, own, packed, preprocessing
from cbmflow.encoders.graph import Graph, Untraceable
from cbmflow.encoders.image import Encoder
from cbmflow.encoders.layers import LayerTap, locate
from cbmflow.encoders.spec import CLASSIFIER
from cbmflow.errors import UserError
from cbmflow.params import BackboneParams

T = torchvision.transforms
NET = """
import torch
from torchvision import transforms as T

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Sequential(torch.nn.Conv2d(3, 48, 4, 4), torch.nn.ReLU(inplace=True))
        self.mix = torch.nn.Conv2d(48, 96, 3, 2)
        self.fc = torch.nn.Linear(96, 5)

    def forward(self, x):
        x = self.mix(self.stem(x)).relu().amax((2, 3))
        return self.fc(x)

def build():
    return Net(), T.Compose([T.Resize(72), T.CenterCrop(32), T.ToTensor(), T.Normalize([0.5] * 3, [0.25] * 3)])
"""


def opened(root, **settings):
    spec, data = own.pack(BackboneParams(**settings), root, 5)
    (path := root / f"{spec.sha256}.safetensors").write_bytes(data)
    return spec.kept_at(path)


def features(spec):
    encoder = Encoder(spec)
    return encoder(encoder.normalise([encoder.view(image) for image in IMAGES])).cpu()


def batch(transform):
    return torch.stack([transform(image) for image in IMAGES])


@torch.no_grad()
def test_a_fine_tuned_timm_checkpoint_gives_its_features_and_its_classifier(tmp_path):
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=3).eval()
    network.layer4[1].conv2.weight.mul_(1.5)
    state = {f"module.{name}": value for name, value in network.state_dict().items()}
    torch.save(
        {"state_dict": state, "args": argparse.Namespace(lr=1), "best": np.float64(0.9)}, tmp_path / "best.pth.tar"
    )
    spec = opened(tmp_path, model="timm:resnet18.a1_in1k", checkpoint="best.pth.tar")
    pixels = batch(timm.data.create_transform(**timm.data.resolve_model_data_config(network)))
    expected = network.forward_features(pixels).mean((2, 3))
    np.testing.assert_allclose(np.concatenate(list(Encoder(spec).embed_all(IMAGES))), expected, atol=1e-4)
    np.testing.assert_allclose(features(replace(spec, layer=CLASSIFIER)), network(pixels), atol=1e-4)
    with pytest.raises(UserError, match=r"does not fit backbone\.model: it lacks 'layer1\.2\.conv1\.weight'"):
        own.check(BackboneParams(model="timm:resnet34", checkpoint="best.pth.tar"), tmp_path, 5)

    # The two libraries name a ResNet's weights alike.
    safetensors.torch.save_file(network.state_dict(), tmp_path / "w.safetensors")
    spec = opened(tmp_path, model="torchvision:resnet18", checkpoint="w.safetensors", layer="layer2", pool="max")
    pixels = batch(torchvision.models.ResNet18_Weights.DEFAULT.transforms())
    maps = network.forward_intermediates(pixels, indices=[2], intermediates_only=True)[0]
    np.testing.assert_allclose(features(spec), maps.amax((2, 3)), atol=1e-4)


@torch.no_grad()
def test_torchvisions_own_weights_come_from_its_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    weights, network = torchvision.models.SqueezeNet1_1_Weights.DEFAULT, torchvision.models.squeezenet1_1().eval()
    (cache := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(network.state_dict(), cache / weights.url.rpartition("/")[2])
    prepared = own.prepare(BackboneParams(model="torchvision:squeezenet1_1"), tmp_path, 5)
    pixels = batch(weights.transforms())
    np.testing.assert_allclose(batch(preprocessing.rebuilt(prepared.preprocess)), pixels, atol=1e-5)
    np.testing.assert_allclose(prepared.parts["features"](pixels), network.features(pixels).mean((2, 3)), atol=1e-5)


@torch.no_grad()
def test_dinov2_gives_its_class_token_or_the_mean_of_a_layers_patches(tmp_path):
    name = "facebook/dinov2-small"
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(IMAGES, return_tensors="pt")["pixel_values"]
    network = transformers.AutoModel.from_pretrained(name)
    output, spec = network(pixels, output_hidden_states=True), opened(tmp_path, model=f"hf:{name}")
    assert torch.cosine_similarity(features(spec), output.pooler_output).min() > 0.9995
    assert not packed.has_classifier(spec)
    layer = [name for name, part in network.named_modules() if type(part).__name__ == "Dinov2Layer"][2]
    for pool, expected in (("mean", output.hidden_states[3][:, 1:].mean(1)), ("cls", output.hidden_states[3][:, 0])):
        np.testing.assert_allclose(
            LayerTap(network, locate(network, layer, False, pool, pixels))(pixels), expected, atol=1e-5
        )


class Laid(torch.nn.Module):
    def __init__(self, arrange):
        super().__init__()
        self.arrange = arrange

    def forward(self, pixels):
        return self.arrange(pixels)


def with_registers(x):
    return torch.cat([torch.full((len(x), 5, 3), 99.0), x.flatten(2).mT], dim=1)


@pytest.mark.parametrize("size", [(8, 8), (6, 12)])
@pytest.mark.parametrize(
    "arrange",
    [lambda x: x, lambda x: x.permute(0, 2, 3, 1), with_registers, lambda x: (with_registers(x).transpose(0, 1), None)],
)
def test_every_layout_pools_to_the_mean_over_places(arrange, size):
    pixels, network = torch.rand(3, 3, *size), Laid(arrange)
    torch.testing.assert_close(
        LayerTap(network, locate(network, "", False, "mean", pixels))(pixels), pixels.mean((2, 3))
    )


@pytest.mark.parametrize("classes", [0, 3])
def test_a_checkpoint_may_have_two_classifiers_or_none(tmp_path, classes):
    name = "deit_tiny_distilled_patch16_224"
    torch.save(timm.create_model(name, num_classes=classes).state_dict(), tmp_path / "w.pt")
    prepared = own.prepare(BackboneParams(model=f"timm:{name}", checkpoint="w.pt"), tmp_path, 5)
    assert {name: part(prepared.pixels).shape[1] for name, part in prepared.parts.items()} == (
        {"features": 192, "classifier": 3} if classes else {"features": 192}
    )


def test_the_classifier_is_the_last_layer_to_run_and_an_absent_one_leaves_no_trace(tmp_path):
    renamed = NET.replace("stem", "head").replace("self.fc", "self.out")
    (tmp_path / "named_net.py").write_text(renamed)
    assert opened(tmp_path, model="python:named_net:build").layer == "before out"
    torch.save(timm.create_model("test_convnext", num_classes=0).state_dict(), tmp_path / "w.pt")
    one, other = (opened(tmp_path, model="timm:test_convnext", checkpoint="w.pt") for _ in range(2))
    assert one == other and not packed.has_classifier(one)


def test_a_pickle_is_not_run_and_a_graph_calls_only_tensor_operations(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": {"w": torch.ones(1)}, "extra": Trap()}, tmp_path / "w.pt")
    with pytest.raises(UserError, match="pickled objects"):
        own.check(BackboneParams(model="timm:test_resnet", checkpoint="w.pt"), tmp_path, 5)
    assert not (tmp_path / "ran").exists()
    for op in ("os.system", "aten.save.default", "aten.from_file.default", "aten.__class__.__init__"):
        with pytest.raises(Untraceable):
            Graph([{"op": op, "args": [], "kwargs": {}}], {})


@torch.no_grad()
def test_a_factorys_backbone_follows_its_code_and_then_needs_none(tmp_path):
    (source := tmp_path / "tiny_net.py").write_text(NET)
    spec, inner = (opened(tmp_path, model="python:tiny_net:build", layer=layer) for layer in (None, "stem.0"))
    network, transform, _ = factories.build(spec.name)
    source.write_text(NET + "# a comment\n")
    assert opened(tmp_path, model=spec.name) == spec
    source.write_text(NET.replace(".relu().amax", ".tanh().amax"))
    assert opened(tmp_path, model=spec.name).fingerprint != spec.fingerprint
    with pytest.raises(UserError, match="Did you mean 'stem'"):
        opened(tmp_path, model=spec.name, layer="stam")
    source.unlink()
    pixels = batch(transform)
    torch.testing.assert_close(network.fc(features(spec)), network(pixels))
    torch.testing.assert_close(features(inner), network.stem[0](pixels).mean((2, 3)))  # before the in-place ReLU
    with pytest.raises(UserError, match="No module named 'tiny_net'"):
        opened(tmp_path, model=spec.name)


@torch.no_grad()
def test_a_network_that_cannot_be_traced_runs_from_its_code_if_the_user_named_it(tmp_path, monkeypatch):
    branching = NET.replace("return self.fc(x)", "return x if x.sum() > 0 else -x").replace(
        "T.Resize(72)", "T.Pad(9), T.Resize(40)"
    )
    (source := tmp_path / "odd_net.py").write_text(branching)
    spec = opened(tmp_path, model="python:odd_net:build")
    network, transform, _ = factories.build(spec.name)
    torch.testing.assert_close(features(spec), network(batch(transform)), atol=1e-4, rtol=0)
    source.write_text(branching.replace(".relu()", ".tanh()"))
    with pytest.raises(UserError, match="no longer computes"):
        Encoder(spec)
    monkeypatch.setattr(factories, "allowed", {})
    with pytest.raises(UserError, match="may not run code"):
        Encoder(spec)


@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        ([T.RandomHorizontalFlip(0.001), T.CenterCrop(32), T.ToTensor()], "random"),
        ([T.Resize(32), T.ToTensor()], "of one size"),
        ([T.Resize((32, 32)), T.ToTensor(), lambda x: (x - x.mean()) / x.std()], "fixed mean"),
    ],
)
def test_preprocessing_that_cannot_be_followed_is_refused(steps, problem):
    with pytest.raises(UserError, match=problem):
        preprocessing.describe(T.Compose(steps))


def test_preprocessing_in_a_plain_function_is_described():
    def transform(image):
        return torch.tensor(np.asarray(image.resize((48, 32), 3))).permute(2, 0, 1) / 127.5 - 1

    described = json.loads(json.dumps(preprocessing.describe(transform)))
    torch.testing.assert_close(batch(preprocessing.rebuilt(described)), batch(transform))


@pytest.mark.parametrize(
    ("order", "how"), [([0, 1, 2, 3], "order"), ([1, 0, 2, 3], "pairing"), ([7, 0, 5, 2], "majority")]
)
def test_a_classifiers_outputs_are_matched_to_the_classes(order, how):
    labels = np.random.default_rng(0).integers(4, size=200)
    scores, answers = np.eye(max(order) + 1)[np.array(order)[labels]], labels.copy()
    answers[:30] = (answers[:30] + 1) % 4
    found = classifier.compare(scores, labels, scores, answers, labels, 4)
    assert (found.matched_by, found.agreement.right, found.accuracy.value) == (how, 170, 1)
