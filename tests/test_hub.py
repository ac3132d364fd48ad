"""Each way that a download can fail, on each path that downloads."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import needs
import pytest
import scripted_hub
import torch
from scripted_hub import ScriptedHub

from cbmflow.errors import CbmflowError, FullDisk

TOKEN = "hf_test5d1c09be"
FILES = [
    ("backbone", "model.safetensors"),
    ("teacher", "model.safetensors"),
    ("teacher's tokenizer", "tokenizer.json"),
    ("sentences", "tokenizer.json"),
    ("sentences", "model.safetensors"),
    ("llm", "tokenizer.json"),
    ("llm", "chat_template.jinja"),
    ("llm", "model.safetensors"),
    ("hf", "preprocessor_config.json"),
    ("hf", "model.safetensors"),
]
PATHS = list(dict(FILES))
FAULTS = {
    "it is gated. Accept its terms": (403, {"X-Error-Code": "GatedRepo"}),
    "rejected the token": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
    "no such model. Check the name": (404, {"X-Error-Code": "RepoNotFound"}),
    "denies access": (403, {"X-Error-Message": f"{TOKEN} may not"}),
    "quota .* is used up": (402, {"X-Error-Code": "EgressLimitReached"}),
    "limiting the rate": (429, {}),
    "server error": (503, {}),
    "did not answer like the hub": (200, {}),
    "cannot reach 127.0.0.1": "hang up",
    "broke off": "cut",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One tiny network with random weights, and the files that make it any kind of model."""
    import transformers

    folder = tmp_path_factory.mktemp("repository")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.ViTImageProcessor().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def client_and_server(folder, tmp_path_factory):
    with ScriptedHub(folder) as server:
        settings = server.url, str(tmp_path_factory.mktemp("home")), TOKEN
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), scripted_hub.use, settings) as client:
            yield client, server


@pytest.fixture
def hub(client_and_server, tmp_path):
    client, server = client_and_server
    server.fault, server.faulty = None, ""

    def load(what, cache="cache", **conditions):
        return client.submit(scripted_hub.load, what, tmp_path / cache, **conditions).result()

    server.load = load
    return server


@pytest.mark.parametrize("what", PATHS)
def test_each_fault_is_named(hub, what):
    for number, (message, fault) in enumerate(FAULTS.items()):
        hub.fault = fault
        with pytest.raises(CbmflowError, match=message) as caught:
            hub.load(what, f"cache-{number}")
        assert TOKEN not in str(caught.value) and ("Check the name" in str(caught.value)) == ("no such" in message)


@pytest.mark.parametrize("what", PATHS)
def test_offline_mode_and_a_full_disk_are_named(hub, what):
    with pytest.raises(CbmflowError, match="HF_HUB_OFFLINE is set"):
        hub.load(what, offline=True)
    needs.file(Path("/dev/full"))
    with pytest.raises(FullDisk, match=r"the disk of .*cache is full"):
        hub.load(what, full_disk=True)


@pytest.mark.parametrize(("what", "file"), FILES)
def test_a_fault_midway_is_named_and_leaves_no_half_model(hub, what, file):
    expected = hub.load(what, "whole")
    hub.faulty = file
    for message in ("broke off", "it is gated. Accept its terms", "limiting the rate", "cannot reach 127.0.0.1"):
        hub.fault = FAULTS[message]
        with pytest.raises(CbmflowError, match=message):
            hub.load(what)
    hub.fault = None
    assert hub.load(what) == expected


@pytest.mark.parametrize("what", [path for path in PATHS if path != "teacher's tokenizer"])
def test_what_is_on_disk_is_used_without_asking(hub, what):
    expected = hub.load(what)
    hub.requests.clear()
    assert hub.load(what) == expected and not hub.requests


def test_a_mirrors_plain_404_only_means_that_a_file_is_missing(hub):
    hub.fault, hub.faulty = (404, {}), "chat_template.jinja"
    assert hub.load("sentences")
    with pytest.raises(CbmflowError, match="cannot chat"):
        hub.load("llm")
