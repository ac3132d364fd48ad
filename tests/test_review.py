"""Answers through the whole pipeline: from a table, from a judge, and from the review page in Chromium."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import duckdb
import httpx
import numpy as np
import pytest
from browser import chromium, cut_off, smallest_text
from conftest import Cli, background, family, listening_on, ready, shell
from playwright.sync_api import expect
from scripted_llm import completion

import cbmflow
from cbmflow.concepts.labels.known import Mark
from cbmflow.stores import answer_log
from cbmflow.stores.workspace import Workspace

ROUND = ("no entry sign", "turn right sign")
LONG = "<b>a_round___sign</b>_that_has_a_very_long_name_without_any_space_in_it"


def images(cli):
    return cli.read("snapshot/manifest.json")["images"]


def fates(cli):
    return {fate["concept"]: fate for fate in cli("concepts")}


def weights(cli, result):
    model = cbmflow.load(f"models:/cbmflow/{result['version']}", cli.root).bottleneck
    return list(model.arrays().values())


def test_a_table_confirms_a_name_and_its_answers_are_versioned(trained, tmp_path):
    def write(lie_about=None):
        rows = [
            f"photos/{image['path']},{image['label']},{(image['label'] in ROUND) != (image['split'] == lie_about)}"
            for image in images(trained)
        ]
        (trained.root / "answers.csv").write_text("\n".join(["path,label,Round outline", *rows]))

    write()
    taught = trained.run(concepts__labels="answers.csv")
    fate = fates(trained)["Round outline"]
    assert fate["evidence"] == "confirmed" and fate["truth"]["overall"]["low"] > 0.7
    assert fate["truth"]["yes"] + fate["truth"]["no"] == 50 and not any(
        name.startswith("label") for name in fates(trained)
    )
    assert taught["evidence_share"]["confirmed"] > 0 and "Confirmed" in Path(taught["report"]).read_text()
    with duckdb.connect(trained.root / ".cbmflow/store.duckdb", read_only=True) as store:
        assert store.sql("SELECT concept FROM concepts WHERE truth > 0.9").fetchall() == [("Round outline",)]
    assert "Round outline" not in shell("git", "log", "-p", "--", ".", ":!versions", cwd=trained.root)

    write(lie_about="test")
    lied = trained.run()
    assert all(map(np.array_equal, weights(trained, taught), weights(trained, lied)))
    assert fates(trained)["Round outline"]["truth"]["overall"]["value"] < fate["truth"]["overall"]["value"]

    write()
    assert trained.run()["version"] == taught["version"]
    (trained.photos / "stop sign" / "001.jpg").rename(trained.photos / "stop sign" / "moved.jpg")
    assert trained.run()["model_id"] == taught["model_id"]
    (trained.root / "answers.csv").unlink()
    assert "concepts.labels" in trained.refusal("run")
    assert trained("rebuild", taught["version"], tmp_path / "again")["model_id"] == taught["model_id"]


def test_a_judges_answers_are_model_labelled_and_asked_for_once(trained, llm_server):
    llm_server.script = lambda content: completion("yes" if len(content[0]["image_url"]["url"]) % 8 < 4 else "no")
    result = trained.invoke("run", "--set=concepts.judge=eye", "--set=concepts.judge_images=24")
    asked = len(llm_server.requests)
    assert (
        result.exit_code == 0
        and f"Sending 24 training images to eye at {llm_server.url[7:]}, in {asked}" in result.stderr
    )
    judged = [fate for fate in fates(trained).values() if fate["truth"]]
    assert len(judged) == asked // 24 > 5
    assert all(fate["truth"]["by"] == "model" and fate["evidence"] != "confirmed" for fate in judged)
    assert "model-labelled" in trained.invoke("concepts").stdout
    assert not trained.run()["registered"] and len(llm_server.requests) == asked


@contextmanager
def reviewing(cli):
    with background("cbmflow", "review", "-w", cli.root, "--by", "Ada", "--json", env=cli.env) as server:
        yield server, ready(server)["url"]


def shown(page):
    return page.locator(".tile").evaluate_all("(tiles) => tiles.map((tile) => tile.dataset.image)")


def finish_grid(page, is_round):
    before = shown(page)
    for place in (place for place, sha256 in enumerate(before) if is_round[sha256]):
        page.locator(".picture").nth(place).click()
    page.locator("#next").click()
    expect(page.locator(f".tile[data-image='{before[0]}']")).to_have_count(0)
    page.wait_for_timeout(500)  # a second press within this time is taken for a slip


def edit(page, button, **fields):
    page.get_by_role("button", name=button, exact=True).click()
    for name, value in fields.items():
        page.locator(f"#editor [name={name}]").fill(value)
    page.get_by_role("button", name="Save").click()


@pytest.mark.long(seconds=130)
def test_a_person_teaches_a_concept_on_the_page(sensible, tmp_path):
    cli = Cli(Path(shutil.copytree(sensible.root, tmp_path / "copy")), dict(sensible.env))
    is_round = {image["sha256"]: image["label"] in ROUND for image in images(cli) if image["split"] == "train"}
    saved, problems = answer_log.Reader(Workspace.at(cli.root)), []
    with chromium() as browser:
        with reviewing(cli) as (server, url):
            page = browser.new_page(viewport={"width": 1280, "height": 800})
            page.on("pageerror", problems.append)
            page.goto(url)
            expect(page.locator(".picture")).to_have_count(12)
            assert listening_on(family(server)) == {"127.0.0.1"}
            home = url.partition("?")[0]
            for address in (home, f"{home}?token=wrong", f"{home}pictures/tile/{shown(page)[0]}"):
                assert httpx.get(address).status_code == 403
            assert httpx.post(f"{home}api/overview", json={}).status_code == 403
            listed = httpx.post(url.replace("/?", "/api/overview?"), json={}).json()["concepts"]
            shares = [concept["share"] for concept in listed]
            assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1)
            assert not any(label in page.content() for label in ROUND)
            assert page.locator(".picture").first.bounding_box()["height"] >= 160

            edit(page, "Add one", name="pattern 4")
            expect(page.locator("#editor [role=alert]")).to_contain_text("how patterns are named")
            page.get_by_role("button", name="Cancel").click()
            edit(page, "Add one", name=LONG, reason="Two signs are round")
            expect(page.locator("#question")).to_contain_text(LONG)
            grid = shown(page)
            for key in ("Space", "ArrowRight", "?", "ArrowDown", "Space", "z"):
                page.keyboard.press(key)
            expect(page.locator("#unlearned")).to_have_text("Saved: 2 new answers and 1 edit")
            expect(page.locator("[data-answer]")).to_have_count(2)
            page.keyboard.press("e")
            assert page.locator("#enlarged img").bounding_box()["height"] > 500
            page.keyboard.press("Escape")
            server.kill()
            server.wait()
            page.locator(".picture").nth(7).click()
            expect(page.locator("#problem")).to_contain_text("does not answer")
            expect(page.locator("[data-answer]")).to_have_count(2)
        assert saved.marks()[LONG] == {grid[0]: Mark(True), grid[1]: Mark(None), grid[5]: None}
        answer_log.append(Workspace.at(cli.root), LONG, dict.fromkeys(grid[:2]), {}, "Ada")

        with reviewing(cli) as (server, url):
            phone = browser.new_page(viewport={"width": 390, "height": 800}, has_touch=True)
            page.goto(url)
            expect(page.locator("#question")).to_contain_text(LONG)
            for _ in range(2):
                finish_grid(page, is_round)
            phone.goto(url)
            expect(phone.locator("#truth")).to_contain_text("The name holds")
            phone.locator(".unsure").first.tap()
            expect(phone.locator("[data-answer=unsure]")).to_have_count(1)
            assert cut_off(phone) == []

            page.locator("#concepts button", has_text="supported").first.click()
            expect(page.locator("#question")).not_to_contain_text(LONG)
            edit(page, "Rename", name="my own words")
            expect(page.locator("#question")).to_contain_text("my own words")
            page.locator("#retrain").click()
            expect(page.locator("#retraining progress")).to_be_visible()
            page.locator(".picture").first.click()
            expect(page.locator("#retraining h2")).to_contain_text("Version 2", timeout=400_000)
            expect(page.locator("#retraining tr", has_text=LONG).first).to_contain_text("confirmed")
            expect(page.locator("#retraining")).to_contain_text("my own words (unsupported)")
            expect(page.locator("#retraining")).to_contain_text("Validation accuracy")
            if page.get_by_role("button", name="Make it the champion").count():
                edit(page, "Make it the champion", reason="It reads better")
            expect(page.locator("#retraining h2")).to_have_text("Version 2 is the champion", timeout=120_000)
            expect(page.locator("#edits li")).to_have_count(0)
            page.set_viewport_size({"width": 390, "height": 800})
            assert cut_off(page) == []
            page.emulate_media(media="print")
            assert smallest_text(page) >= 9
    assert (
        problems == []
        and sum(map(bool, saved.marks()[LONG].values())) == 25
        and len(saved.marks()["my own words"]) == 1
    )
    added, renamed = cli("edit", "--list")
    assert (added["made"]["by"], added["made"]["reason"], renamed["name"]) == (
        "Ada",
        "Two signs are round",
        "my own words",
    )
    assert added["made"]["effect"]["images"] and "answers.jsonl" in shell("git", "ls-files", cwd=cli.root)

    (cli.root / "answers.jsonl").unlink()  # what a version has learned from is in DVC too
    again = cli.run()
    assert not again["registered"] and again["verdict"]["level"] != "clear"
    cli("edit", "--undo", renamed["id"])
    assert fates(cli)[renamed["concept"]]["evidence"] == "supported" and fates(cli)[LONG]["evidence"] == "confirmed"
