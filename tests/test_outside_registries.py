"""Each kind of registry or storage either works, or is refused with its cause by the check before a training."""

import shutil
import socket
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import urlsplit

import mlflow
import pytest
from conftest import Cli, contents, on_loopback, serving
from registries import register_champion_of, workspace_in

from cbmflow.errors import CbmflowError, UserError
from cbmflow.stores.failures import explained
from cbmflow.stores.mlflow import address
from cbmflow.stores.mlflow.registry import Registry
from cbmflow.stores.workspace import Workspace


@pytest.fixture
def registry_at(tmp_path, monkeypatch):
    workspace = workspace_in(tmp_path)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")

    def registry_at(uri):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        return Registry(workspace, "cbmflow")

    return registry_at


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("empty") / "mlflow.db"
    mlflow.MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def database(empty_database, tmp_path):
    """The address of a new registry, in the folder `team`."""
    (tmp_path / "team").mkdir()
    return f"sqlite:///{shutil.copy(empty_database, tmp_path / 'team')}"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Makes a folder the current one."""

    def enter(name):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)

    return enter


def is_whole(registry, version):
    with registry.download(version) as folder, registry.attached(version, ["note.txt"]) as attached:
        return (folder / "model.json").exists() and (attached / "note.txt").exists()


def test_a_database_keeps_its_models_beside_it(first, database, registry_at, enter, tmp_path):
    enter("here")
    registry_at(database).check_ready()
    register_champion_of(first, registry_at(database))
    assert not list(Path.cwd().iterdir()) and list(tmp_path.glob("team/mlflow-artifacts/**/model.json"))
    enter("there")
    assert is_whole(registry_at(database), 1)


def test_versions_in_an_mlruns_folder_still_open(first, database, registry_at, enter, tmp_path):
    enter("here")
    mlflow.MlflowClient(database).create_experiment("cbmflow")  # with MLflow's own choice of a place
    register_champion_of(first, registry_at(database))
    assert list(tmp_path.glob("here/mlruns/**/model.json"))
    enter("there")
    registry = registry_at(database)
    registry.check_ready()
    assert is_whole(registry, 1) and is_whole(registry, register_champion_of(first, registry))
    assert not list(Path.cwd().iterdir())


def test_where_other_addresses_keep_their_models(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: tmp_path / "data" / name)
    own = tmp_path / "mlflow.db"
    homes = {
        "postgresql+psycopg://host/mlflow": (tmp_path / "data" / "cbmflow" / "mlflow-artifacts").as_uri(),
        f"sqlite:///{own}": address.artifact_home(None, own),
        "https://host": None,
    }
    assert {uri: address.artifact_home(uri, own) for uri in homes} == homes


def test_the_check_leaves_the_own_registry_as_it_was(first, tmp_path):
    registry = Registry(Workspace.at(shutil.copytree(first.root, tmp_path / "copy")), "cbmflow")

    def state():
        client = registry.client
        held = client.search_experiments(), client.search_runs(["1"]), client.search_registered_models()
        return [[entry.to_proto() for entry in entries] for entries in held], contents(registry.folder / "artifacts")

    before = state()
    registry.check_ready()
    assert state() == before


def test_a_deleted_experiment_is_refused(database, registry_at):
    registry = registry_at(database)
    registry.client.delete_experiment(registry.client.create_experiment("cbmflow"))
    with pytest.raises(UserError, match="mlflow experiments restore --experiment-id 1"):
        registry.check_ready()


def test_a_database_or_a_folder_that_takes_no_writes_is_refused(database, registry_at, enter, tmp_path):
    enter("here")
    (tmp_path / "team" / "mlflow-artifacts").write_text("in the way")
    with pytest.raises(CbmflowError, match=r"cannot keep models at .*mlflow-artifacts"):
        registry_at(database).check_ready()
    read_only = f"{database.replace(':///', ':///file:')}?mode=ro&uri=true"
    with pytest.raises(CbmflowError, match="readonly database"):
        registry_at(read_only).check_ready()


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("databricks", "Databricks, whose workspace registry has no aliases"),
        ("databricks://profile", "Databricks, whose workspace registry has no aliases"),
        ("databricks-uc", "Unity Catalog"),
        ("uc:http://127.0.0.1:1", "Unity Catalog"),
        ("azureml://127.0.0.1/mlflow/v1.0", "Azure ML, which lacks the logged models"),
        ("./mlruns", "a folder"),
        ("file:///mlruns", "a folder"),
    ],
)
def test_a_kind_that_cannot_work_is_refused_before_any_client_is_made(tmp_path, monkeypatch, uri, cause):
    monkeypatch.setattr(mlflow, "MlflowClient", lambda *_: None)
    workspace = workspace_in(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(UserError, match=f"MLFLOW_TRACKING_URI is {cause}"):
        Registry(workspace, "cbmflow")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", uri)
    with pytest.raises(UserError, match=f"MLFLOW_REGISTRY_URI is {cause}"):
        address.check_no_second_registry("sqlite:///mlflow.db")


def test_a_second_registry_is_not_ignored(database, registry_at, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", database)
    registry_at(database).check_ready()
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"{database}2")
    with pytest.raises(UserError, match="Unset MLFLOW_REGISTRY_URI"):
        registry_at(database).check_ready()


class Mlflow2(BaseHTTPRequestHandler):
    """The answers of a new server of MLflow 2.22."""

    def do_GET(self):
        path = urlsplit(self.path).path.removeprefix("/api/2.0/mlflow/")
        self.server.paths.append(path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, body = {
            "registered-models/search": (200, "{}"),
            "experiments/get-by-name": (404, '{"error_code": "RESOURCE_DOES_NOT_EXIST", "message": "Not found"}'),
        }.get(path, (404, "<!doctype html>\n<title>404 Not Found</title>"))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_GET


def test_mlflow_2_is_refused_with_nothing_written(registry_at):
    with on_loopback(Mlflow2) as server, pytest.raises(UserError, match="MLflow 3, as MLflow 2 does"):
        server.paths = []
        registry_at(server.url).check_ready()
    assert server.paths[-1] == "logged-models/search" and not any("create" in path for path in server.paths)


def test_a_server_is_left_with_no_file_and_is_refused_once_its_storage_fails(database, registry_at, tmp_path):
    env = {
        "_MLFLOW_SERVER_FILE_STORE": database,
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(storage := tmp_path / "storage"),
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
    }
    with serving("uvicorn", "mlflow.server.fastapi_app:app", cwd=tmp_path, env=env) as url:
        registry = registry_at(url.replace("://", "://user:password-5d1c@"))
        registry.check_ready()
        assert contents(storage) == {} and registry.client.get_experiment_by_name("cbmflow").tags == {}
        shutil.rmtree(storage)
        storage.write_text("in the way")
        with pytest.raises(CbmflowError, match="cannot keep models at mlflow-artifacts:/1") as refusal:
            registry.check_ready()
    assert "5d1c" not in str(refusal.value)


def test_an_address_that_does_not_open_gives_its_cause_and_no_password(registry_at, tmp_path):
    (tmp_path / "notes.txt").write_text("These are no tables. " * 20)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        causes = {
            f"http://user:pass-5d1c@127.0.0.1:{closed.getsockname()[1]}": "API request to http://127.0.0.1",
            "nonsense://user:pass/5d1c@127.0.0.1?key=5d1c": "unsupported URI",
            f"sqlite:///{tmp_path}": "unable to open database file",
            f"sqlite:///{tmp_path}/notes.txt": "not a database",
            "sqlite://": "names no file",
        }
        for uri, cause in causes.items():
            with pytest.raises(CbmflowError, match=cause) as refusal:
                registry_at(uri).check_ready()
            assert "5d1c" not in str(refusal.value) and "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("scheme", "module", "package"),
    [("postgresql+psycopg2", "psycopg2", "psycopg2-binary"), ("mysql+pymysql", "pymysql", "pymysql")],
)
def test_a_missing_database_driver_is_named(registry_at, monkeypatch, scheme, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=f"pip install {package}$"):
        registry_at(f"{scheme}://user:password@127.0.0.1/mlflow")


@pytest.mark.parametrize(
    ("location", "module", "package"),
    [
        ("gs://bucket/models", "google.cloud", "google-cloud-storage"),
        ("wasbs://models@account.blob.core.windows.net/", "azure", "azure-storage-blob"),
        ("sftp://127.0.0.1/models", "paramiko", "pysftp"),
    ],
)
def test_a_missing_library_for_artifacts_is_named(database, registry_at, monkeypatch, location, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    registry = registry_at(database)
    registry.client.create_experiment("cbmflow", location)
    with pytest.raises(UserError, match=f"pip install {package}"):
        registry.check_ready()


@pytest.mark.parametrize("scheme", ["gs", "azure", "ssh"])
def test_a_missing_library_for_a_remote_is_named(first, tmp_path, monkeypatch, scheme):
    monkeypatch.setitem(sys.modules, f"dvc_{scheme}", None)
    cli = Cli(shutil.copytree(first.root, tmp_path / "copy"), {})
    (cli.root / ".dvc" / "config.local").write_text(f"['remote \"store\"']\nurl = {scheme}://127.0.0.1/data\n")
    assert f"pip install 'dvc[{scheme}]'" in cli.refusal("push", "--remote", "store")


def test_an_unknown_module_is_named_without_a_guess_at_its_package():
    with pytest.raises(UserError, match="module a_rare_driver") as refusal, explained("It failed", ""):
        __import__("a_rare_driver")
    assert "pip install" not in str(refusal.value)
