"""The registered model behind MLflow's own server, and in its Python interface."""

import base64
import os
import socket
from contextlib import suppress

import httpx
import mlflow
import pandas as pd
import pytest
from conftest import BIN, background, until
from mlflow.exceptions import MlflowException


@pytest.fixture(scope="module")
def photos(first):
    return [first.photos / label / "000.jpg" for label in ("stop sign", "warning sign")]


@pytest.fixture(scope="module")
def expected(first, photos):
    return first("predict", *photos)


def address(first):
    return f"sqlite:///{first.root}/.cbmflow/mlflow/mlflow.db"


def briefly(predictions):
    return [(row["label"], pytest.approx(row["probability"], abs=1e-4)) for row in predictions]


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.mark.long(seconds=30)
def test_mlflow_models_serve_answers_each_layout_and_names_a_bad_image(first, photos, expected):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = "models", "serve", "-m", "models:/cbmflow@champion", "--env-manager", "local", "--port", port
    env = {"MLFLOW_TRACKING_URI": address(first), "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}

    def requests(cells):
        records = [{"photo": cell} for cell in cells]
        bodies = [
            {"inputs": cells},
            {"inputs": records},
            {"instances": cells},
            {"instances": records},
            {"dataframe_split": {"columns": ["photo"], "data": [[cell] for cell in cells]}},
            {"dataframe_records": records},
        ]
        table = {"content": pd.DataFrame(records).to_csv(index=False), "headers": {"Content-Type": "text/csv"}}
        return [*({"json": body} for body in bodies), table]

    with (
        background("mlflow", *command, env=env) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
    ):

        def is_up():
            assert server.poll() is None
            with suppress(httpx.TransportError):
                return client.get("/ping").is_success

        until(is_up)
        good = [encoded(photos[0].read_bytes()), base64.encodebytes(photos[1].read_bytes()).decode()]
        for request in requests(good):
            reply = client.post("/invocations", **request).raise_for_status().json()
            assert [(row["label"], row["probability"]) for row in reply["predictions"]] == briefly(expected)

        documented = client.post("/invocations", json={"inputs": good[:1], "params": {"top": 2}}).json()
        (prediction,) = documented["predictions"]
        assert prediction["contributions"] == [pytest.approx(c, abs=1e-3) for c in expected[0]["contributions"][:2]]

        for request in requests([good[0], encoded(photos[1].read_bytes()[:900])]):
            reply = client.post("/invocations", **request)
            assert reply.status_code == 400 and reply.json()["message"].startswith("Image 2: Cannot read")
        for request in requests([good[0], str(photos[0])]):  # a path is never opened
            assert client.post("/invocations", **request).status_code == 400


def test_in_python_it_takes_bytes_or_base64(first, photos, expected, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address(first))
    model = mlflow.pyfunc.load_model("models:/cbmflow@champion")
    images = [photo.read_bytes() for photo in photos]
    for given in (images, pd.DataFrame({"any name": images}), list(map(encoded, images))):
        table = model.predict(given)
        assert list(table) == ["label", "probability", "unknown", "nearest"]
        assert list(zip(table.label, table.probability, strict=True)) == briefly(expected)
        assert list(table.nearest) == list(table.label) and not table.unknown.any()

    text_image = b"P2\n8 8\n255\n" + b"100 " * 61 + b"10 10 10"
    assert base64.b64decode(b"".join(text_image.split()), validate=True)  # it could pass for base64
    assert model.predict([text_image]).equals(model.predict([encoded(text_image)]))
    with pytest.raises(MlflowException, match="Image 2 is not base64"):
        model.predict([encoded(images[0]), "rose.jpg"])
    with pytest.raises(MlflowException, match="how many contributions"):
        model.predict(images, params={"top": -1})
