"""Embeddings of text: CLIP's, and the sentence embeddings that the similarity filters mix with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cbmflow import devices, hub
from cbmflow.encoders.image import load_clip
from cbmflow.encoders.spec import EncoderSpec, pin_tokenizer, text_config
from cbmflow.encoders.torch_modes import QuickLinearLayers

SENTENCE_MODEL = "sentence-transformers/all-mpnet-base-v2"
_BATCH = 32
_WORDS = 10_000


def unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def clip_tokenizer(spec: EncoderSpec) -> Any:
    """One from the hub, such as SigLIP's, is read at its pinned commit, and without the network once it is on disk."""
    from open_clip import tokenizer

    config = text_config(spec)
    options = {"context_length": config.get("context_length", 77), **config.get("tokenizer_kwargs", {})}
    if not (pin := spec.tokenizer or pin_tokenizer(spec)):
        return tokenizer.SimpleTokenizer(**options)
    folder = hub.tokenizer_folder(*pin.split("@"))
    options["trust_remote_code"] = False
    return tokenizer.HFTokenizer(str(folder), tokenizer_mode=config.get("tokenizer_mode"), **options)


@torch.inference_mode()
def clip_embeddings(spec: EncoderSpec, texts: Sequence[str]) -> np.ndarray:
    """Unit-length rows from the text tower of a teacher."""
    import open_clip

    tokens = clip_tokenizer(spec)(list(texts))
    clip = load_clip(spec)[0]
    if type(clip) is open_clip.CLIP and clip.attn_mask is not None and clip.text_pool_type == "argmax":
        # A causal tower is read at the end token, so the padding after it, most of the work, changes nothing.
        length = int(tokens.argmax(dim=1).max()) + 1
        tokens = tokens[:, :length]
        clip.positional_embedding = torch.nn.Parameter(clip.positional_embedding[:length])
        clip.attn_mask = clip.attn_mask[:length, :length]
    clip, tokens = clip.to(devices.best_device()), tokens.to(devices.best_device())
    with QuickLinearLayers():
        return unit(torch.cat([clip.encode_text(batch).cpu() for batch in tokens.split(_BATCH)]).numpy())


def similarity(reader: EncoderSpec, phrases: list[str]) -> np.ndarray:
    """How alike each two `phrases` are."""
    return mixed_similarity(sentence_embeddings(phrases), clip_embeddings(reader, phrases))


def vocabulary() -> list[str]:
    """Common English words: those of five letters or more that CLIP's tokenizer holds whole, commonest first."""
    from open_clip.tokenizer import SimpleTokenizer

    whole = (token.removesuffix("</w>") for token in SimpleTokenizer().encoder if token.endswith("</w>"))
    return [word for word in whole if len(word) >= 5 and word.isascii() and word.isalpha()][:_WORDS]


@torch.inference_mode()
def sentence_embeddings(texts: Sequence[str]) -> np.ndarray:
    """Unit-length rows: the mean over tokens, as that model was trained."""
    from transformers import AutoModel

    tokenizer = hub.tokenizer(SENTENCE_MODEL)
    network = hub.pretrained(AutoModel.from_pretrained, SENTENCE_MODEL, [hub.WEIGHTS]).to(devices.best_device())
    sums = []
    for start in range(0, len(texts), _BATCH):
        batch = tokenizer(list(texts[start : start + _BATCH]), padding=True, truncation=True, return_tensors="pt")
        batch = batch.to(network.device)
        with QuickLinearLayers():
            sums.append((network(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1).cpu())
    return unit(torch.cat(sums).numpy())


def mixed_similarity(sentences: np.ndarray, clips: np.ndarray) -> np.ndarray:
    """(sentence cosine + 3 CLIP cosine) / 4, for every pair of rows."""
    mixed = 3 * clips @ clips.T
    mixed += sentences @ sentences.T
    mixed /= 4  # in place, as it is the largest array of a run with many concepts
    return mixed
