"""Accuracy by the further columns of a user's table, such as a site or an age."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cbmflow.audit import measures
from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.checks.performance import far_behind
from cbmflow.audit.evidence import Evidence
from cbmflow.audit.findings import Finding
from cbmflow.audit.measures import Accuracy
from cbmflow.data.dataset import Dataset, Item
from cbmflow.prose import quoted

_FEW_VALUES = 12
_MOST_CODES = 40
_LISTED = 500
_RANGES = 4


@dataclass(frozen=True)
class Slice:
    value: str
    accuracy: Accuracy


@dataclass(frozen=True)
class Column:
    name: str
    groups: bool
    """Whether its values are the groups that never span splits."""
    distinct: int
    ranges: bool
    """Whether it holds many numbers, which are cut into quarters."""
    slices: list[Slice]
    """None are given of a column such as an ID, in which few images share a value."""
    unlisted: int


def by_column(dataset: Dataset, items: Sequence[Item], right: np.ndarray) -> list[Column]:
    """`right` says for each of `items` whether the model's answer is."""
    if not items:
        return []
    # One group's accuracy is about more images of that group, so there only copies count as one.
    units, pictures = dataset.units(items), np.array([item.group for item in items])
    found = []
    for name, values in dataset.columns.items():
        groups, cells = name == dataset.grouped_by, [values.get(item.path, "") for item in items]
        found.append(_column(name, groups, cells, right, pictures if groups else units))
    return found


def _column(name: str, groups: bool, values: list[str], right: np.ndarray, units: np.ndarray) -> Column:
    distinct = len({value.casefold() for value in values})
    # A few dozen numbers that recur are likelier to be cameras or sites than measurements.
    codes = groups or distinct <= max(_FEW_VALUES, min(_MOST_CODES, len(values) / 3))
    ranges = {} if codes else _ranges(values)
    rows, spelling = defaultdict(list), dict[str, str]()
    for row, value in enumerate(values):
        rows[ranges.get(value) or spelling.setdefault(value.casefold(), value)].append(row)
    if len(rows) > max(_FEW_VALUES, 0.8 * len(values)):
        return Column(name, groups, distinct, False, [], distinct)
    largest = sorted(rows, key=lambda value: (-len(rows[value]), value))[:_LISTED]
    slices = [Slice(value, measures.accuracy(right[rows[value]], units[rows[value]])) for value in largest]
    order = list(ranges.values())
    slices.sort(key=lambda s: order.index(s.value) if s.value in order else len(order) + s.accuracy.value)
    return Column(name, groups, distinct, bool(ranges), slices, len(rows) - len(slices))


def _number(text: str) -> float:
    try:
        # 007 is a code, and 1,234 could be either of two numbers.
        return math.nan if re.match(r"0\d|-?[1-9]\d{0,2},\d{3}$", text) else float(text.replace(",", "."))
    except ValueError:
        return math.nan


def _ranges(values: list[str]) -> dict[str, str]:
    """Each number's quarter, lowest first, unless the column has more than a few values that are none."""
    numbers = {value: number for value in set(values) if math.isfinite(number := _number(value))}
    if len(set(values)) - len(numbers) > 3:
        return {}
    edges = np.quantile([numbers[value] for value in values if value in numbers], np.arange(1, _RANGES) / _RANGES)
    quarters = defaultdict(list)
    for value in sorted(numbers, key=lambda value: (numbers[value], value)):
        quarters[int(np.searchsorted(edges, numbers[value]))].append(value)
    return {v: f"{some[0]} to {some[-1]}" if some[1:] else v for some in quarters.values() for v in some}


def findings(columns: Sequence[Column], overall: Accuracy) -> Iterator[Finding]:
    for column in columns:
        scores = {each.value: each.accuracy for each in column.slices}
        if behind := far_behind(scores, overall):
            worst = scores[behind[0]]
            yield Finding(
                "weak_slice",
                "warning",
                f"The model does far worse where '{column.name}' is {quoted(behind)} than overall. Of {worst.images} "
                f"images with '{behind[0]}', it gets {worst.right} right.",
                "See whether those images differ in their classes or their looks, and add more like them.",
            )


class SliceCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        columns = by_column(
            evidence.dataset, [item for item in evidence.test if item.label], evidence.right[evidence.known]
        )
        overall = evidence.accuracy()
        return CheckResult(findings(columns, overall) if overall else [], data={"columns": columns})
