from dataclasses import replace

import numpy as np
import open_clip
import pytest
import timm
import torch
from conftest import CLIP

from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.encoders.image import Encoder
from cbmflow.encoders.spec import resolve
from cbmflow.encoders.text import clip_embeddings, sentence_embeddings
from cbmflow.errors import UserError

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
