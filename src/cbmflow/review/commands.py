"""Run a cbmflow command for the page. It has a process of its own, so that the page stays quick."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from cbmflow.errors import CbmflowError
from cbmflow.stores.workspace import Workspace

_LAST_LINES = 6


class Command:
    def __init__(self, workspace: Workspace, *words: str) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="cbmflow-review-")
        self._output, self._log = Path(self._folder.name, "output"), Path(self._folder.name, "log")
        with self._output.open("wb") as output, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cbmflow", *words, "--workspace", str(workspace.root), "--json"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
            )

    def progress(self) -> list[str]:
        """What it last said. Of a progress bar, only the latest state."""
        lines = (line.rpartition(b"\r")[2].decode(errors="replace") for line in self._log.read_bytes().split(b"\n"))
        return [re.sub(r"\|.*\|", "", line).strip() for line in lines if line.strip()][-_LAST_LINES:]

    def result(self) -> dict[str, Any]:
        """Waits for its end."""
        code, printed = self._process.wait(), self._output.read_bytes()
        result = json.loads(printed) if printed else {}
        if code or not result:
            said = " ".join(self.progress()[-1:])
            raise CbmflowError(result.get("error") or f"It stopped early. Your answers are saved, so try again. {said}")
        return result

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()
