"""Small networks with random weights, since what is tested is how a network is run."""

import copy
import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from torchvision import transforms

from cbmflow.audit.fidelity import centred_cosine
from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.encoders import cpu, image, rewriting
from cbmflow.encoders.compiled import open_compiled
from cbmflow.encoders.image import Encoder
from cbmflow.encoders.plain import TorchRuntime
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.encoders.torch_modes import WithoutRandomWeights
from cbmflow.errors import CbmflowError

SPEC = EncoderSpec("tiny", "timm", "tiny", "", "", "", "", {})
STEPS = [
    transforms.Resize(64),
    transforms.CenterCrop(64),
    transforms.ToTensor(),
    transforms.Normalize([0.5] * 3, [0.3] * 3),
]
SCENES = [draw_scene(sign, np.random.default_rng(n)) for n in range(9) for sign in SIGNS.values()]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def tiny(*extra, device="cpu", **spec):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 16, 8, 8), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(1024, 24)
    return Encoder(replace(SPEC, **spec), (torch.nn.Sequential(*layers, *extra), transforms.Compose(STEPS))).to(device)


def embed(encoder):
    return np.concatenate(list(encoder.embed_all(SCENES)))


def reference(encoder):
    return encoder(torch.stack([transforms.Compose(STEPS)(scene) for scene in SCENES]).to(encoder.device)).cpu().numpy()


def test_a_compiled_model_is_kept_and_a_damaged_one_rebuilt(monkeypatch):
    import openvino

    conversions, convert = [], openvino.convert_model
    monkeypatch.setattr(openvino, "convert_model", lambda *a, **k: conversions.append(1) or convert(*a, **k))
    expected = reference(tiny())
    for damage, total in [(False, 1), (True, 1), (False, 2)]:
        encoder = tiny()
        np.testing.assert_allclose(embed(encoder), expected, atol=1e-5)
        assert isinstance(encoder.runtime(), cpu.CpuRuntime) and len(conversions) == total
        (blob,) = cpu.cache_folder().iterdir()
        if damage:
            blob.write_bytes(blob.read_bytes()[:-999])
    np.testing.assert_allclose(embed(copy.deepcopy(encoder)), expected, atol=1e-5)


class ThroughNumpy(torch.nn.Module):
    """Tracing takes its output for a constant."""

    def forward(self, x):
        return x + torch.from_numpy(np.sort(x.numpy(), axis=1))


class Unsupported(torch.nn.Module):
    def forward(self, x):
        return torch.special.i0e(x)


@pytest.mark.parametrize("odd", [ThroughNumpy(), Unsupported()])
def test_a_network_that_does_not_convert_runs_in_pytorch(odd):
    encoder = tiny(odd, precision="bf16")
    np.testing.assert_allclose(embed(encoder), reference(encoder), atol=1e-5)
    assert isinstance(encoder.runtime(), TorchRuntime) and encoder.runtime().precision == "fp32"


def test_bf16_does_not_depend_on_the_batch_and_gives_way_to_fp32(monkeypatch):
    if not cpu.has_bf16():
        pytest.skip("this CPU has no bfloat16")
    encoder = tiny(precision="bf16")
    features, exact = embed(encoder), reference(encoder)
    assert centred_cosine(features, exact) > 0.999 and abs(features - exact).max() > 1e-4
    np.testing.assert_array_equal(encoder.embed([encoder.view(SCENES[13])])[0], features[13])
    monkeypatch.setattr(cpu, "has_bf16", lambda: False)
    np.testing.assert_allclose(embed(tiny(precision="bf16")), exact, atol=1e-5)


class Tokens(torch.nn.Module):
    """Like the end of a transformer. `mixing` reads all the tokens after the layers, and not the first alone."""

    def __init__(self, mixing):
        super().__init__()
        self.mixing, self.patches, self.norm = mixing, torch.nn.Conv2d(3, 128, 8, 8), torch.nn.LayerNorm(128)
        self.mlp = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.GELU(), torch.nn.Linear(256, 128))
        self.mlp[0].weight.data[0] = 0

    def forward(self, pixels):
        tokens = self.patches(pixels).flatten(2).transpose(1, 2)
        tokens = tokens + tokens.mean(dim=1, keepdim=True)
        tokens = tokens + self.mlp(self.norm(tokens))
        return tokens[:, 0] + tokens.amax(dim=1) if self.mixing else tokens[:, 0]


def with_tokens(mixing, **spec):
    torch.manual_seed(0)
    return Encoder(replace(SPEC, **spec), (Tokens(mixing), transforms.Compose(STEPS))).to("cpu")


@pytest.mark.parametrize(("mixing", "tokens"), [(False, 1), (True, 64)])
def test_the_last_layers_work_only_on_the_tokens_that_are_read(mixing, tokens, monkeypatch):
    seen, drop = [], rewriting.drop_unread_tokens
    monkeypatch.setattr(rewriting, "drop_unread_tokens", lambda model: seen.append(model) or drop(model))
    encoder = with_tokens(mixing)
    np.testing.assert_allclose(embed(encoder), reference(encoder), atol=1e-4)
    assert isinstance(encoder.runtime(), cpu.CpuRuntime)
    assert {node.shape[1] for node in seen[0].get_ops() if node.get_type_name() == "MatMul"} == {tokens}


def test_int8_is_close_does_not_depend_on_the_batch_and_gives_way_to_fp32(monkeypatch):
    monkeypatch.setattr(cpu, "has_int8", lambda: True)
    encoder = with_tokens(True, precision="int8")
    features, exact = embed(encoder), reference(encoder)
    assert centred_cosine(features, exact) > 0.999 and abs(features - exact).max() > 1e-3
    np.testing.assert_array_equal(encoder.embed([encoder.view(SCENES[13])])[0], features[13])
    layers = torch.nn.Conv2d(3, 8, 64), torch.nn.Flatten(), torch.nn.Linear(8, 8)
    convolutional = Encoder(
        replace(SPEC, sha256="other", precision="int8"), (torch.nn.Sequential(*layers), transforms.Compose(STEPS))
    )
    assert convolutional.to("cpu").runtime().precision == "fp32"
    monkeypatch.setattr(cpu, "has_int8", lambda: False)
    np.testing.assert_allclose(embed(with_tokens(True, precision="int8")), exact, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_image_after_another_gets_the_same_bits_as_in_a_batch(precision):
    encoder = tiny(precision=precision)
    together = embed(encoder)
    np.testing.assert_array_equal([next(encoder.embed_all([scene]))[0] for scene in SCENES], together)
    assert len(list(cpu.cache_folder().iterdir())) == 2


def test_a_fall_back_to_fp32_is_not_remembered(monkeypatch):
    monkeypatch.setattr(cpu, "has_int8", lambda: False)
    (encoder := tiny(precision="int8")).leave_note()
    tiny().leave_note()
    assert open_compiled(encoder.spec) is None and open_compiled(SPEC)


def test_a_network_is_built_without_random_weights_but_may_still_draw_until_it_is_content():
    with WithoutRandomWeights():
        layer, drawn = torch.nn.Linear(64, 64), torch.nn.init.trunc_normal_(torch.empty(256, 128), mean=5, a=4, b=6)
    assert not layer.weight.any() and drawn.min() >= 4


def test_frames_of_one_open_image_are_each_embedded():
    SCENES[0].save(file := io.BytesIO(), "TIFF", save_all=True, append_images=SCENES[1:5])
    encoder = tiny()
    (features,) = encoder.embed_all(ImageSequence.Iterator(Image.open(file)))
    np.testing.assert_allclose(features, reference(encoder)[:5], atol=1e-5)


def test_an_overflow_is_redone_in_fp32():
    encoder = tiny()
    encoder._runtimes[encoder.device] = lambda views: np.full((len(views), 24), np.inf, dtype=np.float32)
    np.testing.assert_allclose(encoder.embed([encoder.view(SCENES[0])]), reference(encoder)[:1], atol=1e-5)


class Cramped(torch.nn.Module):
    def __init__(self, room):
        super().__init__()
        self.room = room

    def forward(self, views):
        if len(views) > self.room:
            raise torch.OutOfMemoryError
        return views.flatten(1)


def test_the_batch_halves_until_it_fits():
    views = list(np.arange(45, dtype=np.uint8).reshape(45, 1, 1, 1))
    runtime = TorchRuntime(Cramped(5), torch.device("cpu"), half=False)
    assert runtime(views).ravel().tolist() == list(range(45)) and runtime.batch_size == 4
    with pytest.raises(CbmflowError, match="even one image"):
        TorchRuntime(Cramped(0), torch.device("cpu"), half=False)(views)


def test_a_large_jpeg_is_decoded_small_and_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    SCENES[0].resize((2000, 1200)).save(file := io.BytesIO(), "JPEG", exif=exif, quality=95)
    quick, full = tiny(jpeg_headroom=1.5), tiny()
    assert (quick.open(file.getvalue()).size, full.open(file.getvalue()).size) == ((150, 250), (1200, 2000))
    assert abs(quick.view(file.getvalue()).astype(int) - full.view(file.getvalue())).mean() < 2


@pytest.mark.cuda
def test_cuda_runs_in_half_precision_compiled_or_not():
    encoder = tiny(device="cuda", precision="fp16")
    encoder.runtime().batch_size = 16
    exact = reference(encoder)
    np.testing.assert_allclose(embed(tiny(device="cuda")), exact, atol=1e-5)
    assert 1e-5 < abs(embed(encoder) - exact).max() < 1e-2
    encoder.expect(image.COMPILE_FROM_IMAGES)
    assert abs(embed(encoder) - exact).max() < 1e-2
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


class Greedy(torch.nn.Module):
    def forward(self, x):
        torch.empty(len(x), torch.cuda.mem_get_info()[1] // 10, dtype=torch.uint8, device=x.device)
        return x


@pytest.mark.cuda
def test_the_batch_shrinks_when_the_gpu_runs_out_of_memory():
    encoder = tiny(Greedy(), device="cuda")
    np.testing.assert_allclose(embed(encoder), reference(tiny()), atol=1e-4)
    assert encoder.runtime().batch_size < 10
    torch.cuda.empty_cache()
