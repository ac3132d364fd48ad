"""A model's thinking never becomes a concept, and it has the room to finish."""

from types import SimpleNamespace

import pytest
import torch
from scripted_llm import completion, failure

from cbmflow.concepts.llm import decoding
from cbmflow.concepts.llm.client import ask
from cbmflow.concepts.llm.questions import Reply, is_unfinished, parse, questions
from cbmflow.concepts.llm.remote import RemoteLlm
from cbmflow.params import LlmParams

ASKED = questions(["daisy", "rose"], 1, None, 0)
THOUGHT = "Okay, a flower, wait, no, a plant"
ANSWER, CONCEPTS = "white petals, a stem", ["white petals", "a stem"]
TAGS = [
    ("<think>\n", "\n</think>\n\n"),
    ("<THINKING>", "</THINKING>"),
    ("<thought>", "</thought>"),
    ("<reasoning>", "</reasoning><answer>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("\u25c1think\u25b7", "\u25c1/think\u25b7"),
    ("<|begin_of_thought|>", "<|end_of_thought|><|begin_of_solution|>"),
    ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("analysis", "assistantfinal"),
    ("<|channel>thought\n", "<channel|>"),
    ("Here is my thought process:\n", "\nHere is my response:\n"),
]


def concepts_of(reply):
    return list(parse(reply))


@pytest.mark.parametrize(("opening", "closing"), TAGS)
def test_tagged_thinking_is_left_out(opening, closing):
    for start in (opening, ""):
        assert concepts_of(Reply(start + THOUGHT + closing + ANSWER)) == CONCEPTS
        assert concepts_of(Reply(f"{start}{THOUGHT}{closing}{ANSWER}, a le", cut_off=True)) == CONCEPTS
        assert is_unfinished(Reply(start + THOUGHT + closing))
    for cut_off in (False, True):
        unclosed = Reply(f"{opening}Red, green, blue", cut_off)
        assert concepts_of(unclosed) == [] and is_unfinished(unclosed)


@pytest.mark.parametrize(
    "text",
    [
        f"{ANSWER}<think>{THOUGHT}</think>",
        f"{ANSWER}\n<think>{THOUGHT}",
        f"<think>{THOUGHT}</think>red, green</think>{ANSWER}",
        f"Okay, so the user wants parts. Hmm, petals, perhaps.\n\n{ANSWER}",
        "Okay, here you are:\n- white petals\n- a stem\nLet me know if you need more!",
    ],
)
def test_the_answer_is_found_wherever_the_thinking_is(text):
    assert concepts_of(Reply(text)) == CONCEPTS


@pytest.mark.parametrize(
    "text",
    [
        THOUGHT,
        "Daisies are small flowers. They have petals, a stem, leaves, and",
        "We are asked for colours, shapes, parts",
        "Thinking Process:\n\n1. **Analyze the request:** a list\n2. **Draft:** petals\n3. **Ref",
        "The flower in question is one of the most common of all wild plants, so, petals",
        "\u597d\u7684\u3002\u96cf\u83ca, \u82b1\u74e3, \u830e",
        "",
    ],
)
def test_thinking_that_is_cut_off_needs_no_tag(text):
    assert concepts_of(Reply(text, cut_off=True)) == [] and is_unfinished(Reply(text, cut_off=True))


def test_thinking_that_just_stops_needs_no_tag():
    assert is_unfinished(Reply("Okay, so the user wants parts. Wait, colours too, maybe"))


def test_a_list_is_not_taken_for_thinking():
    assert concepts_of(Reply("a long wait, a think tank, a user manual")) == [
        "a long wait",
        "a think tank",
        "a user manual",
    ]
    assert concepts_of(Reply("an I-beam, St. John's wort, a we", cut_off=True)) == ["an i-beam", "st. john's wort"]
    assert concepts_of(Reply("1. Petals: white. They are long.\n2. A st", cut_off=True)) == ["petals"]
    assert not is_unfinished(Reply("I'm sorry, I must decline."))


def concepts_from_server(asked=ASKED[:1]):
    return [concepts_of(reply) for _, reply in ask(RemoteLlm(LlmParams(concurrency=1)), asked)]


THINKING_PART = {"type": "thinking", "thinking": [{"type": "text", "text": THOUGHT}]}


@pytest.mark.parametrize(
    "response",
    [
        completion(ANSWER, reasoning_content=THOUGHT),
        completion(ANSWER, reasoning=THOUGHT),
        completion([THINKING_PART, {"type": "text", "text": "white petals, "}, {"type": "text", "text": "a stem"}]),
        completion([{"type": "reasoning", "text": THOUGHT}, {"text": THOUGHT, "thought": True}, ANSWER]),
    ],
)
def test_thinking_beside_the_answer_is_left_out(llm_server, response):
    llm_server.script = lambda _: response
    assert concepts_from_server() == [CONCEPTS]


@pytest.mark.parametrize(
    "cramped",
    [
        completion(THOUGHT, "length"),
        completion(f"<think>{THOUGHT}", "length"),
        completion(f"{THOUGHT}</think>white petals, a", "length"),
        completion("", "length"),
        completion(None, reasoning_content=THOUGHT),
        completion([THINKING_PART]),
        failure(400, "Could not finish the message because max_tokens or model output limit was reached."),
    ],
)
@pytest.mark.parametrize("tokens", [3000, 10000])
def test_a_thinking_model_gets_room_and_keeps_it(llm_server, cramped, tokens):
    llm_server.intercept = lambda request: cramped if request["max_tokens"] < tokens else completion(ANSWER)
    assert concepts_from_server(ASKED) == [CONCEPTS] * len(ASKED)
    assert len(llm_server.requests) <= len(ASKED) + 2


class Reciter:
    """A network that says the given tokens, and then the last one for ever."""

    device = "cpu"

    def __init__(self, tokens, vocabulary, end):
        self.tokens, self.vocabulary = tokens, vocabulary
        self.generation_config = SimpleNamespace(eos_token_id=[end])
        self.said = -1  # the prompt comes in two parts

    def __call__(self, input_ids, **_):
        logits = torch.zeros(len(input_ids), 1, self.vocabulary)
        logits[..., self.tokens[min(self.said, len(self.tokens) - 1)]] = 1
        self.said += 1
        return SimpleNamespace(logits=logits, cache=SimpleNamespace(layers=[], batch_select_indices=lambda _: None))


def embedded_reply(text, prompt_end=""):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(["<think>", "</think>", "<end>"], special_tokens=True)
    tokenizer.chat_template += prompt_end
    network = Reciter(tokenizer.encode(text), len(tokenizer), tokenizer.convert_tokens_to_ids("<end>"))
    ((_, reply),) = decoding.complete(network, tokenizer, ASKED[:1], top_k=1)
    return reply


def test_an_embedded_model_gets_room_to_think():
    long = "red, green, " * 60
    assert concepts_of(embedded_reply(f"<think>{long}</think>{ANSWER}<end>")) == CONCEPTS
    assert concepts_of(embedded_reply(f"{long}</think>{ANSWER}<end>", prompt_end="<think>\n")) == CONCEPTS
    assert is_unfinished(embedded_reply(long, prompt_end="<think>\n"))
    plain = embedded_reply(long, prompt_end="{% if enable_thinking is not false %}<think>{% endif %}")
    assert plain.cut_off and concepts_of(plain) == ["red", "green"] and len(plain.text) < len(long)
