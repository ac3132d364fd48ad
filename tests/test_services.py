"""The commands that keep running, as real processes."""

import base64
import os
import signal
import socket

import httpx
import pandas as pd
import pytest
from conftest import add_images, are_gone, background, family, listening_on, ready, until
from mlflow.utils.proto_json_utils import dump_input_data
from starlette.testclient import TestClient

import cbmflow
from cbmflow import serving
from cbmflow.stores.workspace import Workspace

OWN_SERVER = {"PREFECT_API_URL": ""}


@pytest.mark.long(seconds=190)
def test_a_schedule_fires_and_the_server_follows_the_new_champion(trained, webhook):
    trained.run(promotion__min_images=5, promotion__margin=0.25)
    image, where = trained.photos / "stop sign" / "001.jpg", ("-w", trained.root, "--json")
    request = {"inputs": [base64.b64encode(image.read_bytes()).decode()]}
    with (
        background("cbmflow", "serve", *where, "--port", "0") as server,
        background("cbmflow", "schedule", *where, "--cron", "* * * * * */10", env=OWN_SERVER) as scheduler,
    ):
        with Workspace.at(trained.root).locked():  # as a manual run does
            url, deployments = ready(server)["url"], ready(scheduler)["deployments"]
            assert [entry["name"] for entry in deployments] == ["cbmflow-train/cbmflow", "cbmflow-audit/cbmflow"]
            assert "already running" in trained.invoke("schedule").stderr
            add_images(trained.photos, 1)

        def served():
            return httpx.post(url, json=request, timeout=60).raise_for_status().json()["predictions"][0]

        answer = until(lambda: (answer := served())["version"] == 2 and answer)
        assert trained("predict", image) == [{"path": str(image)} | {k: v for k, v in answer.items() if k != "version"}]
        until(lambda: len(list(trained.root.glob("versions/*.json"))) == 2)
        processes = family(scheduler)
        assert listening_on(processes + family(server)) == {"127.0.0.1"}
        trained("promote", "1")
        until(lambda: served()["version"] == 1)
        os.kill(scheduler.pid, signal.SIGKILL)
        until(lambda: are_gone(processes))
        server.send_signal(signal.SIGINT)
        assert server.wait() == 0

    with (
        background("cbmflow", "schedule", *where, env=OWN_SERVER) as scheduler,
        background("cbmflow", "ui", *where, env=OWN_SERVER) as ui,
    ):
        pages = ready(ui)
        assert ready(scheduler)["deployments"] == deployments and listening_on(family(ui)) == {"127.0.0.1"}
        assert "<html" in httpx.get(pages["prefect"], follow_redirects=True).text
        with httpx.Client(base_url=pages["mlflow"].partition("#")[0], timeout=60) as mlflow:
            for auth in (None, ("cbmflow", "wrong")):
                for api in ("api", "ajax-api"):
                    change = {"name": "cbmflow", "alias": "champion", "version": "2"}
                    moved = mlflow.post(f"{api}/2.0/mlflow/registered-models/alias", json=change, auth=auth)
                    deleted = mlflow.request(
                        "DELETE", f"{api}/2.0/mlflow/model-versions/delete", json=change, auth=auth
                    )
                    assert moved.status_code == deleted.status_code == mlflow.get("", auth=auth).status_code == 401
            mlflow.auth = tuple(pages["mlflow_password"].split(":"))
            assert "<html" in mlflow.get("").raise_for_status().text
            assert len(mlflow.get("api/2.0/mlflow/model-versions/search").json()["model_versions"]) == 2

        def prefect(kind):
            auth, api = tuple(pages["prefect_password"].split(":")), pages["prefect"] + "/api"
            return httpx.post(f"{api}/{kind}/filter", json={}, auth=auth, timeout=60).raise_for_status().json()

        until(lambda: "Unchanged" in [run["state_name"] for run in prefect("flow_runs")])
        assert any("Registered version 2" in artifact["data"] for artifact in prefect("artifacts"))
        scheduler.send_signal(signal.SIGTERM)
        assert scheduler.wait() == 0
    assert [row["aliases"] for row in trained("history")] == [["champion"], ["challenger"]]


def test_mistakes(trained):
    assert "--cron" in trained.refusal("schedule")
    assert "no cron expression" in trained.refusal("schedule", "--cron", "weekly")
    assert "no time zone" in trained.refusal("schedule", "--cron", "0 3 * * 1", "--timezone", "Paris")
    assert "does not exist" in trained.refusal("schedule", "--cron", "0 3 * * 1", "--audit-data", "nowhere")
    assert "0 3" not in (trained.root / "params.yaml").read_text()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in trained.refusal("serve", "--port", taken.getsockname()[1])


@pytest.fixture(scope="module")
def client(first):
    model = cbmflow.load("models:/cbmflow@champion", first.root)
    return TestClient(serving.application(lambda: (1, model)), "http://localhost")


def test_every_layout_of_the_scoring_protocol(first, client):
    labels = ["stop sign", "warning sign"]
    images = [(first.photos / label / "001.jpg").read_bytes() for label in labels]
    texts = [base64.encodebytes(image).decode() for image in images]
    bodies = [
        {"inputs": texts},
        {"inputs": {"image": texts}},
        {"instances": [{"image": {"b64": text}} for text in texts]},
        {"dataframe_records": [{"image": text} for text in texts]},
    ]
    replies = [client.post("/invocations", json=body) for body in bodies]
    for kind, body in {
        "application/json": dump_input_data(pd.DataFrame({"image": texts})),  # as MLflow's own clients write it
        "text/csv; charset=utf-8": pd.DataFrame({"image": texts}).to_csv(index=False),
    }.items():
        replies.append(client.post("/invocations", content=body, headers={"Content-Type": kind}))
    rows = replies[0].json()["predictions"]
    assert [row["label"] for row in rows] == labels and all(reply.json() == {"predictions": rows} for reply in replies)
    (cut,) = client.post("/invocations", json={"inputs": texts[:1], "params": {"top": 1}}).json()["predictions"]
    assert cut["bias"] + cut["rest"] + cut["contributions"][0]["contribution"] == pytest.approx(rows[0]["logit"])


def test_a_bad_request_is_told_why(client, monkeypatch):
    for body, words in [
        ({"images": []}, "exactly one of the keys"),
        ({"inputs": ["photo.jpg"]}, "Image 1 is not base64"),
        ({"inputs": ["aGVsbG8="]}, "Cannot read image 1"),
        ({"inputs": [[1, 2]]}, "not one column"),
        ({"dataframe_split": {"data": [["a", "b"]]}}, "A row has 2 values"),
        ({"inputs": [], "params": {"top": "3"}}, "only parameter"),
    ]:
        reply = client.post("/invocations", json=body)
        assert reply.status_code == 400 and words in reply.json()["message"]
    assert client.post("/invocations", content="{", headers={"Content-Type": "application/json"}).status_code == 400
    assert client.post("/invocations", content="x").status_code == 415
    assert client.get("/ping", headers={"Host": "example.com"}).status_code == 400
    monkeypatch.setattr("cbmflow.limits.REQUEST_BYTES", 10)
    assert client.post("/invocations", json={"inputs": ["x" * 10]}).status_code == 413
