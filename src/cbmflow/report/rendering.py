"""What every page is rendered with. It imports nothing slow."""

import base64
import hashlib
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def environment(package: str = "cbmflow.report") -> Environment:
    loader = PackageLoader(package)
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def render(templates: Environment, name: str, script: str, /, **values: Any) -> bytes:
    """`script` is the only one that the page may run."""
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return templates.get_template(name).render(script=script, script_hash=script_hash, **values).encode()
