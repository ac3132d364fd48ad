import json
import shutil

import pytest
from conftest import Cli
from scripted_llm import completion

from cbmflow.data.sample import draw_sample
from cbmflow.stores.workspace import Workspace


@pytest.fixture
def new(tmp_path, prefect_env):
    """Photos, and a place for a workspace."""
    cli = Cli(tmp_path / "workspace", prefect_env)
    cli.photos = tmp_path / "photos"
    draw_sample(cli.photos, per_class=3)
    return cli


def test_bad_data_is_refused_before_anything_is_made(new):
    assert "does not exist" in new.refusal("run", new.photos / "nowhere")
    assert "no class folders" in new.refusal("run", new.photos / "stop sign")
    (new.photos / "stop sign" / "000.jpg").unlink()
    assert "'stop sign' is too small to split" in new.refusal("run", new.photos)
    for folder in sorted(new.photos.iterdir())[1:]:
        shutil.rmtree(folder)
    assert "one class" in new.refusal("run", new.photos)
    assert not new.root.exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("head.neck=5", "Did you mean 'head.nec'?"),
        ("nec=5", "Did you mean 'head.nec'?"),
        ("head.nec=many", "valid number"),
        ("head.nec", "key=value"),
        ("concepts.file=nowhere.txt", "Cannot read concepts.file"),
        ("backbone.model=resnet18", "timm:resnet18.a1_in1k"),
        ("backbone.model=open_clip:ViT-B-33/openai", "Did you mean 'open_clip:ViT-B-32/openai'?"),
        ("backbone.model=timm:resnett18.a1_in1k", "Did you mean 'timm:resnet18.a1_in1k'?"),
        ("backbone.model=timm:resnet18.nothing", "Unknown backbone.model"),
        ("llm.model=sentence-transformers/all-mpnet-base-v2", "cannot chat"),
        ("teacher.model=timm:resnet18.a1_in1k", "cannot read text"),
    ],
)
def test_a_bad_setting_is_refused_and_not_saved(new, setting, message):
    assert message in new.refusal("run", new.photos, "--set", setting)
    assert not (new.root / "params.yaml").exists()


def test_a_class_that_unreadable_files_leave_too_small(new):
    (new.photos / "stop sign" / "000.jpg").write_bytes(b"")
    assert "'stop sign' is too small to split" in new.refusal("run", new.photos)


def test_a_rejected_key_is_known_before_any_image_is_read(new, llm_server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong-93b1")
    message = new.refusal("run", new.photos)
    assert "rejected the API key" in message and "93b1" not in message
    assert len(llm_server.requests) == 1
    assert not (new.root / "snapshot").exists()


def test_an_llm_that_says_nothing_is_asked_again_next_time(new, llm_server):
    llm_server.script = lambda _: completion("")
    assert "empty or a refusal" in new.refusal("run", new.photos)
    llm_server.script = lambda _: completion("a stop sign")
    assert "No concept is left" in new.refusal("run")


def test_no_concept_left(new, trained, tmp_path):
    (tmp_path / "list.txt").write_text("stop sign\nStop signs")
    message = new.refusal("run", new.photos, "--set", f"concepts.file={tmp_path / 'list.txt'}")
    assert "2 too like a class name (filters.class_similarity)" in message and not new.root.exists()
    assert "filters.presence" in trained.refusal("run", "--set", "filters.presence=0.9")


def test_a_users_files_are_never_written_to(new):
    assert "lies in the data folder" in Cli(new.photos, new.env).refusal("run", new.photos)
    new.root.mkdir()
    (new.root / "metrics.json").write_text("mine")
    assert "would overwrite" in new.refusal("run", new.photos)
    assert [path.name for path in new.root.iterdir()] == ["metrics.json"]


def test_commands_that_need_a_model(new, first):
    image = new.photos / "stop sign" / "000.jpg"
    assert "not a workspace" in new.refusal("predict", image)
    new("init", new.photos)
    assert "cbmflow run" in new.refusal("explain", image)
    assert "cbmflow run" in new.refusal("concepts")
    assert "one of: challenger, champion, 1" in first.refusal("predict", image, "--model", "7")
    assert "not a whole cbmflow model" in first.refusal("predict", image, "--model", new.photos)
    assert "No such file" in first.refusal("predict", "nowhere.jpg")
    assert ".csv or .parquet" in first.refusal("predict", image, "--output", "x.xlsx")
    assert "No such file" in json.loads(first.invoke("explain", "nowhere.jpg", "--json").stdout)["error"]


def test_a_workspace_from_a_later_release_is_left_alone(new):
    new("init", new.photos)
    (new.root / "cbmflow.json").write_text('{"format": 2}')
    assert "Upgrade cbmflow" in new.refusal("run")


def test_runs_do_not_overlap(new):
    new("init", new.photos)
    with Workspace.at(new.root).locked():
        result = new.invoke("run")
    assert result.exit_code == 1 and "Another run" in result.stderr
