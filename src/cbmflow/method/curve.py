"""Accuracy against the count of concepts a class."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CurvePoint:
    nec: float
    accuracy: float
