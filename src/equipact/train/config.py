"""The settings that every recipe shares. A recipe subclasses `Config` to add its own."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from equipact.data.paths import paths_of
from equipact.errors import InputError, suggest
from equipact.user_code import names_file

Optimizer = Literal["adamw", "adam", "sgd", "soap"]
Schedule = Literal["cosine", "linear", "constant"]
Precision = Literal["32", "64", "bf16", "16", "auto"]
Share = Annotated[float, Field(ge=0, lt=1)]


def _one_or_several(value: Path | tuple[Path, ...]) -> Path | tuple[Path, ...]:
    return paths[0] if len(paths := paths_of(value)) == 1 else paths


Files = Annotated[Path | tuple[Path, ...], AfterValidator(_one_or_several)]
# These say where and for how long a run goes, not what it learns, so a resumed run may change them.
RESUMABLE = frozenset(
    {"epochs", "steps", "max_minutes", "checkpoint_seconds", "tensorboard", "audit"}
    | {"device", "processes", "nodes", "workers"}
)


class Config(BaseModel):
    """Flat settings: each field is a TOML key, and a flag with dashes for underscores.

    The first line of a subclass's docstring is its recipe's help text.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    factory_fields: ClassVar[tuple[str, ...]] = ()
    """The settings that may hold file.py:factory."""
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    prediction_suffixes: ClassVar[tuple[str, ...]] = (".csv",)
    """The kinds of file that `predict` writes."""
    predicts_files: ClassVar[bool] = False
    """Whether `predict` writes a file for each input, and so checks its outputs itself."""
    file_fields: ClassVar[tuple[str, ...]] = ()
    """The settings that describe a file, which `evaluate` and `predict` take for theirs."""
    run_fields: ClassVar[tuple[str, ...]] = ()
    """The settings that name another run, whose weights this one starts from."""
    before_added: ClassVar[Mapping[str, Any]] = {}
    """For a stored run that lacks a setting, the value that keeps the run as it was."""
    _legacy_reader: bool = PrivateAttr(False)

    seed: NonNegativeInt = 0
    """Decides the first weights, the data order and every random draw."""
    split_seed: NonNegativeInt = 0
    """Decides the held-out samples and generated data, so that runs of any seed share them."""
    samples: PositiveInt | None = None
    """Train on at most this many samples. The held-out ones stay the same."""
    epochs: PositiveInt | None = None
    """Length of the run in passes over the training set. Replaces steps."""
    steps: PositiveInt | None = None
    """Length of the run in optimizer steps. Replaces epochs."""
    batch_size: PositiveInt = 32
    """Samples per step, over all processes together."""
    optimizer: Optimizer = "adamw"
    """SOAP costs more per step than Adam, but small networks need far fewer steps with it."""
    lr: PositiveFloat = 1e-3
    """Peak learning rate."""
    momentum: Share = 0.9
    """SGD's momentum, or Adam's first beta."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay."""
    schedule: Schedule = "cosine"
    """How the learning rate falls to zero after the warm-up."""
    warmup: Share = 0.03
    """Share of the run over which the learning rate rises."""
    clip: NonNegativeFloat = 0.0
    """Largest gradient norm; 0 for no clipping."""
    ema: Share = 0.0
    """Decay of a moving average of the weights, which is then validated and kept; 0 for none."""
    validations: PositiveInt | None = None
    """How many times to validate. By default after each epoch, but at most 100 times."""
    max_minutes: PositiveFloat | None = None
    """Stop training after this long, then test and audit. --resume goes on from there."""
    checkpoint_seconds: NonNegativeFloat = 30.0
    """Time between checkpoints. One is also written at each validation and on a signal."""
    precision: Precision = "32"
    """bf16 and 16 are mixed precision; auto is bf16 where the hardware has it, else 32."""
    device: str = "auto"
    """Where the model trains: cpu, cuda, cuda:N or mps; auto is cuda if there is one, else cpu."""
    processes: PositiveInt = 1
    """Processes on each node, one to a GPU. Under torchrun its own count is used."""
    nodes: PositiveInt = 1
    """Number of machines. Under torchrun its own count is used."""
    workers: NonNegativeInt = 0
    """Processes that prepare batches, for each training process."""
    tensorboard: bool = False
    """Also log to the run's tensorboard folder."""
    audit: bool = True
    """Audit the trained weights against the model's contract."""

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device.lower()):
            raise ValueError("give auto, cpu, cuda, mps, or one GPU such as cuda:1")
        return device.lower()

    @property
    def legacy_reader(self) -> bool:
        """Whether release 0.1 began this run. Its training files are then read as they were."""
        return self._legacy_reader

    def with_reader(self, *, legacy: bool) -> Self:
        copy = self.model_copy()
        copy._legacy_reader = legacy
        return copy

    def for_other_files(self, given: Mapping[str, Any]) -> Self:
        """Return the settings for files that the run was not trained on. `given` is valid."""
        return self.model_copy(update=given)

    @classmethod
    def summary(cls) -> str:
        return (cls.__doc__ or "").partition("\n")[0]

    @classmethod
    def from_layers(cls, *layers: Mapping[str, Any]) -> Self:
        """Validate settings, of which later layers override earlier ones."""
        values: dict[str, Any] = {}
        for layer in layers:
            if layer.get("epochs") is not None and layer.get("steps") is not None:
                raise InputError("Give epochs or steps, not both.")
            if "epochs" in layer or "steps" in layer:
                values.update(epochs=None, steps=None)
            values.update(layer)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            # A union reports a problem for each of its members.
            firsts = {problem["loc"][:1]: problem for problem in reversed(error.errors())}
            problems = [cls._explain(problem) for problem in reversed(firsts.values())]
            raise InputError("\n".join(problems)) from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return str(message)
        key = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return f"There is no setting {key!r}. {suggest(key, cls.model_fields)}"
        if problem["type"] == "missing":
            return f"--{key.replace('_', '-')} is required. {cls.describe(key)}"
        return f"Setting {key!r} cannot be {problem['input']!r}: {message}."

    @classmethod
    def describe(cls, name: str) -> str:
        """Return a setting's help text, which a subclass that only changes the default inherits."""
        fields = (getattr(base, "model_fields", {}).get(name) for base in cls.__mro__)
        return next((field.description for field in fields if field and field.description), "")

    @classmethod
    def path_fields(cls) -> list[str]:
        """Return the names of the settings that hold a path, or several."""

        def holds_path(annotation: Any) -> bool:
            return annotation is Path or any(map(holds_path, get_args(annotation)))

        return [name for name, field in cls.model_fields.items() if holds_path(field.annotation)]

    def factories(self) -> dict[str, str]:
        """Return the settings that name the user's own code."""
        values = {name: getattr(self, name) for name in self.factory_fields}
        return {name: value for name, value in values.items() if names_file(value)}

    @field_validator("*", mode="before")
    @classmethod
    def _match_choice(cls, value: Any, info: ValidationInfo) -> Any:
        """Accept `EGNN` for "egnn", and TOML's number 32 for "32"."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        choices = get_args(annotation)
        if isinstance(value, bool) and bool not in (annotation, *choices):
            raise ValueError("it is not a switch")
        spelt = {choice.casefold(): choice for choice in choices if isinstance(choice, str)}
        return spelt.get(str(value).casefold(), value)

    @model_validator(mode="after")
    def _has_length(self) -> Self:
        if self.epochs is None and self.steps is None:
            raise ValueError("Give epochs or steps.")
        return self


class SplitConfig(Config):
    """For a recipe that holds out part of the user's data."""

    test: Files | None = None
    """Other data to test on, in the same form as data. It replaces the test split."""
    validation_share: Share = 0.1
    """Share of the data that picks the best weights, if it has no validation split."""
    test_share: Share = 0.1
    """Share of the data that is held out for the test, if it has no test split."""
