"""SeaweedFS's S3 server on loopback, with one bucket."""

import json
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
import needs
from botocore.exceptions import BotoCoreError, ClientError
from conftest import until

BUCKET = "bucket"
# An administrator's upload would create a missing bucket.
_RIGHTS = {"admin": ["Admin"], "writer": ["Read", "List", "Write"], "reader": ["Read", "List"]}


def keys(user):
    return {"AWS_ACCESS_KEY_ID": f"{user}-key-5d1c", "AWS_SECRET_ACCESS_KEY": f"{user}-secret-5d1c"}


class S3Server:
    def __init__(self, url):
        self.url = url
        key, secret = keys("admin").values()
        self.client = boto3.Session(key, secret, region_name="us-east-1").client("s3", endpoint_url=url)

    def is_up(self):
        with suppress(BotoCoreError, ClientError):
            return self.client.list_buckets()

    def takes_files(self):
        with suppress(BotoCoreError, ClientError):
            return self.client.put_object(Bucket=BUCKET, Key="first", Body=b"first")

    def files(self, prefix):
        listing = self.client.list_objects_v2(Bucket=BUCKET, Prefix=prefix)
        return [entry["Key"] for entry in listing.get("Contents", []) if not entry["Key"].endswith("/")]


def _free_ports(names):
    with ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}


@contextmanager
def s3_server(folder):
    identities = [
        {"name": user, "actions": rights, "credentials": [{"accessKey": key, "secretKey": secret}]}
        for user, rights in _RIGHTS.items()
        for key, secret in [keys(user).values()]
    ]
    (folder / "users.json").write_text(json.dumps({"identities": identities}))
    parts = ("master", "volume", "filer", "s3")
    ports = _free_ports(f"{part}.{port}" for part in parts for port in ("port", "port.grpc"))
    command = [
        needs.program("weed"),
        *("server", "-dir=.", "-ip=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=64"),
        *("-volume.max=50", "-s3", "-s3.config=users.json", "-s3.port.iceberg=0"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env={}, stdout=log, stderr=log)
    try:
        server = S3Server(f"http://127.0.0.1:{ports['s3.port']}")
        until(lambda: process.poll() is not None or server.is_up())
        assert process.poll() is None, (folder / "server.log").read_text()
        server.client.create_bucket(Bucket=BUCKET)
        until(server.takes_files)
        yield server
    finally:
        process.kill()
        process.wait()
        for port in ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()
