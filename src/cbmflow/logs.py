"""Where the commands' own progress messages go."""

import logging
import sys

log = logging.getLogger("cbmflow")


def to_standard_error() -> None:
    log.handlers = [logging.StreamHandler(sys.stderr)]
    log.propagate = False
    logging.raiseExceptions = False  # or Prefect adds to our one message that it could not store the log
    log.setLevel(logging.INFO)
