"""The pipeline with each of its services in another process: Dask's scheduler and workers, Prefect and MLflow."""

import json
import os
import signal
import socket
import threading
from contextlib import ExitStack

import duckdb
import pytest
from conftest import background, serving, until

# Loaded by each worker: notes every encoder that it builds and every shard that it begins.
PRELOAD = """
import os
from cbmflow.encoders import compiled, image

def noting(word, function):
    def noted(*arguments):
        with open(os.environ["WORKER_LOG"], "a") as log:
            print(word, os.getpid(), file=log)
        return function(*arguments)
    return noted

if compiled.open_compiled.__name__ != "noted":  # Dask loads this more than once
    compiled.open_compiled = noting("load", compiled.open_compiled)  # each loading of an encoder starts there
    image.Embedder.embed_all = noting("shard", image.Embedder.embed_all)
"""


def embeddings(cli):
    with duckdb.connect(cli.root / ".cbmflow" / "store.duckdb", read_only=True) as connection:
        return connection.sql("FROM embeddings ORDER BY ALL").fetchall()


@pytest.mark.long(seconds=130)
def test_a_run_on_separate_servers_survives_a_killed_worker_and_sends_mlflow_no_photos(trained, first, tmp_path):
    (remote := tmp_path / "remote").mkdir()
    (preload := tmp_path / "preload.py").write_text(PRELOAD)
    (log := tmp_path / "workers.log").touch()
    env = {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{remote}/mlflow.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(remote),
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
        "WORKER_LOG": str(log),
    }
    private = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"

    def noted(word):
        return [int(line.split()[1]) for line in log.read_text().splitlines() if line.startswith(word)]

    with ExitStack() as stack:
        card = tmp_path / "scheduler.json"
        stack.enter_context(background("dask", "scheduler", *private, "--port", "0", "--scheduler-file", card))
        address = json.loads(until(lambda: card.exists() and card.read_text()))["address"]
        for _ in range(2):
            options = "--no-nanny", "--nthreads", "1", "--memory-limit", "0", "--preload", preload
            stack.enter_context(background("dask", "worker", address, *private, *options, env=env))
        mlflow = serving("uvicorn", "mlflow.server.fastapi_app:app", cwd=remote, env=env)
        trained.env["MLFLOW_TRACKING_URI"] = stack.enter_context(mlflow)

        (trained.root / ".cbmflow" / "store.duckdb").unlink()
        killer = threading.Thread(target=lambda: os.kill(until(lambda: noted("shard"))[0], signal.SIGKILL))
        killer.start()
        outcome = trained.run(runner="dask", dask__address=address, audit__examples=1, audit__lime_samples=64)
        killer.join()
        assert trained("predict", outcome["example"])[0]["label"] in outcome["classes"]
        assert trained("audit")["accuracy"] == outcome["accuracy"]
        assert [row["aliases"] for row in trained("history")] == [["challenger", "champion"]]

    assert embeddings(trained) == embeddings(first) and outcome["model_id"] == first.outcome["model_id"]
    assert len(noted("load")) == len(set(noted("load"))) == 2 and len(noted("shard")) > 2
    assert (trained.root / outcome["report"]).read_text().count("What the model saw") == 1
    sent = [path.read_text() for path in remote.rglob("audit.html") if "templates" not in path.parts]
    assert len(sent) == 2
    for page in sent:
        assert "leaves photos out" in page and "data:image/webp" not in page and "What the model saw" not in page


def test_a_cluster_is_needed_only_when_there_is_work(trained):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        assert trained.run(runner="dask", dask__address=address, dask__timeout=1)["version"] == 1
        (trained.root / ".cbmflow" / "store.duckdb").unlink()
        result = trained.invoke("run")
    assert result.exit_code == 1 and "Check dask.address" in result.stderr
