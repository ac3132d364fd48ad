"""Data updates, the gate's effects, and the commands that tell and undo them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
from conftest import add_images
from PIL import Image

from cbmflow.data.sample import SIGNS, draw_scene
from cbmflow.flows import train
from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.promotions import Promotions
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks import gate

EASY = {"promotion__min_images": 5, "promotion__margin": 0.25}


def aliases(cli):
    return {alias: row["version"] for row in cli("history") for alias in row["aliases"]}


def test_an_update_is_versioned_gated_and_told(cached, first, monkeypatch):
    photos, items = cached.photos, cached.read("snapshot/manifest.json")["images"]
    gone, moved, overwritten, relabelled = [photos / i["path"] for i in items if i["split"] == "train"][::8]
    gone.unlink()
    moved.rename(moved.with_name("moved.jpg"))
    draw_scene(SIGNS[overwritten.parent.name], np.random.default_rng(5)).save(overwritten)
    relabelled.rename(photos / "give way sign" / "relabelled.jpg")
    add_images(photos, 2)
    before = {path: path.stat().st_ctime_ns for path in photos.rglob("*")}

    read, real = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or real(path))
    outcome = cached.run(**EASY)
    assert len([path for path in read if path.is_relative_to(photos)]) == 13
    assert before == {path: path.stat().st_ctime_ns for path in photos.rglob("*")}
    assert (outcome["version"], outcome["promoted"], outcome["embedded"]) == (2, True, 11)
    assert outcome["data_version"] != first.outcome["data_version"]

    diff = cached("diff", "1", "champion")
    assert diff["images"] == {"added": 10, "removed": 1, "moved": 1, "relabelled": 1, "overwritten": 1}
    assert diff["drift_images"] == 11 and not diff["findings"] and diff["rules"]
    audit = cached.read("reports/v2/audit.json")
    assert {key: diff[key] for key in audit["changes"]} == audit["changes"] | {"after": 2}
    page = Path(outcome["report"]).read_text()
    assert "Changes since version 1" in page and "It passed the gate" in page and "relabelled.jpg" in page

    back = cached("promote", "1", "--by", "Release owner", "--reason", "A complaint")["promotion"]
    assert (back["action"], back["by"], back["reason"], back["replaced"]) == (
        "rolled back",
        "Release owner",
        "A complaint",
        2,
    )
    again = cached.run(promotion__margin=0.5)
    assert (again["version"], again["registered"], again["champion"]) == (2, False, 1)
    assert "Release owner rolled back to it, in place of version 2. A complaint" in cached.invoke("history").stdout
    same_weights = cached.run(audit__intended_use="Sorting")
    assert (same_weights["version"], same_weights["champion"]) == (3, 1) and "rolled back" in same_weights["gate"][
        "reason"
    ]


def test_a_worse_model_is_rejected_until_a_person_overrides(trained, webhook):
    outcome = trained.run(head__lam=100, **EASY)
    assert (outcome["gate"]["outcome"], outcome["promoted"]) == ("rejected", False)
    assert aliases(trained) == {"champion": 1, "challenger": 2}
    trained.run()
    ((event, text),) = [(message["event"], message["text"]) for message in webhook.messages]
    assert event == "rejected" and "worse by more than the margin" in text and "<b>" not in text

    diff = trained("diff", "1", "2")
    flips = {flip["image"]["path"]: [flip["before"], flip["after"]] for flip in diff["flips"]}
    paths = [trained.photos / path for path in flips]
    answers = zip(*(trained("predict", *paths, "--model", number) for number in "12"), strict=True)
    assert [[row["label"] for row in pair] for pair in answers] == list(flips.values())
    assert diff["flipped"]["broken"] >= 12 and diff["settings"] == [{"name": "head.lam", "before": None, "after": 100}]
    assert Path(diff["report"]).read_text().count("data:image/webp") == len(flips)
    assert "data:image/webp" not in Path(trained("diff", "1", "2", "--no-photos")["report"]).read_text()

    assert trained("promote", "challenger")["promotion"]["action"] == "overrode"
    assert aliases(trained)["champion"] == 2 and trained("promote", "2")["promotion"] is None
    assert "no model '3'" in trained.refusal("promote", "3")


def test_a_reviewer_gets_the_first_model_too(trained, webhook):
    webhook.status = 500
    outcome = trained.run(registry__name="reviewed", promotion__review=True)
    assert (outcome["version"], outcome["champion"], outcome["gate"]["outcome"]) == (1, None, "held")
    assert "cbmflow promote 1" in trained.refusal("predict", outcome["example"])
    webhook.status, webhook.messages = 200, []
    trained.run()
    assert [(message["event"], message["version"]) for message in webhook.messages] == [("held", 1)]
    assert trained("promote", "1")["promotion"]["action"] == "approved"
    assert trained("predict", outcome["example"])
    assert not [p for p in trained.root.rglob("*") if p.is_file() and webhook.secret.encode() in p.read_bytes()]

    shutil.rmtree(trained.photos)  # as when a drive is not mounted
    assert "does not exist" in trained.refusal("run") and webhook.messages[-1]["event"] == "failed"


def test_a_held_model_is_judged_again_under_new_settings_but_never_over_a_persons_choice(trained, monkeypatch):
    assert "promotion.min_images is 30" in trained.run(head__nec=4)["gate"]["reason"]
    outcome = trained.run(**EASY)
    assert (outcome["version"], outcome["registered"], outcome["promoted"]) == (2, False, True)

    def roll_back_meanwhile(*arguments, judge=gate.judge):
        ruling = judge(*arguments)
        Promotions(workspace := Workspace.at(trained.root), Registry.of(workspace)).promote(1, "someone", "")
        return ruling

    monkeypatch.setattr(gate, "judge", roll_back_meanwhile)
    outcome = trained.run(head__nec=5)
    assert (outcome["version"], outcome["gate"]["outcome"], outcome["champion"]) == (3, "held", 1)


def test_neither_mlflows_rollback_nor_withdrawn_images_pass_unnoticed(trained, webhook):
    add_images(trained.photos, 1)
    assert trained.run(**EASY)["promoted"]
    Registry(Workspace.at(trained.root), "cbmflow").set_alias("champion", 1)
    assert trained.run(promotion__margin=0.3)["champion"] == 1
    trained("promote", "2")
    for path in list(trained.photos.glob("*/added-*")):
        path.unlink()
    assert [trained.run()["version"] for _ in range(2)] == [1, 1]
    assert [(message["event"], message["version"]) for message in webhook.messages] == [("reverted", 1)]


def test_versions_from_before_the_gate_stay_as_they_are_and_can_be_beaten(trained):
    trained.run(head__nec=4)
    registry = Registry(Workspace.at(trained.root), "cbmflow")
    for entry in registry.listed():
        for key in (key for key in entry.tags if key.startswith(("gate", "promotion"))):
            registry.client.delete_model_version_tag("cbmflow", str(entry.version), key)
    shutil.rmtree(trained.root / "versions")
    outcome = trained.run(**EASY)
    assert (outcome["version"], outcome["gate"], outcome["champion"]) == (2, None, 1)
    assert trained.run(head__nec=5)["promoted"] and len(list(trained.root.glob("versions/*"))) == 3
    assert trained("promote", "1")["promotion"]["action"] == "rolled back"


def test_files_that_change_during_a_run_leave_its_record_true(trained, monkeypatch):
    params, image, done = trained.root / "params.yaml", trained.photos / "stop sign" / "001.jpg", []

    def meddle(*arguments, fit=train.fit):
        if not done:
            params.write_text(params.read_text().replace("nec: 4", "nec: 2"))
        Image.new("RGB", (64, 64), (99 * len(done), 0, 0)).save(image)
        done.append(image.read_bytes())
        return fit(*arguments)

    monkeypatch.setattr(train, "fit", meddle)
    outcome = trained.run(head__nec=4)
    assert (outcome["version"], outcome["nec"], len(done)) == (2, 2, 2)
    assert "nec: 2" in (trained.root / "dvc.lock").read_text()
    (seen,) = (i for i in trained.read("snapshot/manifest.json")["images"] if i["path"] == "stop sign/001.jpg")
    assert Workspace.at(trained.root).snapshot.file(seen["sha256"]).read_bytes() == done[0] != image.read_bytes()


READER = """
import duckdb, select, sys
held = duckdb.connect()
held.execute(f"ATTACH {duckdb.ConstantExpression(sys.argv[1])} (READ_ONLY)")
print(flush=True)
while not select.select([sys.stdin], [], [], 0.05)[0]:
    print(held.sql("SELECT count(*) FROM store.images").fetchall()[0][0], flush=True)
"""
PASSER_BY = """
import duckdb, select, sys
print(flush=True)
while True:
    last = select.select([sys.stdin], [], [], 0.05)[0]
    with duckdb.connect(sys.argv[1], read_only=True) as connection:
        print(connection.sql("SELECT count(*) FROM images JOIN embeddings USING (sha256)").fetchall()[0][0], flush=True)
    if last:
        break
"""


def test_sql_neither_fails_nor_blocks_during_a_retrain(trained):
    store, pipes = Workspace.at(trained.root).store, {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", READER, store], text=True, **pipes) as holder,
        subprocess.Popen([sys.executable, "-c", PASSER_BY, store], text=True, **pipes) as passer_by,
    ):
        holder.stdout.readline(), passer_by.stdout.readline()
        add_images(trained.photos, 1)
        assert trained.run()["embedded"] == 5
        counts = [set(reader.communicate("")[0].split()) for reader in (holder, passer_by)]
    assert counts == [{"50"}, {"50", "55"}] and holder.returncode == passer_by.returncode == 0


def test_the_manuals_queries_run(first):
    manual = (Path(__file__).parents[1] / "docs" / "sql.md").read_text()
    queries = re.findall(r"```sql\n(.*?)```", manual, re.DOTALL)
    with duckdb.connect(Workspace.at(first.root).store, read_only=True) as connection:
        results = [connection.sql(query).fetchall() for query in queries]
        for table, column, *_ in connection.sql("SELECT table_name, column_name FROM duckdb_columns").fetchall():
            assert re.search(rf"`{table}`.*`{column}`", manual), (table, column)
    assert len(queries) >= 4 and sum(map(bool, results)) >= 3
