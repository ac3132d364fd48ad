"""Where the commands' own progress messages go."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("cbmflow")

# The libraries' own logs would bury ours, and Prefect's would print a traceback for a user's mistake.
_ENVIRONMENT = {
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "MLFLOW_UV_AUTO_DETECT": "false",  # or it copies the current folder's uv project into the model
    # With MLflow's seven retries, a server that is down means four silent minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
}


def quieten_libraries() -> None:
    """They read these when they are imported."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def to_standard_error() -> None:
    log.handlers = [logging.StreamHandler(sys.stderr)]
    log.propagate = False
    logging.raiseExceptions = False  # or Prefect adds to our one message that it could not store the log
    log.setLevel(logging.INFO)


@contextmanager
def without_requests() -> Iterator[None]:
    """Below warnings, httpx logs each whole address, and httpcore the headers that name where a redirect leads."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.INFO))
    try:
        yield
    finally:
        logging.disable(before)
