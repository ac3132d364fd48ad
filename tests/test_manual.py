import json
import re
import runpy
import shlex
import subprocess
import tarfile
from collections import Counter
from io import BytesIO

import needs
from click.testing import CliRunner
from conftest import CHECKOUT, CLIP, shell
from scripted_llm import completion

from cbmflow.cli import main

PAGES = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")]


def test_the_reference_pages_are_fresh():
    for path, text in runpy.run_path(str(CHECKOUT / "docs" / "generate.py"))["pages"]().items():
        assert path.read_text() == text, "run: make docs"


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (page, anchor)
        assert page.name == "README.md" or f"({page.relative_to(CHECKOUT)})" in (CHECKOUT / "README.md").read_text()


def test_tab_completes_commands_and_settings(tmp_path):
    needs.program("bash")
    (tmp_path / "script").write_text(CliRunner().invoke(main, ["completion", "bash"]).stdout)
    for typed, offered in (("cbmflow pre", "predict"), ("cbmflow run --set head.n", "head.nec=")):
        ask = (
            f"COMP_WORDS=({typed}); COMP_CWORD={typed.count(' ')}; _cbmflow_completion cbmflow; echo ${{COMPREPLY[@]}}"
        )
        assert shell("bash", "-c", f". ./script; {ask}", cwd=tmp_path).split() == [offered]


def some_flowers(per_class):
    out, taken = BytesIO(), Counter()
    with tarfile.open(needs.shared("flowers.tar")) as whole, tarfile.open(fileobj=out, mode="w:gz") as part:
        for member in whole:
            taken[folder := member.name.rpartition("/")[0]] += 1
            if taken[folder] <= per_class:
                part.addfile(
                    member.replace(name=member.name.replace("flowers", "flower_photos", 1)), whole.extractfile(member)
                )
    return out.getvalue()


def test_the_walkthrough(tmp_path, monkeypatch, prefect_env, loaded_once, llm_server, file_server, capsys):
    """Its commands as they stand, on fewer photos from a server here, with a scripted LLM and quicker settings."""
    needs.program("curl")
    file_server.content = some_flowers(12)
    llm_server.script = lambda _: completion("white petals, a yellow puff, thorns, cup-shaped blooms, a big seed head")
    shorter = f"audit: {{examples: 0, controls: false, lime_samples: 64}}\nbackbone: {{model: '{CLIP}'}}"
    (tmp_path / "params.yaml").write_text(f"{shorter}\nteacher: {{model: '{CLIP}', second: none}}")
    monkeypatch.chdir(tmp_path)
    text = re.sub(r"https://\S+(?=/flower_photos)", file_server.url, (CHECKOUT / "docs" / "walkthrough.md").read_text())
    said = {}
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, {})
        for line in block.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            if program == "cbmflow":
                result = CliRunner().invoke(main, [*words, "--json"], env=prefect_env, catch_exceptions=False)
                assert result.exit_code == 0, result.output
                said.setdefault(words[0], []).append(json.loads(result.stdout))
            else:
                subprocess.run(line, shell=True, check=True)
    before, after = said["run"]
    assert set(after["classes"]) - set(before["classes"]) == {"sunflowers"} and after["embedded"] == 0
    assert before["accuracy"] > 0.5 and said["audit"][0]["accuracy"] is None
    assert said["edit"][0]["version"] == 3 and len(said["history"][0]) == 3
    assert said["predict"][0][0]["label"] == "tulips" and "['tulips']" in capsys.readouterr().out
