"""What some tests need beside the checkout. Without it they skip, and under CI=true they fail."""

import os
import shutil
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared" / "data"


def _missing(what):
    if os.environ.get("CI") == "true":
        pytest.fail(f"{what} is missing, and CI skips no test for that", pytrace=False)
    pytest.skip(f"{what} is missing")


def file(path):
    if not path.exists():
        _missing(path)
    return path


def shared(name):
    return file(SHARED / name)


def program(*names):
    """The path of the first of these that is installed."""
    return next(filter(None, map(shutil.which, names)), None) or _missing(f"The program {names[0]}")
