"""Scores, and the test of each name."""

import json
from dataclasses import replace

import numpy as np
import pytest
from conftest import CLIP
from scripted_llm import completion

from cbmflow.audit.checks import names as name_check
from cbmflow.concepts import domain, evidence, filters, scoring, wording
from cbmflow.concepts.llm.questions import Reply, parse, questions
from cbmflow.concepts.pool import Concept, Pool, joined
from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.encoders.image import embed_a_few
from cbmflow.encoders.spec import resolve
from cbmflow.encoders.text import clip_embeddings, unit
from cbmflow.errors import UserError
from cbmflow.method.bottleneck import Bottleneck
from cbmflow.params import FilterParams

LABELS = np.arange(300) % 2
RNG = np.random.default_rng(0)
THINGS = RNG.normal(size=(300, 6)) + np.outer(2 * LABELS - 1, [1, 0, 0, 0, 0, 0])


def examined(names, first, second, proposals=None, rivals=(), phrases=None, grey=False, class_texts=None, prominence=3):
    """Each teacher's score for a concept is one of the THINGS, by its number."""
    images = THINGS, THINGS + 0.3 * np.random.default_rng(1).normal(size=THINGS.shape)
    pairs = np.array(rivals, int).reshape(-1, 2)
    readings = (
        evidence.Reading(
            seen, scoring.Scoring(np.eye(6)[columns], np.eye(6)[columns] if phrases is None else phrases, pairs)
        )
        for seen, columns in zip(images, (first, second), strict=True)
    )
    proposals = proposals or [evidence.Proposal([], True)] * len(first)
    test, _, doubts = evidence.examine(
        names, proposals, *readings, np.zeros((300, len(first))) + prominence, LABELS, class_texts, grey
    )
    return test, {names[j]: doubt.sign for j, doubt in doubts.items()}


def test_a_name_fails_if_the_second_teacher_sees_it_elsewhere():
    test, doubts = examined(["a hat", "a bag", "a fish"], [0, 1, 2], [0, 1, 3])
    assert doubts == {"a fish": "teachers"} and test.understood


def test_a_teacher_that_does_not_understand_the_images_must_clear_a_higher_bar():
    lost, _ = examined(list("abcde"), [0, 1, 2, 3, 4], [0, 2, 3, 4, 5])
    at_chance, _ = examined(["a"], [0], [0], class_texts=np.eye(6)[[4, 5]])
    skilled, _ = examined(["a"], [0], [0], class_texts=np.array([-np.eye(6)[0], np.eye(6)[0]]))
    assert not lost.understood and not at_chance.understood and skilled.understood
    assert lost.least_support == at_chance.least_support > skilled.least_support


def test_a_name_fails_if_even_its_best_images_do_not_suit_it():
    assert examined(["a hat", "a pond"], [1, 2], [1, 2], prominence=[2, 0.5])[1] == {"a pond": "absent"}
    unrelated = np.array([[1.0, 0], [-1, 0]])
    assert evidence.prominence(np.array([[0.5, 1]]), np.eye(2), unrelated).tolist() == [[1, 2]]


def test_the_audit_says_when_the_teacher_does_not_understand_and_when_a_pinned_name_failed():
    arrays = {"centre": np.zeros(2), "projection": np.eye(2), "coef": np.eye(2), "intercept": np.zeros(2)}
    model = Bottleneck(["a", "b"], ["a fish", "pattern 1"], arrays, True, ["unsupported", "unnamed"])
    fish = filters.Fate("a fish", ["pinned"], [], True, None, 0.9, None, None, "unsupported", 0.1, "a doubt")
    filtered = filters.FilteredConcepts(concepts=[fish], test=filters.NameTest(600, 0.7, understood=False))
    pinned, lost, unnamed = name_check.findings(
        model, filtered, {"confirmed": 0, "supported": 0, "unsupported": 0.3, "unnamed": 0.7}
    )
    assert (pinned.kind, pinned.severity) == (lost.kind, lost.severity) == ("unverified_concepts", "warning")
    assert "30%" in pinned.message and "'a fish'" in pinned.message and "70%" in unnamed.message
    assert "does not understand" in lost.message and "teacher.model" in lost.next_step


def test_opposites_that_rise_together_both_fail():
    names = ["high contrast", "low contrast", "a long scratch", "a deep scratch"]
    doubts = examined(names, [1, 1, 2, 2], [1, 1, 2, 2], rivals=[(0, 1), (1, 0), (2, 3), (3, 2)])[1]
    assert doubts == {"high contrast": "opposite", "low contrast": "opposite"}


def test_a_concept_must_be_higher_in_a_class_that_it_was_proposed_for():
    proposals = [evidence.Proposal(classes, False) for classes in ([0], [1], [0, 1])]
    assert examined(list("abc"), [0, 0, 0], [0, 0, 0], proposals)[1] == {"a": "class"}


def test_a_name_fails_if_an_alternative_suits_its_own_best_images_better():
    phrases = np.outer([1, 2], np.eye(6)[1])

    def doubts(rival, is_own):
        return examined(["a green arrow", rival], [1], [1], [evidence.Proposal([], is_own)], [(0, 1)], phrases)[1]

    assert doubts("blue arrow", True) == doubts("a bent arrow", False) == {"a green arrow": "alternative"}
    assert not doubts("a bent arrow", True)


def test_grey_images_support_no_hue():
    assert examined(["red rust", "a black spot"], [1, 2], [1, 2], grey=True)[1] == {"red rust": "colour"}
    scene = draw_scene(SIGNS["stop sign"], np.random.default_rng(0))
    assert evidence.is_grey(scene.convert("L").convert("RGB")) and not evidence.is_grey(scene)


@pytest.mark.parametrize(
    ("one", "other", "opposed"),
    [
        ("a vertical line", "a horizontal line", True),
        ("a gray wing", "a brown wing", True),
        ("an even surface", "an uneven surface", True),
        ("no scratches", "scratches", True),
        ("a gray wing", "grey wings", False),
        ("a round shape", "a circular shape", False),
        ("a car", "an automobile", False),
    ],
)
def test_opposites_are_no_duplicates(one, other, opposed):
    assert wording.are_opposites(one, other) == wording.are_opposites(other, one) == opposed
    assert len(filters.like_another([one, other], np.array([[1, 0.97], [0.97, 1]]), 0.9)) == (not opposed)


def test_a_persons_list_loses_nothing_to_length_or_to_a_word_that_they_chose():
    long = "brown spots with concentric rings"
    assert not filters.by_wording([Concept(long, ["file"])], ["leaf"], FilterParams())
    assert filters.by_wording([Concept(long, ["markings"])], ["leaf"], FilterParams())[long].filter == "length"
    names, alike = ["a coat", "a jacket", "jackets"], np.pad(np.full((3, 3), 0.95), (0, 1))
    assert len(filters.by_meaning(names, ["suit"], alike, FilterParams(), own=names)) == 1
    assert len(filters.by_meaning(names, ["suit"], alike, FilterParams())) == 2


def test_an_llms_phrase_may_not_hold_the_word_that_makes_its_class():
    pool = [Concept(text, ["shapes"], ["stop sign"]) for text in ("a stop line", "a red sign")]
    assert list(filters.by_wording(pool, ["stop sign"], FilterParams())) == ["a stop line"]
    spots = [Concept("brown leaf spots", ["markings"], ["leaf mold"])]
    assert not filters.by_wording(spots, ["leaf mold", "healthy leaf"], FilterParams())


def test_a_name_that_only_one_of_many_classes_has_is_not_taken_for_absent():
    labels = np.arange(1000) % 100
    images = np.random.default_rng(0).normal(size=(1000, 2)) * 0.1 + np.outer(labels == 7, [1, 0])
    reading = evidence.Reading(images, scoring.alone(np.eye(2)[:1]))
    prominence = 3.0 * (labels == 7)[:, None]
    assert not evidence.examine(
        ["a red beak"], [evidence.Proposal([7], False)], reading, reading, prominence, labels, None, False
    )[2]


def test_a_persons_concept_may_not_be_named_like_a_pattern():
    with pytest.raises(UserError, match="how patterns are named"):
        joined([Pool(source="file", concepts=[Concept("Pattern 3", ["file"])])], ["a"])
    proposed = Pool(source="llm", concepts=[Concept("pattern 3", ["shapes"]), Concept("a fin", ["shapes"])])
    assert [concept.concept for concept in joined([proposed], ["a"]).concepts] == ["a fin"]


def test_alternatives_come_from_the_source_the_pool_and_the_words():
    found = wording.alternatives({"a red wing": ["a bare back"], "a patterned wing": [], "a hat": []})
    assert {"blue wing", "bare back", "a patterned wing"} <= set(found["a red wing"]) and found["a hat"] == []
    assert wording.reworded("a white throat") == "throat that is white"
    for phrase in ("an exclamation mark", "brown spots with rings", "red", "a"):
        assert wording.reworded(phrase) == phrase


def test_a_score_leaves_out_what_all_phrases_share():
    vectors = {"a": [9, 1, 0], "b": [9, 0, 1], "something": [9, 0, 0]}
    found = scoring.scoring({"a": [], "b": []}, lambda phrases: np.array([vectors[p] for p in phrases], float))
    np.testing.assert_allclose(found.directions, [[0, 0.8, -0.2], [0, -0.2, 0.8]], atol=1e-12)


def test_a_reply_gives_what_can_be_seen_with_its_alternatives():
    text = (
        "white petals (not pink petals, not red petals), a large, round center (instead of a small one), no thorns "
        '(not thorns), a "T" shape (not other shapes), a stem (green), a bu'
    )
    assert parse(Reply(text, cut_off=True)) == {
        "white petals": ["pink petals", "red petals"],
        "a large round center": ["a small one"],
        'a "t" shape': [],
        "a stem": [],
    }
    assert list(parse(Reply("whiskers, pointed ears (not round ears), brown, a long tail (not a short tail)"))) == [
        "whiskers",
        "pointed ears",
        "brown",
        "a long tail",
    ]


def test_the_llm_is_told_the_other_classes_and_the_domain_but_an_update_keeps_its_answers():
    asked = questions(["inclusion", "crazing", "rolled-in_scale"], 1, None, 0, "metal surfaces")[0]
    assert all(part in asked.messages()[-1]["content"] for part in ('"crazing"', '"rolled-in scale"', "metal surfaces"))
    assert asked.key("m") == questions(["inclusion", "patches"], 1, None, 0)[0].key("m")
    assert asked.key("m") != replace(asked, domain="steel").key("m")


def test_the_domain_is_worked_out_from_the_images(loaded_once):
    clip, rng = resolve(CLIP, "teacher.model"), np.random.default_rng(0)
    prompts = clip_embeddings(clip, domain.PROMPTS)
    scenes = [draw_scene(sign, rng) for sign in SIGNS.values()]
    assert domain.likeliest(unit(embed_a_few(clip, scenes)), prompts) == "road signs"
    assert domain.likeliest(prompts[:10], prompts) is None


def test_a_server_is_sent_nothing_that_comes_from_the_images(trained, llm_server):
    llm_server.script = lambda _: completion("a blue circle (not a red circle), a yellow diamond")
    assert trained.run(concepts__file="null")["domain"] == "road signs"
    assert "road signs" not in json.dumps(llm_server.requests)
    assert all(label in question for label in SIGNS for question in llm_server.questions)
    (blue,) = [row for row in trained.read("concepts/raw.json")["concepts"] if row["concept"] == "a blue circle"]
    assert blue["alternatives"] == ["a red circle"]
