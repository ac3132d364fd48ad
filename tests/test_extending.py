"""The examples of docs/extending.md, put where that page says, in one run."""

import ast
import json
import re
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest
from conftest import CHECKOUT
from jinja2 import ChoiceLoader, DictLoader
from PIL import Image

from cbmflow import params
from cbmflow.report import pages

BLOCKS = re.findall(r"```\w+\n(?:#|<!--) (\S+).*?\n(.*?)```", (CHECKOUT / "docs/extending.md").read_text(), re.DOTALL)


@pytest.fixture
def extended(monkeypatch):
    for path, text in BLOCKS:
        name = "cbmflow." + path.removesuffix(".py").replace("/", ".")
        if path.endswith(".html"):
            added = DictLoader({path.removeprefix("report/templates/"): text})
            monkeypatch.setattr(pages._templates, "loader", ChoiceLoader([added, pages._templates.loader]))
        elif path.endswith("registry.py"):
            registry = import_module(name)
            (listed,) = {"CHECKS", "SOURCES", "READERS"} & vars(registry).keys()
            monkeypatch.setattr(registry, listed, [*ast.literal_eval(text), *getattr(registry, listed)])
        elif path == "params.py":
            fields = "".join(f"    {line}" for line in text.splitlines(keepends=True))
            exec(f"class ConceptParams(ConceptParams):\n{fields}", changed := dict(vars(params)))
            exec("class Params(Params):\n    concepts: ConceptParams = ConceptParams()", changed)
            monkeypatch.setattr(params, "Params", changed["Params"])
        else:
            monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
            exec(text, vars(module))


@pytest.mark.usefixtures("first", "extended")
def test_a_check_a_source_and_a_reader_are_each_a_module_and_a_line(trained):
    for n in range(4):
        Image.effect_noise((64, 64), 40).point(lambda level: level // 16).save(
            trained.photos / f"stop sign/dark{n}.jpg"
        )
    images = sorted(path.relative_to(trained.photos) for path in trained.photos.glob("*/*.jpg"))
    listed = trained.photos / "photos.jsonl"
    listed.write_text("".join(json.dumps({"file": str(path), "label": path.parent.name}) + "\n" for path in images))

    result = trained("run", listed, "--set=concepts.colours=true")
    assert result["embedded"] == result["metrics"]["dark_images"] == 4
    assert "4 images are very dark." in [finding["message"] for finding in result["findings"]]
    assert trained.read("reports/v2/audit.json")["dark_images"][0].startswith("stop sign/dark")
    page = Path(result["report"]).read_text()
    assert 'href="#dark_images"' in page and "<h3>Dark images</h3>" in page and "stop sign/dark3.jpg" in page
    assert sum(fate["sources"] == ["colours"] for fate in trained("concepts")) == 6
    assert trained.read("concepts/raw.json")["source"] == "colours, file"
    assert trained("audit", listed, "--model", "2")["labelled"] == 54

    listed.write_text("{")
    assert "Write each line" in trained.refusal("run")
