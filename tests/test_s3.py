"""S3 as DVC's remote and as MLflow's artifact store, on a real server."""

import os
import shutil
import socket
import sys

import boto3
import mlflow
import pytest
import s3fs
from conftest import Cli, add_images, shell
from mlflow.store.artifact import s3_artifact_repo
from registries import register_champion_of, workspace_in
from s3_server import BUCKET, keys, s3_server

import cbmflow
from cbmflow.errors import CbmflowError
from cbmflow.stores.mlflow.registry import Registry

INSTALL = "pip install -c constraints.txt '.[s3]'"
# The bucket, the changes to the environment, and the cause.
FAULTS = {
    "no keys": (BUCKET, dict.fromkeys(keys("writer"), ""), "No keys for S3"),
    "one key": (BUCKET, {"AWS_SECRET_ACCESS_KEY": ""}, "Only one of the two keys"),
    "wrong key": (BUCKET, keys("stranger"), "does not know the access key"),
    "wrong secret": (BUCKET, {"AWS_SECRET_ACCESS_KEY": "wrong-5d1c"}, "refused the secret key"),
    "token of two lines": (BUCKET, {"AWS_SESSION_TOKEN": "token-5d1c\nrest"}, "Check the keys"),
    "read only": (BUCKET, keys("reader"), "denied access"),
    "no bucket": ("absent", {}, "bucket does not exist"),
    "no server": (BUCKET, {"AWS_ENDPOINT_URL": "http://127.0.0.1:{closed}"}, "cannot be reached"),
    "password": (BUCKET, {"AWS_ENDPOINT_URL": "http://user:password-5d1c@127.0.0.1:{closed}"}, "the endpoint"),
}


@pytest.fixture(scope="module", autouse=True)
def no_real_account(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "MLFLOW_S3_")):
                patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, str(tmp_path_factory.getbasetemp() / "absent"))
        for name, value in {"EC2_METADATA_DISABLED": "true", "REGION": "us-east-1", "MAX_ATTEMPTS": "1"}.items():
            patch.setenv(f"AWS_{name}", value)
        yield


@pytest.fixture(scope="module")
def server(no_real_account, tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(autouse=True)
def sign_in(server, monkeypatch):
    """Signs in as the writer, and again with changes when called. The libraries remember their first keys."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))

        def sign_in(changes):
            for name, value in ({"AWS_ENDPOINT_URL": server.url} | keys("writer") | changes).items():
                monkeypatch.setenv(name, value.format(closed=closed.getsockname()[1]))
            monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
            s3_artifact_repo._cached_get_s3_client.cache_clear()
            s3fs.S3FileSystem.clear_instance_cache()

        sign_in({})
        yield sign_in


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('registry')}/mlflow.db"


@pytest.fixture
def registry_at(database, tmp_path, monkeypatch):
    """Makes a registry whose models go to the given place."""

    def registry_at(location):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
        name = tmp_path.name
        mlflow.MlflowClient(database, database).create_experiment(name, location)
        return Registry(workspace_in(tmp_path), name)

    return registry_at


def with_remote(first, folder, url):
    """A copy of the workspace."""
    cli = Cli(shutil.copytree(first.root, folder), first.env)
    (cli.root / ".dvc" / "config.local").write_text(f"[core]\nremote = store\n['remote \"store\"']\nurl = {url}\n")
    return cli


def failure(cli, *arguments):
    result = cli.invoke(*arguments)
    assert result.exit_code == 1 and result.stderr.count("Error:") == 1 and "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.long(seconds=40)
def test_a_version_is_pushed_and_a_clone_rebuilds_it(first, server, sign_in, tmp_path):
    sign_in({"AWS_MAX_ATTEMPTS": "5"})  # as by default: a busy server may ask for another try
    cli = with_remote(first, tmp_path / "original", f"s3://{BUCKET}/data")
    assert cli("push")["files"] == len(server.files("data/")) > 50
    assert cli("push")["files"] == 0
    shell("git", "clone", cli.root, "clone", cwd=tmp_path)
    shutil.copy(cli.root / ".dvc" / "config.local", tmp_path / "clone" / ".dvc")
    assert Cli(tmp_path / "clone", first.env)("rebuild", "1", tmp_path / "again")["identical"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_push_or_a_rebuild_that_fails_says_why(first, sign_in, tmp_path, fault):
    bucket, changes, cause = FAULTS[fault]
    cli = with_remote(first, tmp_path / "copy", f"s3://{bucket}/{tmp_path.name}")
    sign_in(changes)
    assert cause in (message := failure(cli, "push")) and "5d1c" not in message
    if fault != "read only":
        shutil.rmtree(cli.root / ".dvc" / "cache")
        assert failure(cli, "rebuild", "1", tmp_path / "again") == message
        assert not (tmp_path / "again").exists()


def test_a_model_is_registered_in_a_bucket_and_comes_back(first, server, registry_at):
    registry = registry_at(f"s3://{BUCKET}/models")
    registry.check_ready()
    assert server.files("models/") == []
    version = register_champion_of(first, registry)
    assert any(name.endswith("/bottleneck.safetensors") for name in server.files("models/"))
    photo = first.photos / "stop sign" / "000.jpg"
    loaded = cbmflow.load(f"models:/{registry.name}/{version}")
    assert loaded.predict(photo) == ["stop sign"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bucket_that_would_not_take_a_model_is_refused(registry_at, sign_in, fault):
    bucket, changes, cause = FAULTS[fault]
    registry = registry_at(f"s3://{bucket}/refused")
    sign_in(changes)
    with pytest.raises(CbmflowError, match=f"s3://{bucket}/refused.*{cause}") as refusal:
        registry.check_ready()
    assert "5d1c" not in str(refusal.value)


def test_without_the_extra_one_message_names_it_before_any_training(first, database, tmp_path, monkeypatch):
    cli = with_remote(first, tmp_path / "copy", f"s3://{BUCKET}/unused")
    for module in ("boto3", "dvc_s3"):
        monkeypatch.setitem(sys.modules, module, None)
    assert INSTALL in cli.refusal("push")
    assert cli.run()["version"] == 1 and cli("gc")["kept"] == [1]  # neither needs the remote

    mlflow.MlflowClient(database, database).create_experiment("cbmflow", f"s3://{BUCKET}/unused")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    add_images(cli.photos, 1)
    assert INSTALL in cli.refusal("run")
    assert cli.read("snapshot/manifest.json") == first.read("snapshot/manifest.json")
