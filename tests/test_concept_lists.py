"""Row numbers, titles and headings never become concepts, and concepts are not taken for them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbmflow.concepts.sources.file import read_file

CONCEPTS = ["a stem", "thorns", "white petals", "yellow pollen"]
PLAIN = "\n".join(CONCEPTS)


def read(path, text):
    path.write_text(text)
    return [concept.concept for concept in read_file(path)]


@pytest.mark.parametrize("name", ["list.txt", "list.csv"])
@pytest.mark.parametrize(
    "text",
    [
        f"Flower vocabulary (draft 3)\n{PLAIN}",
        f"flower vocabulary\n{PLAIN}",
        f"What to look for in a garden\n{PLAIN}",
        f"Flowers\n\n{PLAIN}",
        f"flowers\n-------\n{PLAIN}",
        f"Flower list\nBy Ann\n\n{PLAIN}",
        f"attribute\n{PLAIN}",
        "1 a stem\n2 thorns\n3 white petals\n4 yellow pollen",
        "garden\n0\ta stem\n1\tthorns\n2\twhite petals\n3\tyellow pollen",
        "stems\n1: a stem\n2: thorns\nBlooms\n1: white petals\n2: yellow pollen",
        "1,a stem\n2,thorns\n3,white petals\n4,yellow pollen",
        "stems\n- a stem\n- thorns\n\nblooms\n- white petals\n- yellow pollen",
        "Green parts\na stem\nthorns\n\nThe bloom itself\nwhite petals\nyellow pollen",
        "Stems\na stem\nthorns\nBlooms\nwhite petals\nyellow pollen",
        "Our concepts\n\nStems\na stem\nthorns\n\nBlooms\nwhite petals\nyellow pollen",
        "a stem\nthorns\n\nBlooms\nwhite petals\nyellow pollen",
        "a stem\nthorns\nBlooms:\nwhite petals\nyellow pollen",
        "STEMS\na stem\nthorns\nBLOOMS\nwhite petals\nyellow pollen",
        "[stems]\na stem\nthorns\n**blooms**\nwhite petals\n== more ==\nyellow pollen",
    ],
    ids=range(19),
)
def test_only_the_concepts_are_read(tmp_path, name, text):
    assert read(tmp_path / name, text) == CONCEPTS


@pytest.mark.parametrize(
    "text",
    [
        "2 wings\n4 legs\n6 legs\n8 eyes",
        "2 wheels\n3 wheels\n4 wheels",
        "1 horn\nfur\nhooves\na tail",
        "White petals\nThorns\nA stem",
        "White petals\n\nThorns\n\nYellow pollen",
        "A red roof\nbricks\na door\nwindows",
        "bricks\nAmerican flag\nDNA\na door\n\nwindows",
        "a shopping list\na pen\npaper",
        "thorns\na stem\n-----\npetals",
    ],
    ids=range(9),
)
def test_concepts_that_only_look_like_them_are_kept(tmp_path, text):
    assert read(tmp_path / "list.txt", text) == sorted(filter(None, text.replace("-----", "").split("\n")))


def test_a_flat_json_list(tmp_path):
    assert read(tmp_path / "list.json", '["thorns", "a stem"]') == ["a stem", "thorns"]


PHRASES = st.lists(st.text("bdfgé", min_size=1, max_size=4), min_size=1, max_size=3).map(" ".join)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(PHRASES, min_size=2, max_size=6, unique=True),
    st.sampled_from(["", "Plant vocabulary\n", "Plants\n\n", "# plants\n", "plants:\n"]),
    st.sampled_from(["", "- ", "{} ", "{}. ", "{}\t", "({}) "]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_any_title_and_numbering_leave_the_same_concepts(tmp_path_factory, concepts, title, marker, end):
    text = title + "".join(marker.format(number) + concept + end for number, concept in enumerate(concepts, 1))
    assert read(tmp_path_factory.getbasetemp() / "list.txt", text) == sorted(concepts)
