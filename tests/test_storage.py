"""Rebuilding a version elsewhere, and freeing space."""

import shutil
from pathlib import Path

import duckdb
import pytest
from conftest import Cli, add_images, shell

GIT = "git", "-c", "user.name=test", "-c", "user.email=test@localhost"


def answers(cli, images, model="champion"):
    return [(row["label"], row["logit"]) for row in cli("predict", images, "--model", model)]


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_clone_pulls_and_runs_to_the_same_model(trained, first, tmp_path):
    shell("dvc", "remote", "add", "--default", "store", tmp_path / "remote", cwd=trained.root)
    shell("dvc", "push", cwd=trained.root)
    trained.run()
    assert shell("git", "status", "-suno", cwd=trained.root) == " M .dvc/config\n"  # it could hold a password
    shell(*GIT, "commit", "-am", "Remote", cwd=trained.root)
    shell("git", "clone", trained.root, "clone", cwd=tmp_path)
    clone = Cli(tmp_path / "clone", trained.env)
    assert not list(clone.root.rglob("*.jpg")) + list(clone.root.rglob("*.html"))

    assert "dvc pull" in clone.refusal("run")
    shell("dvc", "pull", cwd=clone.root)
    assert "does not exist" in clone.refusal("run", tmp_path / "typo", "--set=concepts.file=null")
    outcome = clone.run()
    assert [outcome[key] for key in ("model_id", "data_version")] == [
        first.outcome[k] for k in ("model_id", "data_version")
    ]
    assert answers(clone, first.photos / "stop sign") == answers(first, first.photos / "stop sign")
    assert clone.run()["computed"] == {}

    next(clone.root.glob("snapshot/images/*/*")).write_bytes(b"damaged")
    assert "missing or damaged" in clone.refusal("run", "--snapshot")


@pytest.mark.long
def test_inside_a_users_repository_their_work_stays_and_any_version_is_rebuilt(trained, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    cli = Cli(trained.root.rename(project / "workspace"), trained.env)
    shutil.rmtree(cli.root / ".git")
    (cli.root / "cbmflow.json").write_text((cli.root / "cbmflow.json").read_text().replace('ts": true', 'ts": false'))
    (project / "mine.txt").write_text("staged")
    shell("git", "init", cwd=project)
    shell("git", "add", "mine.txt", cwd=project)
    (project / "mine.txt").write_text("not staged")
    index = (project / ".git" / "index").read_bytes()
    add_images(cli.photos, 1)
    second = cli.run()
    shutil.rmtree(cli.photos / "warning sign")
    assert cli.run(head__nec=2)["version"] == 3
    assert ((project / ".git" / "index").read_bytes(), (project / "mine.txt").read_text()) == (index, "not staged")
    assert shell("git", "rev-list", "--all", cwd=project) == "" and not trained.root.exists()
    assert not [line for line in shell("git", "status", "-suall", cwd=project).splitlines() if "snapshot" in line]

    assert "dvc remote add" in cli.refusal("push")
    shell("dvc", "remote", "add", "--default", "store", tmp_path / "remote", cwd=cli.root)
    assert len(cli("push")["versions"]) == 3 and cli("push")["files"] == 0
    shell("git", "add", "--", ".", ":!workspace/photos", ":!workspace/concepts.txt", cwd=project)
    shell(*GIT, "commit", "-m", "The only commit", cwd=project)
    shell("git", "clone", project, "clone", cwd=tmp_path)
    clone = Cli(tmp_path / "clone" / "workspace", cli.env)
    assert "is not empty" in clone.refusal("rebuild", "2", project)
    assert "no version '4'" in clone.refusal("rebuild", "4", tmp_path / "again")
    rebuilt = clone("rebuild", "2", tmp_path / "again")
    assert rebuilt["identical"] and rebuilt["data_version"] == second["data_version"]
    images = cli.photos / "stop sign"
    assert answers(Cli(tmp_path / "again", cli.env), images) == answers(cli, images, "2")


@pytest.mark.long
def test_gc_shows_and_then_frees_only_what_no_kept_version_needs(trained, tmp_path):
    add_images(trained.photos, 2)
    trained.run()
    mine, *_ = added = sorted(trained.photos.glob("*/added-*"))
    shutil.copy(mine, trained.root / "mine.jpg")
    shell("dvc", "add", "mine.jpg", cwd=trained.root)  # the user's own data, in the same cache
    shell("git", "add", "mine.jpg.dvc", cwd=trained.root)
    shell(*GIT, "commit", "-m", "Mine", cwd=trained.root)
    shell("git", "rm", "mine.jpg.dvc", cwd=trained.root)  # so that only history names it
    for path in added:
        path.unlink()
    assert trained.run(head__nec=2)["version"] == 3
    assert [part["what"] for part in trained("gc")["parts"] if part["count"]] == ["results of earlier runs"]

    before = size(trained.root)
    shown = trained("gc", "--keep", "1")
    assert (shown["kept"], shown["dropped"], size(trained.root)) == ([1, 3], [2], pytest.approx(before, abs=1000))
    counts = {part["what"].split()[0]: part["count"] for part in shown["parts"]}
    assert counts["embeddings"] == 10 and counts["images"] in (9, 10)  # with its concept fates, if no other has them
    store = trained.root / ".cbmflow" / "store.duckdb"
    before -= store.stat().st_size
    assert trained("gc", "--keep", "1", "--yes") == shown | {"deleted": True}
    assert before - (size(trained.root) - store.stat().st_size) == pytest.approx(shown["bytes"] - 10 * 2048, abs=1000)
    with duckdb.connect(store, read_only=True) as connection:
        assert connection.sql("SELECT count(*) FROM embeddings").fetchall() == [(50,)]

    assert trained("gc", "--keep", "1")["bytes"] == 0 and trained.run()["computed"] == {}
    assert trained("diff", "2", "3")["images"]["removed"] == 10 and answers(trained, mine.parent, "2")
    assert Path(trained("audit", "--model", "1")["report"]).exists()
    assert "no DVC remote" in trained.refusal("rebuild", "2", tmp_path / "again")
    (trained.root / "mine.jpg").unlink()
    shell("git", "checkout", "HEAD", "--", "mine.jpg.dvc", cwd=trained.root)
    shell("dvc", "checkout", "mine.jpg", cwd=trained.root)
