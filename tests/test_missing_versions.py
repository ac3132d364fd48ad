"""What the gate remembers when the registry is lost, left behind by a clone, or changed with MLflow's own tools."""

import json
import shutil

import pytest
from conftest import Cli, add_images, contents, shell

from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.promotions import Promotions
from cbmflow.stores.workspace import Workspace

EASY = {"promotion__min_images": 5, "promotion__margin": 0.25}


def ruling(outcome):
    return outcome["version"], outcome["gate"]["outcome"], outcome["champion"]


def outside_changes(cli):
    return {row["version"]: " ".join(row["outside_changes"]) for row in cli("history") if row["outside_changes"]}


def cloned(cli, folder):
    shell("git", "clone", cli.root, folder, cwd=cli.root)
    shutil.copytree(cli.root / ".dvc" / "cache", folder / ".dvc" / "cache")
    shell("dvc", "checkout", cwd=folder)
    return Cli(folder, cli.env)


@pytest.mark.long
def test_a_lost_registry_makes_no_rejected_model_the_champion(trained, tmp_path):
    assert ruling(trained.run(head__lam=100, **EASY)) == (2, "rejected", 1)
    registry, reports = trained.root / ".cbmflow" / "mlflow", contents(trained.root / "reports")
    backup = shutil.move(registry, tmp_path / "backup")
    assert "backup" in trained.refusal("predict", trained.photos / "stop sign")

    outcome = trained.run()
    assert ruling(outcome) == (3, "held", None)
    for words in ("put back .cbmflow/mlflow", "Version 1 was the champion", "version 2, which the gate rejected"):
        assert words in outcome["gate"]["reason"]
    assert reports.items() < contents(trained.root / "reports").items()
    assert [(row["version"], row["in_registry"], row["gate"]["outcome"]) for row in trained("history")] == [
        (1, False, "promoted"),
        (2, False, "rejected"),
        (3, True, "held"),
    ]
    assert ruling(trained.run(promotion__margin=0.3)) == (3, "held", None)

    shutil.rmtree(registry)
    shutil.move(backup, registry)
    add_images(trained.photos, 1)
    assert ruling(trained.run(head__lam="null")) == (4, "promoted", 4)


@pytest.mark.long
def test_a_clone_knows_the_champion_and_what_was_rolled_back(trained, tmp_path):
    assert trained.run(head__nec=4, **EASY)["promoted"]
    (trained.root / "params.yaml").write_text((trained.root / "params.yaml").read_text() + "# not yet meant\n")
    trained("promote", "1")
    assert shell("git", "status", "-suno", cwd=trained.root) == " M params.yaml\n"

    clone = cloned(trained, tmp_path / "clone")
    outcome = clone.run()
    assert ruling(outcome) == (3, "held", None) and "which a person rolled back" in outcome["gate"]["reason"]
    outcome = clone.run(head__nec=3)
    assert ruling(outcome) == (4, "promoted", 4) and "weights of version 1, the champion" in outcome["gate"]["reason"]
    assert ruling(clone.run(head__nec=5)) == (5, "promoted", 5)
    assert list(outside_changes(clone)) == [1, 2]
    promotions = Promotions(workspace := Workspace.at(clone.root), Registry.of(workspace))
    tags, settings = (
        promotions.registry.tags(3) | {"model_id": "other weights"},
        workspace.params_file().params().flat(),
    )
    assert promotions.track_record(tags, settings).missing_with_its_basis is None
    assert promotions.track_record(tags, settings | {"head.nec": 4}).missing_with_its_basis == 2


@pytest.mark.long
def test_history_shows_what_mlflows_own_tools_did(trained):
    assert trained.run(head__nec=4, **EASY)["promoted"] and not outside_changes(trained)
    client = Registry(Workspace.at(trained.root), "cbmflow").client
    client.set_registered_model_alias("cbmflow", "champion", "1")
    moved = {1: "It was made the champion outside cbmflow, in place of version 2."}
    assert outside_changes(trained) == moved and moved[1] in trained.invoke("history").stdout
    trained("promote", "2")
    assert outside_changes(trained) == moved

    client.delete_registered_model_alias("cbmflow", "champion")
    assert "removed outside cbmflow" in outside_changes(trained)[2]
    assert ruling(trained.run(head__lam=100)) == (3, "held", None)
    trained("promote", "2")

    client.delete_model_version("cbmflow", "3")
    assert "deleted outside cbmflow" in outside_changes(trained)[3]
    assert ruling(trained.run(head__lam="null", head__nec=5)) == (4, "held", 2)
    assert trained("promote", "4")["promotion"]["action"] == "approved"
    assert ruling(trained.run(head__nec=6)) == (5, "promoted", 5)


def as_format_2(cli):
    (path,) = cli.root.glob("versions/*")
    now = json.loads(path.read_bytes())
    earlier = {key: now[key] for key in now if key not in ("standing", "rolled_back", "outside_registry")}
    path.write_text(json.dumps(earlier | {"format": 2}))
    return path, now


def test_a_version_file_of_format_2_gains_its_standing(trained):
    path, whole = as_format_2(trained)
    assert not trained.run()["registered"]
    assert json.loads(path.read_bytes()) == whole and whole["standing"]["aliases"] == ["challenger", "champion"]


def test_a_version_file_of_format_2_is_enough_to_hold(trained):
    as_format_2(trained)
    shutil.rmtree(trained.root / ".cbmflow" / "mlflow")
    assert ruling(trained.run(head__lam=100)) == (2, "held", None)
    assert trained("history")[0]["gate"] is None and "(missing)" in trained.invoke("history").stdout
    assert ruling(trained.run(head__lam="null")) == (3, "promoted", 3)


def test_a_rollback_outlasts_a_backup_and_other_weights_from_the_same_data(trained, tmp_path, monkeypatch):
    assert trained.run(head__nec=4, **EASY)["promoted"]
    backup = shutil.copytree(registry := trained.root / ".cbmflow" / "mlflow", tmp_path / "backup")
    trained("promote", "1")
    shutil.rmtree(registry)
    shutil.move(backup, registry)
    assert "had lost the record that version 1" in trained.invoke("run").stderr
    assert "outside cbmflow, in place of version 1" in outside_changes(trained)[2]
    trained("promote", "1")

    # As after an upgrade of a library.
    monkeypatch.setattr("cbmflow.runtime.cache.code_version", lambda: "next release")
    monkeypatch.setattr("cbmflow.method.rarity.lifted", lambda intercept, *_: intercept + 1e-3)
    outcome = trained.run()
    assert ruling(outcome) == (3, "held", 1) and "data and settings of version 2" in outcome["gate"]["reason"]

    Registry.of(Workspace.at(trained.root)).client.delete_model_version("cbmflow", "2")
    assert trained("promote", "1")["promotion"]["without"] and not trained("promote", "1")["promotion"]
