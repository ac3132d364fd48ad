"""Small data sets drawn from a description, and `cbmflow inspect` to read them with."""

import json
import re
import shlex
import zlib

import numpy as np
from click.testing import CliRunner
from PIL import Image

from cbmflow.cli import main


def photo(seed, side=24):
    """The same for the same text."""
    rng = np.random.default_rng(zlib.crc32(seed.encode()))
    return Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((side, side), Image.Resampling.BICUBIC)


def mask(seed):
    return photo(seed).convert("L").point(lambda level: 255 * (level > 128))


def expanded(pattern):
    """As a shell expands a/{b,c}/{1..3}.png."""
    if not (found := re.search(r"\{(?:(\d+)\.\.(\d+)|([^{}]*))\}", pattern)):
        return [pattern]
    choices = range(int(found[1]), int(found[2]) + 1) if found[1] else found[3].split(",")
    return [
        name for choice in choices for name in expanded(f"{pattern[: found.start()]}{choice}{pattern[found.end() :]}")
    ]


def draw(root, *parts):
    """A part is a pattern of photos, or maps patterns to text, to bytes, or to a function from a name to an image."""
    for part in parts:
        for pattern, content in part.items() if isinstance(part, dict) else [(part, photo)]:
            for name in expanded(pattern):
                (path := root / name).parent.mkdir(parents=True, exist_ok=True)
                if callable(content):
                    content(name).save(path, None if path.suffix else "PNG")
                else:
                    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def rows(header, line, numbers, labels=("moss", "fern")):
    """A table whose `line` has a number for {n} and, in turn, one of the labels for {label}."""
    lines = (line.replace("{n}", str(n)).replace("{label}", labels[n % len(labels)]) for n in numbers)
    return "\n".join(filter(None, [header, *lines])) + "\n"


def answer(*words):
    result = CliRunner().invoke(main, [*map(str, words), "--json"], catch_exceptions=False)
    document = json.loads(result.stdout)
    assert result.exit_code == (2 if "error" in document else 0)
    return document


def _inspect(data, settings):
    return answer(
        "inspect", data, *(f"--set={key if '.' in key.partition('=')[0] else f'data.{key}'}" for key in settings)
    )


def inspected(data, *settings):
    """A setting without a section is one of `data`."""
    found = _inspect(data, settings)
    assert "error" not in found, found["error"]
    return found


def refused(data, *settings):
    """The message, and what each command in it then finds. Every one of them must work."""
    found = _inspect(data, settings)
    assert "error" in found, found
    then = [answer(*shlex.split(command)[1:]) for command in re.findall(r"^  (\S*cbmflow .*)", found["error"], re.M)]
    assert not [each["error"] for each in then if "error" in each], found["error"]
    return found["error"], then


def summary(found):
    """As in "fern 4, moss 4; train 6, test 2; 3 left out"."""
    parts = [", ".join(f"{name} {count}" for name, count in found[key].items()) for key in ("classes", "given_splits")]
    return "; ".join(filter(None, [*parts, found["skipped"] and f"{len(found['skipped'])} left out"]))
