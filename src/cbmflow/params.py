"""The settings in params.yaml: one section a step. docs/parameters.md is generated from their docstrings."""

import copy
import functools
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo
from ruamel.yaml import YAML, YAMLError

from cbmflow import limits
from cbmflow.errors import UserError, suggest

Cosine = Annotated[float, Field(ge=-1, le=1)]
PathText = Annotated[str | None, "path"]
"""On a command line it is meant from the current folder, and in params.yaml from the workspace."""
_TEXT = (str, str | None)
SIGLIP = "open_clip:ViT-B-16-SigLIP/webli"
CLIP = "open_clip:ViT-B-32/openai"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and kind is not bool:
            raise ValueError("It is not a setting that is true or false")
        return value.strip().lower() if isinstance(value, str) and kind not in _TEXT else value


class DataParams(Section):
    path: PathText = None
    """The [data](data.md): a folder, a file or the URL of an archive; none means the synthetic sample."""
    inside: str | None = None
    """The folder or table to read in an [archive](data.md#archives); none means all of it."""
    classes_from: Literal["auto", "folders", "subfolders", "filenames"] = "auto"
    """`auto` prefers a table that lists the images; or [`folders`, `subfolders`, `filenames`](data.md#settling-it)."""
    ignore: str | None = None
    """Folders and labels to leave out, as in `unknown,old`."""
    literal: bool = False
    """True takes each folder and label for a class as it is written, such as `-1`, `no_label` or `part_1`."""
    folder: str | None = None
    """Where a [table](data.md#tables)'s paths start, from the table's own folder; none means there."""
    image: str | None = None
    """A table's column of paths; none means `path`, or a usual name such as `file`."""
    label: str | None = None
    """The column of classes in a table or Parquet; none means `label`, or a usual name such as `class`."""
    group: str | None = None
    """A table's column whose values never span splits; none means `group`, if it has one."""
    split: str | None = None
    """A table's column of splits; none looks for one, and the word `none` uses no column."""
    split_names: str | None = None
    """What your own names or numbers for splits mean, as in `0:train,1:val,2:test`."""
    names: PathText = None
    """A file that [names the classes](data.md#class-names) whose labels are codes."""
    names_start: int | None = None
    """The label that the first of those names is for, such as 1; none means as the file has it, or 0."""
    bit_depth: int | None = Field(default=None, ge=8, le=16)
    """The bits that files of 16 or 32 are [scaled from](data.md#bit-depth); none works it out."""
    max_skipped: float = Field(default=0.2, ge=0, le=1)
    """The share of files that may be missing or unreadable before a run stops."""
    val: float = Field(default=0.15, gt=0, lt=0.5)
    """The share of each class that new images fill validation up to."""
    test: float = Field(default=0.15, gt=0, lt=0.5)
    """The same for test."""
    copies: Literal["similar", "exact"] = "similar"
    """What must share a split: pictures that look the same, or only `exact` copies. See [Splits](data.md#splits)."""

    @field_validator("split_names")
    @classmethod
    def _names_splits(cls, value: str | None) -> str | None:
        if value and not all(re.fullmatch(r".+:\s*(train|val|test)\s*", pair, re.I) for pair in value.split(",")):
            raise ValueError("Write it as in 0:train,1:val,2:test")
        return value

    @property
    def own_splits(self) -> dict[str, str]:
        pairs = (pair.rpartition(":") for pair in self.split_names.split(",")) if self.split_names else ()
        return {name.strip(): split.strip().lower() for name, _, split in pairs}

    @property
    def ignored(self) -> set[str]:
        return {name.strip() for name in (self.ignore, *self.ignore.split(","))} - {""} if self.ignore else set()


class ConceptParams(Section):
    file: PathText = None
    """Your own list, in place of the LLM."""
    conceptnet: PathText = None
    """A dump of ConceptNet's assertions, in place of the LLM."""
    with_llm: bool = False
    """True asks the LLM beside those two."""
    domain: str | None = None
    """A few words on what the images show, such as `steel surfaces`; none [works it out](concepts.md#the-domain)."""
    labels: PathText = None
    """A table of [your answers](review.md#a-table-of-answers): `path`, and 1, 0 or blank under each concept."""
    judge: str | None = None
    """A [vision model](review.md#a-judge) that answers in a person's place. Images are sent to its server."""
    judge_images: int = Field(default=48, ge=24, le=10_000)
    """The training images that the judge is shown, each once for every concept."""
    patterns: bool = True
    """Let the head use [unnamed patterns](evidence.md#patterns) where names fall short."""
    samples: int = Field(default=2, ge=1, le=20)
    """Answers to each of a class's three questions, and to each of a second round."""
    second_round: int = Field(default=0, ge=0, le=1000)
    """How many confused pairs of classes to [ask about again](concepts.md#a-second-round)."""


class LlmParams(Section):
    model: str | None = None
    """None means `gpt-6-luna` on a server, and `HuggingFaceTB/SmolLM2-1.7B-Instruct` when embedded."""
    timeout: float = Field(default=60, gt=0)
    """Seconds for one request to a server."""
    retries: int = Field(default=4, ge=0)
    """Further tries after a time-out, rate limit or server error."""
    concurrency: int = Field(default=8, ge=1, le=256)
    """Requests under way at once."""


class FilterParams(Section):
    max_length: int = Field(default=30, ge=1)
    """Filter 1: characters. It spares your own phrases."""
    class_similarity: Cosine = 0.85
    """Filter 2: text similarity to a class name."""
    concept_similarity: Cosine = 0.9
    """Filter 3: text similarity to another concept."""
    presence: Cosine | Literal["auto"] = "auto"
    """Filter 4: a number, or `auto` ([method](method.md#filters))."""
    agreement: Cosine | Literal["auto"] = "auto"
    """Filter 5: a number, or `auto`."""


class BackboneParams(Section):
    model: str = SIGLIP
    """From open_clip, timm, Hugging Face, torchvision or [your own code](backbones.md)."""
    checkpoint: PathText = None
    """Your own weights for it."""
    layer: str | None = None
    """The module whose output is used; none means its pooled features."""
    pool: Literal["mean", "max", "cls"] = "mean"
    """How a map or tokens become a vector; or `max`, `cls`."""
    view: Literal["auto", "whole", "crop"] = "auto"
    """`whole` squeezes all of an image in; `crop` is its library's way; `auto` is `whole` for a stock CLIP."""
    precision: Literal["auto", "fp32"] = "auto"
    """`auto` uses 8 or 16 bits if they pass the [fidelity check](speed.md#precision); `fp32` never does."""

    @property
    def is_stock(self) -> bool:
        """Whether a hub holds it as it is used."""
        return self.model.startswith(("open_clip:", "hf-hub:", "timm:")) and not (
            self.checkpoint or self.layer or self.pool != "mean"
        )


class TeacherParams(Section):
    model: str = SIGLIP
    """The CLIP or SigLIP model that scores concepts; when it is also the backbone, images are embedded once."""
    second: str | None = "auto"
    """The one that [tests each name](evidence.md#the-test); `auto` takes another family, and `none` tests no name."""
    precision: Literal["auto", "fp32"] = "auto"
    """As for the backbone."""
    template: str | None = Field(default=None, pattern=r"\{\}")
    """Wraps each concept, as in `a flower with {}`; none names the domain."""
    contrast: bool = True
    """Score a concept [against its alternatives](method.md#scores); false scores the phrase alone."""
    min_gain: float = Field(default=0.01, ge=0, le=1)
    """The agreement that doubling the [teacher's images](speed.md#the-teacher) must be expected to gain; 0 gives it all
    of them."""

    @property
    def second_model(self) -> str | None:
        choice = (self.second or "none").strip().lower()
        if choice == "auto":
            return CLIP if "siglip" in self.model.lower() else SIGLIP
        return None if choice in ("none", "false", "off") else self.second


class LayerParams(Section):
    recipe: Literal["fast", "adam"] = "fast"
    """Or `adam`, the [paper's](method.md#the-papers-recipe), which ignores the next two."""
    steps: int = Field(default=200, ge=0)
    """The most cos-cubed steps."""
    enough_agreement: float = Field(default=0.85, gt=0, le=1)
    """The held-out agreement with CLIP at which the concept layer stops; 1 trains it as far as it goes."""


class HeadParams(Section):
    rules: Literal["sensible", "free"] = "sensible"
    """`sensible` [counts a concept](evidence.md#rules) only where present, for a class that shows it; or `free`."""
    nec: Annotated[float, Field(ge=1)] | Literal["auto"] = "auto"
    """Weights per class, on average, if so many can be used; `auto` takes the fewest that do about as well as any."""
    lam: float | None = Field(default=None, gt=0)
    """The elastic net's λ, in place of `head.nec`."""
    alpha: float = Field(default=0.99, gt=0, le=1)
    """The L1 share of the elastic net."""
    refit: bool = True
    """Prune, swap and refit; false keeps the elastic net's own weights, and may fall just short of `head.nec`."""
    class_weight: Literal["auto", "balanced", "none"] = "auto"
    """`auto`, or nothing, [lifts a rare class](method.md#rare-classes); `balanced` weights the loss so that every class
    counts the same; `none` does neither."""

    @field_validator("class_weight", mode="before")
    @classmethod
    def _auto_if_empty(cls, value: Any) -> Any:
        return "auto" if value is None else value

    def for_estimator(self) -> dict[str, Any]:
        return self.model_dump() | {"class_weight": None if self.class_weight == "none" else self.class_weight}


class UnknownParams(Section):
    share: float = Field(default=0.01, ge=0, le=0.5)
    """The share of familiar images that may be [declined](unknown.md) as unlike the training images; 0 is off."""


class AuditParams(Section):
    examples: int = Field(default=6, ge=0)
    """Images that get LIME, occlusion and concept maps; may be 0."""
    lime_samples: int = Field(default=256, ge=64, le=100_000)
    """The most perturbed images for each try at a LIME map, which takes 64 to settle; the other maps add about 80."""
    outlined: int = Field(default=32, ge=0)
    """Concept pictures that get a box around where the concept is; each takes ten perturbed images."""
    backgrounds: bool = True
    """Test whether the model [relies on backgrounds](audit.md#backgrounds)."""
    controls: bool = True
    """Train the sparse probe and the two controls, each of which takes as long as the head."""
    photos: bool = True
    """False leaves every photo out of every page."""
    remote_photos: bool = False
    """True sends the page with photos to `MLFLOW_TRACKING_URI` too."""
    intended_use: str | None = None
    """Your statement of what the model is for, shown on the report's first screen."""


class PromotionParams(Section):
    review: bool = False
    """True holds every model for a person, the first too ([the gate](retraining.md#the-gate))."""
    margin: float = Field(default=0.01, ge=0, le=1)
    """How much [worse](retraining.md#no-worse) than the champion, and the best past champion, a model may be."""
    class_drop: float = Field(default=0.3, ge=0, le=1)
    """The share of its right answers that a class may lose."""
    relabelled: float = Field(default=0.2, ge=0, le=1)
    """The share of a class that may be relabelled without a hold."""
    evidence_drop: float = Field(default=0.25, ge=0, le=1)
    """The share of the decisions that may move from names that hold to others, without a hold."""
    min_images: int = Field(default=30, ge=1)
    """The fewest comparable validation images that the gate decides on."""


class ScheduleParams(Section):
    cron: str | None = None
    """When [`cbmflow schedule`](retraining.md#schedules) retrains; these four are read when it starts."""
    timezone: str = "UTC"
    """Of both cron expressions."""
    audit_data: str | None = None
    """The images that it audits the champion on; none means the test split."""
    audit_cron: str | None = None
    """When it audits; none means at `schedule.cron` if there is `schedule.audit_data`."""


class DaskParams(Section):
    address: str | None = None
    """A Dask scheduler; none starts a cluster on this machine."""
    workers: int = Field(default=2, ge=1, le=256)
    """The processes of that local cluster."""
    timeout: float = Field(default=120, gt=0)
    """Seconds to wait while the cluster has no worker."""


class RegistryParams(Section):
    name: str = Field(default="cbmflow", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")
    """The MLflow experiment and model; change it when workspaces share a server."""


class Params(Section):
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds new images' splits, LLM sampling, training and the audit."""
    runner: Literal["local", "dask"] = "local"
    """`dask` [spreads](scaling.md) embedding and the audit's cases over a cluster."""
    data: DataParams = DataParams()
    concepts: ConceptParams = ConceptParams()
    llm: LlmParams = LlmParams()
    filters: FilterParams = FilterParams()
    backbone: BackboneParams = BackboneParams()
    teacher: TeacherParams = TeacherParams()
    layer: LayerParams = LayerParams()
    head: HeadParams = HeadParams()
    unknown: UnknownParams = UnknownParams()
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


def fields() -> dict[str, FieldInfo]:
    """Every setting's declaration under its dotted key."""
    found: dict[str, FieldInfo] = {}
    for name, field in Params.model_fields.items():
        if isinstance(field.default, Section):
            found |= {f"{name}.{key}": inner for key, inner in type(field.default).model_fields.items()}
        else:
            found[name] = field
    return found


def paths_among(settings: dict[str, Any]) -> dict[str, str]:
    """Those of the `settings`, by dotted key, that name a file or a folder."""
    return {key: settings[key] for key, field in fields().items() if "path" in field.metadata and settings.get(key)}


def _unknown(key: str) -> str:
    keys = Params().flat()
    by_last_part = [known for known in keys if key.lower() in (known, known.rpartition(".")[2])]
    hint = f" Did you mean '{by_last_part[0]}'?" if by_last_part else suggest(key.lower(), keys)
    return f"Unknown parameter '{key}'.{hint or ' The parameters are: ' + ', '.join(keys) + '.'}"


@functools.lru_cache(maxsize=4)
def _loaded(text: str) -> tuple[Any, Any]:
    """With its comments, and with every value as it was typed. A run reads the file many times."""
    return YAML().load(text) or {}, YAML(typ="base").load(text)


class ParamsFile:
    """params.yaml with pending changes. Rendering it keeps the user's comments and order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tree: Any = Params().model_dump()
        if path.exists():
            limits.check_bytes(path, path.stat().st_size, limits.PARAMS_BYTES)
            try:
                text = path.read_text(encoding="utf-8-sig")  # DVC reads it too, and takes nothing else
                self.tree, typed = copy.deepcopy(_loaded(text))
            except UnicodeError:
                raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8, and run again.") from None
            except (YAMLError, ValueError, RecursionError) as error:
                spaces = ", with plain spaces for its tabs and no-break spaces," if set(text) & {"\t", "\xa0"} else ""
                raise UserError(f"{path} is not valid YAML. Correct it{spaces} and run again.\n{error}") from None
            if not isinstance(self.tree, dict):
                raise UserError(f"{path} must hold 'key: value' lines. Correct it, or delete it to get the defaults.")
            self._keep_text(typed)

    def _keep_text(self, typed: Any) -> None:
        """A folder called 007, 2024.10 or 2024-10-01 is no number or date."""
        for key, field in fields().items():
            section, _, name = key.partition(".")
            if field.annotation not in _TEXT or not isinstance(values := self.tree.get(section), dict):
                continue
            if not isinstance(values.get(name), str | None) and isinstance(text := typed[section].get(name), str):
                values[name] = text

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
            rule = (
                "It should be a section of indented keys"
                if problem["type"] == "model_type"
                else problem["msg"].removeprefix("Value error, ")
            )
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
