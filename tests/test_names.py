"""data.names in the forms that data sets come with, and whether it fits the labels."""

import json

import pytest
from drawn import draw, inspected, refused, rows
from hypothesis import given, settings
from hypothesis import strategies as st

from cbmflow.data.intake import with_classes
from cbmflow.data.names import read_names
from cbmflow.data.readers.registry import list_data, list_incoming
from cbmflow.errors import UserError
from cbmflow.params import DataParams

NAMES = ["moss", "tree fern", "reed"]
FROM_0, FROM_1, CODES = ["0", "1", "2"], ["1", "2", "3"], ["n001", "n002", "n003"]
INDEX = json.dumps({str(k): [code, name] for k, (code, name) in enumerate(zip(CODES, NAMES, strict=True))})


@pytest.fixture
def named(tmp_path):
    def named(labels, name, text, **settings):
        draw(tmp_path, {name: text}, {f"data/{label}/{{1..3}}.png": b"" for label in labels})
        listing = list_data(tmp_path / "data", DataParams(**settings), read_names(tmp_path / name))
        by_label = {image.path.partition("/")[0]: image.label for image in listing.files}
        return [by_label[label] for label in labels]

    return named


@pytest.mark.parametrize(
    ("labels", "name", "text"),
    [
        (FROM_0, "n.txt", "moss\ntree fern\nreed\n"),
        (FROM_0, "n.txt", "# ours\nclasses\n\nmoss\ntree fern\nreed".encode("utf-16")),
        (FROM_0, "n.txt", "[\n'moss',\n'tree fern',\n'reed']"),
        (FROM_0, "n.csv", "name\nmoss\ntree fern\nreed"),
        (FROM_0, "n.csv", "Our plants\n2026\nname\nmoss\ntree fern\nreed"),
        (["000", "001", "002"], "n.txt", "moss\ntree fern\nreed"),
        (["0.0", "1.0", "2.0"], "n.csv", "0,moss\n1,tree fern\n2,reed"),
        (FROM_1, "n.txt", "001 moss\n002 tree fern\n003 reed"),
        (FROM_1, "n.txt", "Our classes\n1. moss\n2. tree fern\n3. reed\n4. spare"),
        (FROM_0, "n.txt", "moss 0\ntree fern 1\nreed 2"),
        (FROM_0, "n.csv", "moss,0\nreed,2\ntree fern,1"),
        (FROM_0, "n.json", '{"moss": 0, "tree fern": 1, "reed": 2}'),
        (FROM_0, "n.json", '{"moss": "0", "tree fern": "1", "reed": "2"}'),
        (FROM_0, "n.json", '{"id2label": {"0": "moss", "1": "tree fern", "2": "reed"}, "size": 3}'),
        (FROM_0, "n.json", INDEX),
        (CODES, "n.json", INDEX),
        (CODES, "n.txt", "n001 1 moss\nn002 2 tree fern\nn003 3 reed"),
        (FROM_1, "n.txt", "n001 1 moss\nn002 2 tree fern\nn003 3 reed"),
        (CODES, "n.csv", "n001,1,moss\nn002,2,tree fern\nn003,3,reed"),
        (CODES, "n.txt", "n000\tspare\nn001\tmoss\nn002\ttree fern\nn003\treed"),
        (["a", "b", "c"], "n.txt", "a moss\nb tree fern\nc reed"),
        (["0", "4", "7"], "n.json", '["moss", "b", "c", "d", "tree fern", "f", "g", "reed"]'),
        (NAMES, "n.txt", "moss\ntree fern\nreed"),
        (["-1", "0", "1"], "n.csv", "-1,moss\n0,tree fern\n1,reed"),
    ],
    ids=range(24),
)
def test_the_usual_forms(named, labels, name, text):
    assert named(labels, name, text) == NAMES


@pytest.mark.parametrize(
    "names",
    [["tree fern", "club moss"], ["tench, Tinca tinca", "carp"], ["Boeing 747", "Airbus 320"], ["grade 1", "grade 2"]],
)
def test_a_name_on_a_line_of_its_own_stays_whole(named, names):
    assert named(["0", "1"], "n.txt", "\n".join(names)) == names


@pytest.mark.parametrize(
    ("labels", "text", "message"),
    [
        (FROM_1, "moss\ntree fern\nreed", r"no name for '3', and these go unused: '0: moss'(?s:.*)names_start=1"),
        (FROM_0, "1 moss\n2 tree fern\n3 reed", r"no name for '0'(?s:.*)names_start=0"),
        (FROM_0, "0 moss\n1 tree fern", "no name for '2'"),
        (FROM_0, "Our plants\nmoss\ntree fern\nreed", "4 names for 3 labels"),
        (FROM_1, "background\nmoss\ntree fern\nreed", "4 names for 3 labels"),
        (CODES, "moss\ntree fern\nreed", "no name for 'n001', 'n002' and 'n003'"),
        (["cat", "dog"], "n001 moss\nn002 reed", "no name for 'cat' and 'dog'"),
        (["cat", "dog"], "cat: Felis\ndgo: Canis", "no name for 'dog', and these go unused: 'dgo: Canis'"),
    ],
)
def test_names_that_do_not_fit_stop_a_run(named, labels, text, message):
    with pytest.raises(UserError, match=message):
        named(labels, "n.txt", text)


@pytest.mark.usefixtures("in_an_empty_folder")
def test_names_may_count_from_one_also_in_an_audit(tmp_path):
    table = rows("path,label", "{n}.png,{label}", range(10), "1223331123")
    draw(tmp_path, "data/{0..9}.png", {"data/t.csv": table, "n.json": json.dumps(NAMES)})
    _, (then,) = refused("data/t.csv", "names=n.json")
    assert then["classes"] == {"moss": 3, "reed": 4, "tree fern": 3}
    assert not any("would stop" in note for note in then["notes"])
    assert any("would stop" in note for note in inspected("data/t.csv")["notes"])
    names = read_names(tmp_path / "n.json").giving(NAMES, 1)
    images, _ = with_classes(list_incoming(tmp_path / "data/t.csv", DataParams()), NAMES, names)
    assert [image.label for image in images[:4]] == ["moss", "tree fern", "tree fern", "reed"]


PHRASES = st.lists(st.text("bdfgé", min_size=1, max_size=4), min_size=1, max_size=3).map(" ".join)
LINES = ["{name}", "{k} {name}", "{k:03}\t{name}", "{k}: '{name}',", "{name} {k}", "n{k:08} {k} {name}"]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(PHRASES, min_size=2, max_size=6, unique=True), st.sampled_from(LINES))
def test_each_label_gets_its_own_name_in_any_form(tmp_path_factory, names, line):
    path = tmp_path_factory.getbasetemp() / "names.txt"
    path.write_text("\n".join(line.format(k=k, name=name) for k, name in enumerate(names)))
    fitted, unnamed = read_names(path).fitted([str(k) for k in range(len(names))], None)
    assert not unnamed and [fitted[label] for label in sorted(fitted, key=int)] == names
