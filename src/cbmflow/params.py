"""The settings in params.yaml: one section a step."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from ruamel.yaml import YAML, YAMLError

from cbmflow.errors import UserError, suggest

Cosine = Annotated[float, Field(ge=-1, le=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class DataParams(Section):
    path: str | None = None
    label: str | None = None
    val: float = Field(default=0.15, gt=0, lt=0.5)
    test: float = Field(default=0.15, gt=0, lt=0.5)
    copies: Literal["similar", "exact"] = "similar"


class ConceptParams(Section):
    file: str | None = None
    conceptnet: str | None = None
    with_llm: bool = False
    domain: str | None = None
    samples: int = Field(default=2, ge=1, le=20)
    second_round: int = Field(default=0, ge=0, le=1000)


class LlmParams(Section):
    model: str | None = None
    timeout: float = Field(default=60, gt=0)
    retries: int = Field(default=4, ge=0)
    concurrency: int = Field(default=8, ge=1, le=256)


class FilterParams(Section):
    max_length: int = Field(default=30, ge=1)
    class_similarity: Cosine = 0.85
    concept_similarity: Cosine = 0.9
    presence: Cosine | Literal["auto"] = "auto"
    agreement: Cosine | Literal["auto"] = "auto"


class BackboneParams(Section):
    model: str = "open_clip:ViT-B-32/openai"
    checkpoint: str | None = None
    layer: str | None = None
    pool: Literal["mean", "max", "cls"] = "mean"
    precision: Literal["auto", "fp32"] = "auto"

    @property
    def is_stock(self) -> bool:
        """Whether a hub holds it as it is used."""
        return self.model.startswith(("open_clip:", "timm:")) and not (
            self.checkpoint or self.layer or self.pool != "mean"
        )


class TeacherParams(Section):
    model: str = "open_clip:ViT-B-32/openai"
    precision: Literal["auto", "fp32"] = "auto"
    template: str = Field(default="{}", pattern=r"\{\}")
    min_gain: float = Field(default=0.01, ge=0, le=1)


class LayerParams(Section):
    recipe: Literal["fast", "adam"] = "fast"
    steps: int = Field(default=200, ge=0)
    enough_agreement: float = Field(default=0.85, gt=0, le=1)


class HeadParams(Section):
    nec: float = Field(default=10, ge=1)
    lam: float | None = Field(default=None, gt=0)
    alpha: float = Field(default=0.99, gt=0, le=1)
    refit: bool = True
    class_weight: Literal["balanced"] | None = None


class AuditParams(Section):
    examples: int = Field(default=6, ge=0)
    lime_samples: int = Field(default=256, ge=64, le=100_000)
    controls: bool = True
    photos: bool = True
    remote_photos: bool = False
    intended_use: str | None = None


class PromotionParams(Section):
    review: bool = False
    margin: float = Field(default=0.01, ge=0, le=1)
    class_drop: float = Field(default=0.3, ge=0, le=1)
    relabelled: float = Field(default=0.2, ge=0, le=1)
    min_images: int = Field(default=30, ge=1)


class ScheduleParams(Section):
    cron: str | None = None
    timezone: str = "UTC"
    audit_data: str | None = None
    audit_cron: str | None = None


class DaskParams(Section):
    address: str | None = None
    workers: int = Field(default=2, ge=1, le=256)
    timeout: float = Field(default=120, gt=0)


class RegistryParams(Section):
    name: str = Field(default="cbmflow", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")


class Params(Section):
    seed: int = Field(default=0, ge=0, lt=2**32)
    runner: Literal["local", "dask"] = "local"
    data: DataParams = DataParams()
    concepts: ConceptParams = ConceptParams()
    llm: LlmParams = LlmParams()
    filters: FilterParams = FilterParams()
    backbone: BackboneParams = BackboneParams()
    teacher: TeacherParams = TeacherParams()
    layer: LayerParams = LayerParams()
    head: HeadParams = HeadParams()
    audit: AuditParams = AuditParams()
    promotion: PromotionParams = PromotionParams()
    schedule: ScheduleParams = ScheduleParams()
    dask: DaskParams = DaskParams()
    registry: RegistryParams = RegistryParams()

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key."""
        return dict(flatten(self.model_dump()))


def flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _unknown(key: str) -> str:
    keys = Params().flat()
    by_last_part = [known for known in keys if known.rpartition(".")[2] == key]
    hint = f" Did you mean '{by_last_part[0]}'?" if by_last_part else suggest(key, keys)
    return f"Unknown parameter '{key}'.{hint or ' The parameters are: ' + ', '.join(keys) + '.'}"


class ParamsFile:
    """params.yaml with pending changes. Rendering it keeps the user's comments and order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tree: Any = Params().model_dump()
        if path.exists():
            try:
                self.tree = YAML().load(path.read_bytes()) or {}
            except YAMLError as error:
                raise UserError(f"{path} is not valid YAML. Correct it and run again.\n{error}") from None
            if not isinstance(self.tree, dict):
                raise UserError(f"{path} must hold 'key: value' lines. Correct it, or delete it to get the defaults.")

    def set(self, key: str, value: Any) -> None:
        if key not in Params().flat():
            raise UserError(_unknown(key))
        section, _, name = key.rpartition(".")
        if section and not isinstance(self.tree.get(section), dict):
            self.tree[section] = {}
        (self.tree[section] if section else self.tree)[name] = value

    def assign(self, assignments: Sequence[str]) -> None:
        """Apply ``key=value`` strings. A value takes its setting's type; ``null`` or nothing unsets it."""
        for assignment in assignments:
            key, equals, text = (part.strip() for part in assignment.partition("="))
            if not equals:
                raise UserError(f"--set needs key=value, as in --set head.nec=5, but got '{assignment}'.")
            self.set(key, None if text in ("", "null") else text)
            value = self.params().flat()[key]
            self.set(key, int(value) if isinstance(value, float) and value.is_integer() else value)

    def params(self) -> Params:
        # YAML reads a section whose lines were all removed as null.
        tree = {key: value for key, value in self.tree.items() if value is not None or key not in Params.model_fields}
        try:
            return Params.model_validate(tree)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"][:2]))
            if problem["type"] == "extra_forbidden":
                key = next(flatten({key: problem["input"]}))[0]
                if key in Params().flat():
                    section, _, name = key.partition(".")
                    raise UserError(
                        f"In {self.path}, write '{key}' as '{name}:' indented under '{section}:'."
                    ) from None
                raise UserError(f"{_unknown(key)} Correct it in {self.path}.") from None
            rule = "It should be a section of indented keys" if problem["type"] == "model_type" else problem["msg"]
            raise UserError(
                f"Parameter '{key}' cannot be {problem['input']!r}. {rule}. Change it with --set or in {self.path}."
            ) from None

    def render(self) -> bytes:
        return render(self.tree)


def render(tree: Any) -> bytes:
    out = io.BytesIO()
    yaml = YAML()
    yaml.width = 4096
    yaml.dump(tree, out)
    return out.getvalue()


def parse(text: bytes) -> dict[str, Any]:
    """What `render` wrote."""
    return YAML(typ="safe").load(text)
