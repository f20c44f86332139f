"""Settings come from flags, then `SPELLPROOF_*` variables, then a TOML file."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from spellproof.host.files import read_text
from spellproof.protocol.faults import SetupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Place = Annotated[Path, AfterValidator(Path.expanduser)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def load(cls, config: Path | None = None, **flags: object) -> Self:
        """A flag that is `None`, or a variable that is empty, was not given."""
        values = read_toml(config) if config else {}
        for name in cls.model_fields:
            if variable := os.environ.get(_variable(name)):
                values[name] = variable
        values |= {name: value for name, value in flags.items() if value is not None}
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise SetupError(f"bad setting: {describe(error)}") from None

    def as_variables(self) -> dict[str, str]:
        """These settings, for the environment of a child process."""
        values = self.model_dump(mode="json", exclude_none=True)
        return {_variable(name): str(value) for name, value in values.items()}


def _variable(name: str) -> str:
    return f"SPELLPROOF_{name.upper()}"


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None


def describe(error: ValidationError) -> str:
    """Each fault with the field that has it. Values stay out, as some are secret."""
    faults = (
        (".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, "))
        for fault in error.errors()
    )
    return "; ".join(": ".join(filter(None, fault)) for fault in faults)
