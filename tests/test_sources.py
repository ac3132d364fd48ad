"""ConceptNet's dump, and the paper's concept files."""

import gzip
import json

import needs
import pytest

from cbmflow.concepts.pool import merged
from cbmflow.concepts.sources import conceptnet
from cbmflow.concepts.sources.file import read_file
from cbmflow.errors import UserError


def dump(*edges):
    rows = (f'/a/[/r/{r}/,/c/{a}/,/c/{b}/]\t/r/{r}\t/c/{a}\t/c/{b}\t{{"weight": 1.0}}\n' for a, r, b in edges)
    return "".join(rows).encode()


def test_conceptnet_gives_each_class_its_parts_places_and_kinds(tmp_path):
    data = dump(
        ("en/rose/n/wn/plant", "HasA", "en/sharp_thorn/n"),
        ("en/petal", "PartOf", "en/daisy"),
        ("en/daisy", "AtLocation", "en/café"),
        ("en/rose", "AtLocation", "en/café"),
        ("en/tea_rose", "IsA", "en/rose"),
        ("en/rose", "Antonym", "en/fell"),
        ("fr/rose", "IsA", "en/colour"),
        ("en/rose", "IsA", "fr/fleur"),
        ("en/rosemary", "IsA", "en/herb"),
    )
    (plain := tmp_path / "a.csv").write_bytes(data)
    (packed := tmp_path / "a.csv.gz").write_bytes(gzip.compress(data))
    for path in (plain, packed):
        conceptnet.check(path)
        found = {concept.concept: concept.classes for concept in conceptnet.related(path, ["Roses", "daisies", "x"])}
        assert found == {"café": ["Roses", "daisies"], "petal": ["daisies"], "sharp thorn": ["Roses"]}
    packed.write_bytes(packed.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"Cannot read concepts\.conceptnet"):
        conceptnet.related(packed, ["rose"])
    plain.write_text("a,b\n")
    with pytest.raises(UserError, match="holds no assertion"):
        conceptnet.check(plain)


def test_sources_are_pooled_in_a_run(trained, llm_server):
    (trained.root / "net.csv").write_bytes(dump(("en/stop_sign", "MadeOf", "en/sheet_metal")))
    trained.run(concepts__conceptnet="net.csv", concepts__with_llm="true")
    sources = {fate["concept"]: fate["sources"] for fate in trained("concepts")}
    assert sources["sheet metal"] == ["conceptnet"] and {"file", "colours"} <= set(sources["a red octagon"])


def test_json_lists_concepts_by_class(tmp_path):
    (tmp_path / "a.json").write_text('{"aquarium fish": ["fins", " "], "apple": ["a  stem"]}')
    (tmp_path / "b.json").write_text('{"ray": ["fins"]}')
    found = merged(read_file(tmp_path / "*.json"), ["aquarium_fish", "ray"])
    assert {c.concept: c.classes for c in found} == {"a stem": ["apple"], "fins": ["aquarium_fish", "ray"]}
    (tmp_path / "b.json").write_text('{"ray": "fins"}')
    with pytest.raises(UserError, match=r"b\.json is not JSON with a list for each class"):
        read_file(tmp_path / "*.json")


def test_the_papers_files_are_read_as_they_are():
    for path in needs.shared("concepts").iterdir():
        text = path.read_text()
        listed = (
            [c for some in json.loads(text).values() for c in some] if path.suffix == ".json" else text.splitlines()
        )
        assert {concept.concept for concept in read_file(path)} == {" ".join(c.split()) for c in listed} - {""}
