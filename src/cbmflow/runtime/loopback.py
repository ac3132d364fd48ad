"""A tool's server in a process that never outlives this one."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx

from cbmflow.errors import CbmflowError
from cbmflow.ports import listen

_START_SECONDS = 300
_LOG_BYTES = 2**20


class LoopbackServer:
    """Starts at once and boots in the background, while the caller imports and checks other things."""

    health = "/health"
    advice = ""

    def __init__(self, name: str, factory: str, home: Path, settings: dict[str, str], port: int) -> None:
        home.mkdir(parents=True, exist_ok=True)
        self.name, self.log = name, home / "server.log"
        private = ("PREFECT_", "OPENAI_", "CBMFLOW_")
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(private)}
        program = Path(__file__).with_name("server_process.py")
        with listen(port) as listener, self.log.open("ab") as log:
            if log.tell() > _LOG_BYTES:
                log.truncate(0)
            self.address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self.process = subprocess.Popen(
                [sys.executable, "-P", str(program), factory, str(listener.fileno())],
                cwd=home,
                env=inherited | settings,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C must leave it up, to record that the run was interrupted
            )

    def wait(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(self.address + self.health, trust_env=False).is_success:
                    return
            time.sleep(0.1)
        raise CbmflowError(f"The {self.name} server did not start; see {self.log}.{self.advice}")

    def stop(self) -> None:
        self.process.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
