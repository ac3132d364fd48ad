"""Where the commands' own progress messages go."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("cbmflow")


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
