"""Progress bars, on standard error."""

import sys

from tqdm import tqdm


def progress(description: str, total: int | None, unit: str, delay: float = 0) -> tqdm:
    """A bar with the time left. In a log file it is redrawn only now and then."""
    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(
        desc=f"  {description}",
        total=total,
        unit=f" {unit}",
        unit_scale=unit == "B",
        mininterval=interval,
        delay=delay,
        file=sys.stderr,
    )
