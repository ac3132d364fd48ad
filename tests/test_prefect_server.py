"""Someone's own Prefect server, the embedded one, and a system that cannot have that."""

import pytest
from conftest import Cli, contents
from starlette.responses import Response
from starlette.testclient import TestClient

from cbmflow.errors import UserError
from cbmflow.runtime import prefect_server
from cbmflow.stores.workspace import Workspace


def test_a_busy_server_asks_for_a_short_wait_and_then_for_longer_ones():
    from cbmflow.runtime.prefect_app import with_retry_advice

    statuses = [503, 503, 201, *[503] * 6]

    async def app(*request):
        await Response(status_code=statuses.pop(0))(*request)

    client = TestClient(with_retry_advice(app))
    waits = [client.post("/api/task_runs/").headers.get("Retry-After") for _ in range(len(statuses))]
    assert waits == ["0.1", "0.3", None, "0.1", "0.3", "2", "16", "32", "32"]


def commands(tmp_path):
    return [
        ("run", "--set=head.nec=2"),
        ("audit",),
        ("edit", "--ban", "a blue circle", "--reason", "why"),
        ("schedule", "--cron", "0 3 * * 1"),
        ("rebuild", "1", tmp_path / "again"),
    ]


@pytest.mark.parametrize(
    ("password", "key", "cause"),
    [
        (None, None, "none is set"),
        ("me:wrong-41c9", None, "refused the password in PREFECT_API_AUTH_STRING"),
        (None, "wrong-41c9", "refused the key in PREFECT_API_KEY"),
    ],
)
def test_a_missing_or_wrong_password_is_refused_before_anything_is_done(first, tmp_path, password, key, cause):
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_KEY, temporary_settings

    before = (first.root / "params.yaml").read_bytes()
    with temporary_settings({PREFECT_API_AUTH_STRING: password, PREFECT_API_KEY: key}):
        for command in commands(tmp_path):
            message = first.refusal(*command)
            assert cause in message and "41c9" not in message
        assert cause in Cli(tmp_path / "new", first.env).refusal("run")
    assert (first.root / "params.yaml").read_bytes() == before and not list(tmp_path.iterdir())


def test_an_address_that_is_no_prefect_server(tmp_path, prefect_env, file_server):
    for url in (prefect_env["PREFECT_API_URL"].removesuffix("/api"), file_server.url, "nonsense"):
        result = Cli(tmp_path / "new", {"PREFECT_API_URL": url}).invoke("run")
        assert result.exit_code == 1 and "No Prefect server answers" in result.stderr


@pytest.mark.parametrize("chosen_by", ["server", "setting"])
def test_results_stay_in_the_workspace_whatever_the_default_storage(cached, tmp_path, chosen_by):
    from prefect import get_client
    from prefect.filesystems import LocalFileSystem
    from prefect.settings import PREFECT_API_URL, PREFECT_DEFAULT_RESULT_STORAGE_BLOCK, temporary_settings

    (theirs := tmp_path / "theirs").mkdir()
    settings, results = {PREFECT_API_URL: cached.env["PREFECT_API_URL"]}, Workspace.at(cached.root).results
    if chosen_by == "setting":
        settings[PREFECT_DEFAULT_RESULT_STORAGE_BLOCK] = "local-file-system/theirs"
    with temporary_settings(settings), get_client(sync_client=True) as client:
        block = LocalFileSystem(basepath=str(theirs)).save("theirs", overwrite=True)
        if chosen_by == "server":
            client.update_server_default_result_storage(block)
        try:
            assert not cached.run()["computed"]
            next(results.glob("head-*")).unlink()
            assert list(cached.run()["computed"]) == ["head"] and list(results.glob("head-*"))
            assert "one of" in cached.refusal("audit", "--model", "7")  # Prefect stores a failure too
        finally:
            client.clear_server_default_result_storage()
    assert not contents(theirs)


@pytest.mark.parametrize("own_server", [False, True])
def test_windows_is_refused_before_anything_is_done(first, tmp_path, monkeypatch, own_server):
    env, before = first.env if own_server else {}, (first.root / "params.yaml").read_bytes()
    monkeypatch.setattr(prefect_server, "sys", type("System", (), {"platform": "win32"}))
    for command in commands(tmp_path):
        assert "WSL" in Cli(first.root, env).refusal(*command)
    for command in ("init", "run"):
        assert "WSL" in Cli(tmp_path / "new", env).refusal(command)
    with pytest.raises(UserError, match="WSL"):
        prefect_server.EmbeddedServer(tmp_path / "home")
    assert (first.root / "params.yaml").read_bytes() == before and not list(tmp_path.iterdir())
