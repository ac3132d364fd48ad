import json
from dataclasses import replace

import numpy as np
import open_clip
import pytest
import safetensors.torch
import timm
import torch
import transformers
from conftest import CLIP
from PIL import Image
from tokenizers import Tokenizer

from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.encoders.image import Encoder
from cbmflow.encoders.spec import resolve
from cbmflow.encoders.text import clip_embeddings, clip_tokenizer, sentence_embeddings
from cbmflow.errors import UserError
from cbmflow.params import SIGLIP

SIZES = [(224, 224), (300, 200), (97, 411)]
IMAGES = [
    draw_scene(sign, np.random.default_rng(0)).resize(size) for sign, size in zip(SIGNS.values(), SIZES, strict=False)
]


def assert_matches(name, forward, transform):
    with torch.no_grad():
        expected = forward(torch.stack([transform(image) for image in IMAGES])).numpy()
    encoder = Encoder(resolve(name, "backbone.model")).train()
    views = [encoder.view(image) for image in IMAGES]
    np.testing.assert_allclose(encoder.embed(views), expected, atol=1e-4)
    np.testing.assert_allclose(np.vstack([encoder.embed([view]) for view in views]), expected, atol=1e-4)


@pytest.mark.parametrize("architecture", ["ViT-B-32", "RN50"])
def test_embeddings_match_open_clip_in_any_batch(architecture):
    model, _, transform = open_clip.create_model_and_transforms(f"{architecture}-quickgelu", pretrained="openai")
    name = f"open_clip:{architecture}/openai"
    assert_matches(name, model.eval().encode_image, transform)

    texts = ["red", "a long green stem with thorns"]
    with torch.no_grad():
        expected = model.encode_text(open_clip.tokenize(texts), normalize=True)
    np.testing.assert_allclose(clip_embeddings(resolve(name, "teacher.model"), texts), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"])
def test_embeddings_match_timm_in_any_batch(name):
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    assert_matches(f"timm:{name}", model, timm.data.create_transform(**timm.data.resolve_model_data_config(model)))


def test_the_fingerprint_follows_what_decides_an_embedding():
    spec = resolve(CLIP, "backbone.model")
    assert resolve("open_clip:ViT-B-32-quickgelu/openai", "backbone.model").fingerprint == spec.fingerprint
    changes = [{}, {"sha256": "0"}, {"layer": "x"}, {"precision": "fp16"}, {"preprocess": {"size": 112}}]
    assert len({replace(spec, **change).fingerprint for change in changes}) == len(changes)


def test_other_weights_than_those_trained_with_are_refused():
    with pytest.raises(UserError, match="not the weights"):
        Encoder(replace(resolve(CLIP, "backbone.model"), sha256="0"))


def test_sentence_embeddings_follow_meaning_and_ignore_padding():
    car, automobile, petal = sentence_embeddings(["a car", "an automobile", "a long and very thin yellow petal"])
    assert car @ automobile > 0.7 > 0.4 > car @ petal
    np.testing.assert_allclose(sentence_embeddings(["a car"])[0], car, atol=1e-5)


def test_siglip_matches_its_own_tokenizer_under_either_name():
    named, from_hub = (resolve(name, "teacher.model") for name in (SIGLIP, "hf-hub:timm/ViT-B-16-SigLIP"))
    assert named.tokenizer == from_hub.tokenizer == f"timm/ViT-B-16-SigLIP@{named.revision}"
    reference = Tokenizer.from_file(str(named.weights().with_name("tokenizer.json")))
    reference.enable_padding(length=64, pad_id=1)
    tokens = torch.tensor([reference.encode("a red octagon").ids])
    assert clip_tokenizer(named)(["A red octagon!"]).tolist() == tokens.tolist()
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-16-SigLIP", pretrained="webli")
    with torch.no_grad():
        text, image = model.eval().encode_text(tokens, normalize=True), model.encode_image(transform(IMAGES[2])[None])
    np.testing.assert_allclose(clip_embeddings(from_hub, ["A red octagon!"]), text, atol=1e-5)
    encoder = Encoder(from_hub)
    np.testing.assert_allclose(encoder(encoder.normalise([encoder.view(IMAGES[2])])), image, atol=1e-4)


def test_a_hub_model_with_a_transformers_text_tower_loads_offline(tmp_path, monkeypatch):
    """As BiomedCLIP is built, but tiny, and with random weights."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "round", "nucleus"]
    vision = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16}
    text = {"hf_model_name": "lab/bert", "hf_tokenizer_name": "lab/bert", "context_length": 8}
    config = {
        "embed_dim": 8,
        "vision_cfg": vision,
        "text_cfg": text | {"hf_pooler_type": "cls_last_hidden_state_pooler"},
    }
    bert, clip = (tmp_path / f"models--lab--{name}" / "snapshots" / ("c" * 40) for name in ("bert", "clip"))
    for folder in (bert, clip):
        folder.mkdir(parents=True)
        (folder.parents[1] / "refs").mkdir()
        (folder.parents[1] / "refs" / "main").write_text(folder.name)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertConfig(vocab_size=len(words), **sizes).save_pretrained(bert)
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(clip)
    (clip / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    local = config["text_cfg"] | {"hf_model_name": str(bert), "hf_model_pretrained": False}
    model = open_clip.CustomTextCLIP(**config | {"text_cfg": local}).eval()
    safetensors.torch.save_model(model, clip / "open_clip_model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    spec = resolve("hf-hub:lab/clip", "teacher.model", "auto")
    with torch.no_grad():
        expected = model.encode_text(torch.tensor([[2, 5, 6, 3, 0, 0, 0, 0]]), normalize=True)
    np.testing.assert_allclose(clip_embeddings(spec, ["round nucleus"]), expected, atol=1e-5)
    assert Encoder(spec).view(IMAGES[2]).shape == (32, 32, 3)


@pytest.mark.parametrize("name", [CLIP, "timm:resnet18.a1_in1k"])
def test_a_whole_view_keeps_the_edges(name):
    image = Image.new("RGB", (100, 400), "white")
    image.paste("red", (0, 0, 100, 10))
    whole, crop = (Encoder(resolve(name, "backbone.model", view)) for view in ("whole", "crop"))
    assert whole.view(image)[0, 0].tolist() == [255, 0, 0] and crop.view(image).min() == 255
    assert whole.spec.fingerprint != crop.spec.fingerprint
