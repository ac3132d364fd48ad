"""Where the commands' own progress messages go."""

import logging
import sys

log = logging.getLogger("cbmflow")


def to_standard_error() -> None:
    log.handlers = [logging.StreamHandler(sys.stderr)]
    log.propagate = False
    log.setLevel(logging.INFO)
