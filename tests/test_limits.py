"""Input past a limit is refused by a process that has too little memory and disk to take it in."""

import gzip
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib

import pytest
from conftest import zipped

from cbmflow import limits

CAPPED = """
import resource, shlex, sys
from click.testing import CliRunner
import cbmflow.app.run, cbmflow.data.readers.parquet_rows, cbmflow.report.tables, openpyxl
from cbmflow.cli import main

resource.setrlimit(resource.RLIMIT_FSIZE, (2**24,) * 2)
with open("/proc/self/statm") as sizes:
    resource.setrlimit(resource.RLIMIT_AS, (int(sizes.read().split()[0]) * resource.getpagesize() + 2**28,) * 2)
for line in sys.stdin:
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    print(result.exit_code, result.stderr.splitlines()[-1])
"""


def black_png(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    rows = zlib.compress(bytes((1 + -(-width // 8)) * height), 1)
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def claiming_gigabytes(name):
    data = zipped({name: bytes(2**20)}, compression=zipfile.ZIP_DEFLATED)
    return data.replace(struct.pack("<I", 2**20), struct.pack("<I", 2**32 - 2))


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_input_past_a_limit_is_refused(tmp_path, file_server):
    huge, many = tarfile.TarInfo("a/1.jpg"), range(limits.CLASSES + 1)
    huge.size, file_server.headers = 2 * limits.UNPACKED_BYTES, {"Content-Length": 2 * limits.UNPACKED_BYTES}
    written = {
        "wide.png": black_png(20_000, 20_000),
        "thin.png": black_png(1, 100_000),
        "bomb.zip": claiming_gigabytes("a/1.jpg"),
        "bomb.xlsx": claiming_gigabytes("xl/sharedStrings.xml"),
        "bomb.tgz": gzip.compress(huge.tobuf() + bytes(2**20)),
        "classes.csv": "".join(["path,label\n", *(f"{n}.png,kind {n}\n" for n in many)]).encode(),
        "concepts.txt": "".join(f"thing {n}\n" for n in range(50 * limits.CONCEPTS)).encode(),
    }
    for name, data in written.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "large").mkdir()
    for name in ("large.csv", "large.txt", "large.jpg", "large/params.yaml"):
        with (tmp_path / name).open("wb") as sparse:
            sparse.truncate(2**33)
    refusals = {
        "predict wide.png": "over 250 million pixels",
        "predict thin.png": "over 500 times",
        "explain large.jpg": "larger than 512MB",
        "run bomb.zip": "100 times its own size",
        "run bomb.tgz": "the limit is 1.00TB",
        f"run {file_server.url}/a.zip": "holds 2.00TB or more",
        "run bomb.xlsx": "the limit is 128MB",
        "run large.csv": "the limit is 512MB",
        "run classes.csv": "the limit is 10,000",
        "run --set concepts.file=concepts.txt": "over 30,000 concepts",
        "run --set concepts.file=large.txt": "the limit is 32.0MB",
        "run -w large": "the limit is 1.00MB",
    }
    done = subprocess.run(
        [sys.executable, "-c", CAPPED], cwd=tmp_path, input="\n".join(refusals), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for line, message in zip(done.stdout.splitlines(), refusals.values(), strict=True):
        assert line.startswith("2 Error:") and message in line
