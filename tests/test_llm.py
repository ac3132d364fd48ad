import copy
import inspect
import threading
import time
from itertools import combinations

import numpy as np
import pytest
import torch
from conftest import serving
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_llm import completion, failure

from cbmflow.concepts.llm import attention_cache, decoding, embedded, remote
from cbmflow.concepts.llm.client import ask, choose_llm, concepts_in
from cbmflow.concepts.llm.questions import Reply, parse, questions
from cbmflow.concepts.llm.remote import RemoteLlm
from cbmflow.concepts.names import words
from cbmflow.errors import CbmflowError, UserError
from cbmflow.params import LlmParams

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKED = questions(["daisy", "sea_lion"], 1, None, 0)


def answers(asked=ASKED[:1], **params):
    return [reply for _, reply in ask(RemoteLlm(LlmParams(**params)), asked)]


@pytest.mark.parametrize(
    ("reply", "concepts"),
    [
        (Reply("White petals, a stem; and a bee."), ["white petals", "a stem", "a bee"]),
        (Reply("Sure, here:\n1. **Petals**: white, long\n2) a stem\n\nHope it helps!"), ["petals", "a stem"]),
        (Reply("- 3 leaves\n- a ste", cut_off=True), ["3 leaves"]),
        (Reply("petals, a ste", cut_off=True), ["petals"]),
        (Reply("<think>hmm, well</think>petals"), ["petals"]),
        (Reply('["petals", "a stem"]'), ["petals", "a stem"]),
        (Reply("I'm sorry, but I can't help with that."), []),
        (Reply("ivy, icicles"), ["ivy", "icicles"]),
        (Reply(" \n"), []),
    ],
)
def test_replies_are_read(reply, concepts):
    assert list(parse(reply)) == concepts


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text(), st.booleans())
def test_any_reply_gives_clean_distinct_concepts(text, cut_off):
    concepts = parse(Reply(text, cut_off))
    assert len(set(concepts)) == len(concepts)
    assert all(concept and concept.isprintable() and concept == concept.strip() for concept in concepts)


def test_class_names_reach_the_llm_as_words():
    assert words("001.Black_footed_Albatross") == "Black footed Albatross"


def test_questions_are_asked_at_the_same_time(llm_server):
    together = threading.Barrier(len(ASKED), timeout=20)
    llm_server.script = lambda _: (together.wait(), completion("petals"))[1]
    assert answers(ASKED, retries=0) == [Reply("petals")] * len(ASKED)


def test_rate_limits_errors_and_time_outs_are_retried(llm_server):
    script = iter([failure(429), failure(500), None, completion("petals")])
    llm_server.script = lambda _: next(script) or (time.sleep(2), completion("too late"))[1]
    assert answers(timeout=1) == [Reply("petals")]


@pytest.mark.parametrize(
    "useless",
    [
        completion(""),
        completion(None),
        completion(None, refusal="No."),
        completion("I cannot help with that."),
        completion("pet", "length"),
        completion("petals", "content_filter"),
        failure(400, code="content_filter"),
        (200, {"choices": []}),
    ],
)
def test_a_useless_reply_gets_one_more_try(llm_server, useless):
    script = iter([useless, completion("a stem")])
    llm_server.script = lambda _: next(script)
    assert answers() == [Reply("a stem")]
    llm_server.script = lambda _: useless
    assert [parse(reply) for reply in answers()] == [{}]


@pytest.mark.parametrize(
    ("response", "kind", "message"),
    [
        (failure(404, "no such model"), UserError, "llm.model"),
        (failure(400, "no such model"), UserError, "no such model.*llm.model"),
        (failure(401, "Wrong: sk-test***7e2b"), UserError, "rejected the API key"),
        (failure(400, "API key not valid."), UserError, "rejected the API key"),
        (failure(403, "Invalid API key"), UserError, "rejected the API key"),
        (failure(403, "sk-test***7e2b lacks it", "model_not_found"), UserError, "denies access to the model 'gpt"),
        (failure(429, "See your plan.", "insufficient_quota"), UserError, "quota or credit is used up"),
        (failure(402), UserError, "quota or credit is used up"),
        (failure(400, "Your credit balance is too low."), UserError, "quota or credit is used up"),
        (failure(429, "Slow down, or see the billing page."), CbmflowError, "rate of requests.*llm.concurrency"),
        ((200, "<html>Welcome</html>"), UserError, "OPENAI_BASE_URL"),
        (failure(503, "down for sk-test-4f9a1c7e2b"), CbmflowError, r"2 tries.*down for \[key\]"),
    ],
)
def test_failures_name_the_fix(llm_server, response, kind, message):
    llm_server.script = lambda _: response
    with pytest.raises(CbmflowError, match=message) as caught:
        answers(retries=1)
    assert type(caught.value) is kind
    assert "7e2b" not in str(caught.value) and not caught.value.__context__


def test_a_missing_key_is_not_called_a_wrong_one(llm_server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(UserError, match="needs an API key"):
        answers()


def test_the_default_model_has_no_announced_end():
    from openai.types.shared import chat_model

    default = RemoteLlm(LlmParams()).model
    assert f'"{default}"' not in inspect.getsource(chat_model).partition("Deprecated values")[2]


def test_no_default_is_forgotten():
    """Stored answers are found by these names."""
    assert remote.DEFAULT_MODELS[:2] == ("gpt-4.1-mini", "gpt-6-luna")
    assert embedded.DEFAULT_MODELS[:1] == ("HuggingFaceTB/SmolLM2-1.7B-Instruct",)


OPTIONAL = {"max_tokens", "max_completion_tokens", "seed"}


@pytest.mark.parametrize("status", [400, 422])
@pytest.mark.parametrize("rejected", [set(some) for n in range(4) for some in combinations(sorted(OPTIONAL), n)])
def test_a_server_gets_each_parameter_that_it_accepts(llm_server, status, rejected):
    llm_server.intercept = lambda request: failure(status, "Invalid argument.") if rejected & set(request) else None
    asked = questions(["daisy", "rose"], 4, None, 0)
    assert all(map(parse, answers(asked, concurrency=8)))
    accepted = [set(request) & OPTIONAL for request in llm_server.requests if not rejected & set(request)]
    assert accepted == [OPTIONAL - rejected] * len(asked)
    assert len(llm_server.requests) - len(asked) <= 8 + 6  # each thread's first try, and one search


def test_a_server_that_takes_either_limit_but_not_both(llm_server):
    llm_server.intercept = lambda request: failure(400) if set(request) >= OPTIONAL - {"seed"} else None
    assert all(map(parse, answers(ASKED)))
    assert set(llm_server.requests[-1]) & OPTIONAL == {"max_completion_tokens", "seed"}


def test_an_endless_list_gets_no_more_room(llm_server):
    llm_server.script = lambda _: completion(", ".join(f"petal {n}" for n in range(999)), "length")
    assert 0 < len(parse(*answers())) <= 128
    assert [request["max_tokens"] for request in llm_server.requests] == [256]


@pytest.mark.parametrize("url", ["localhost:8000", "http://127.0.0.1:port/v1", "http://[::1/v1"])
def test_a_malformed_address_is_refused(monkeypatch, url):
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    with pytest.raises(UserError, match="not an address"):
        choose_llm(LlmParams())


@pytest.mark.long
def test_a_real_compatible_server_answers(monkeypatch, tmp_path):
    with serving("transformers", "serve", cwd=tmp_path, env={"HF_HUB_DISABLE_UPDATE_CHECK": "1"}) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        concepts = concepts_in(ask(choose_llm(LlmParams(model=SMALL, timeout=300, concurrency=1)), ASKED[2::3]))
    assert {label for concept in concepts for label in concept.classes} == {"daisy", "sea_lion"}


def test_the_cache_that_changes_in_place_holds_what_the_plain_one_does():
    from transformers.cache_utils import DynamicLayer

    plain, rng = DynamicLayer(), np.random.default_rng(0)
    plain.update(*torch.rand(2, 3, 2, 5, 4))
    ours = attention_cache.InPlaceLayer(copy.deepcopy(plain))
    for step in range(150):
        rows = list(range(len(plain.keys)))
        if step < 2:
            rows = sorted(rows * 2)
        elif step % 15 == 0:
            kept = sorted(rng.permutation(rows)[1:].tolist())
            rows = attention_cache.with_least_moves(kept)
            assert sorted(rows) == kept
        new = torch.rand(2, len(rows), 2, 1 + step % 2, 4)
        for layer in (plain, ours):
            layer.batch_select_indices(torch.tensor(rows))
        assert all(map(torch.equal, plain.update(*new), ours.update(*new)))


def test_the_embedded_decoder_agrees_with_generate():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    network = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    asked = ASKED[1:]
    replies = dict(decoding.complete(network, tokenizer, asked, top_k=1))
    for question in asked:
        prompt = tokenizer.apply_chat_template(question.messages(), add_generation_prompt=True, return_tensors="pt")
        tokens = network.generate(**prompt, do_sample=False, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :]
        expected = tokenizer.decode(tokens, skip_special_tokens=True)
        assert expected and replies[question].text.startswith(expected)
