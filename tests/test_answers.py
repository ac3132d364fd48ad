"""Which of the LLM's answers are stored, and which stored ones are used."""

import pytest
from scripted_llm import completion

from cbmflow.concepts.llm import remote
from cbmflow.concepts.llm.answers import Answers
from cbmflow.concepts.llm.questions import Reply, questions
from cbmflow.concepts.llm.remote import RemoteLlm
from cbmflow.errors import UserError
from cbmflow.files import json_bytes, write
from cbmflow.params import LlmParams
from cbmflow.stores.duckdb import Database
from cbmflow.stores.layout import RAW_CONCEPTS
from cbmflow.stores.workspace import Workspace

FIRST_DEFAULT, DEFAULT = remote.DEFAULT_MODELS[0], remote.DEFAULT_MODELS[-1]
THOUGHT = "Okay, a flower, wait, no, a plant"


@pytest.fixture
def workspace(tmp_path, llm_server):
    llm_server.intercept = lambda request: completion(f"said by {request['model']}")
    workspace = Workspace.at(tmp_path)
    workspace.private.mkdir()
    return workspace


def answers_of(workspace):
    return Answers(Database(workspace), workspace.root / RAW_CONCEPTS)


def pool(workspace, *classes, model=None):
    llm = RemoteLlm(LlmParams(model=model))
    return answers_of(workspace).pool(llm, questions(classes, 1, None, 0))


def names(raw):
    return {concept.concept: concept.classes for concept in raw.concepts}


def test_the_key_of_an_answer_stays_the_same():
    key = questions(["daisy"], 1, None, 0)[0].key("gpt-4.1-mini at api.openai.com/v1")
    assert key == "67c46ed2800f5c77e190fac4f7d575a54fe5d6a011ad0b5db6130639454266c7"


@pytest.mark.parametrize("clone", [False, True])
def test_answers_outlive_each_change_of_the_default(workspace, llm_server, monkeypatch, clone):
    defaults, classes = (*remote.DEFAULT_MODELS, "next"), []
    for count, default in enumerate(defaults, 1):
        monkeypatch.setattr(remote, "DEFAULT_MODELS", defaults[:count])
        if classes:
            llm_server.requests.clear()
            answers_of(workspace).ask_first(RemoteLlm(LlmParams()), questions(classes, 1, None, 0))
            assert json_bytes(pool(workspace, *classes)) == (workspace.root / RAW_CONCEPTS).read_bytes()
            assert not llm_server.requests
        classes.append(f"flower {count}")
        raw = pool(workspace, *classes)
        assert [request["model"] for request in llm_server.requests] == [default] * 3
        write(workspace.root / RAW_CONCEPTS, json_bytes(raw))
        if clone:
            workspace.store.unlink()
    assert names(raw) == {f"said by {model}": [label] for model, label in zip(defaults, classes, strict=True)}
    assert raw.source.partition(" at ")[0].split(", ") == sorted(defaults)


def test_a_named_model_is_asked_afresh(workspace):
    old = pool(workspace, "daisy", model=FIRST_DEFAULT)
    for model in ("other", DEFAULT):
        raw = pool(workspace, "daisy", model=model)
        assert list(names(raw)) == [f"said by {model}"] and raw.source.startswith(f"{model} at ")
    assert pool(workspace, "daisy") == old
    write(workspace.root / RAW_CONCEPTS, json_bytes(raw))
    assert pool(workspace, "daisy") == raw  # unsetting the name changes no concept


@pytest.mark.parametrize("model", [None, FIRST_DEFAULT])
def test_unfinished_answers_in_the_store_are_asked_again(workspace, llm_server, model):
    stored = [
        Reply("", cut_off=True),
        Reply(THOUGHT, cut_off=True),
        Reply(f"<think>{THOUGHT}", cut_off=True),
        Reply(f"{THOUGHT}</think>petals"),
        Reply("a stem, a le", cut_off=True),
        Reply("I cannot say."),
    ]
    key = RemoteLlm(LlmParams(model=FIRST_DEFAULT)).key
    keyed = {q.key(key): reply for q, reply in zip(questions(["daisy", "rose"], 1, None, 0), stored, strict=True)}
    for each, reply in keyed.items():
        Database(workspace).add_answer(each, reply)
    Database(workspace).load_answers()
    answers = [{"key": each, "question": "", "reply": reply} for each, reply in keyed.items()]
    write(workspace.root / RAW_CONCEPTS, json_bytes({"format": 1, "source": key, "concepts": [], "answers": answers}))
    for _ in range(2):
        raw = pool(workspace, "daisy", "rose", model=model)
        assert names(raw) == {f"said by {model or DEFAULT}": ["daisy"], "petals": ["rose"], "a stem": ["rose"]}
        assert len(llm_server.requests) == 3


def test_an_unfinished_answer_stays_open(workspace, llm_server):
    llm_server.intercept = lambda _: None
    llm_server.script = lambda question: completion("", "length") if "markings" in question else completion("petals")
    for _ in range(2):
        assert pool(workspace, "daisy").open_questions == 1
        assert len(Database(workspace).answers()) == 2
    llm_server.script = lambda _: completion("a plant")
    assert list(names(pool(workspace, "daisy"))) == ["a plant", "petals"]


@pytest.mark.parametrize("classes", [1, 100])
def test_a_model_that_never_finishes_is_given_up(workspace, llm_server, classes):
    llm_server.intercept = lambda _: completion(THOUGHT, "length")
    with pytest.raises(UserError, match="never got to an answer"):
        pool(workspace, *(f"flower {n}" for n in range(classes)))
    assert len(llm_server.requests) < 300
    assert not Database(workspace).answers() and not Database(workspace).pending_answers()


def test_a_run_keeps_its_concepts_until_the_new_default_is_named(trained, llm_server):
    before = trained.run(concepts__file="null", llm__model=FIRST_DEFAULT)
    llm_server.requests.clear()
    after = trained.run(llm__model="null")
    assert after["concept_version"] == before["concept_version"] and not llm_server.requests
    trained.run(llm__model=DEFAULT)
    assert {request["model"] for request in llm_server.requests} == {DEFAULT}
    assert trained.read(RAW_CONCEPTS)["source"].startswith(f"{DEFAULT} at ")
