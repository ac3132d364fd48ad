"""How far the name of a concept can be trusted."""

from typing import Literal, get_args

Standing = Literal["confirmed", "supported", "unsupported", "unnamed"]
"""By people's answers; by the label-free test; by neither; or, for a pattern, there is no name."""
STANDINGS: tuple[Standing, ...] = get_args(Standing)


def shown_as(name: str, evidence: str) -> str:
    return f"{name} (unsupported)" if evidence == "unsupported" else name
