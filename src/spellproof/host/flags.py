"""Flags made from a settings class, so that each setting is declared once."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from pydantic.fields import FieldInfo

from spellproof.host.program import ConfigOption
from spellproof.host.settings import Settings

_S = TypeVar("_S", bound=Settings)


def with_settings(
    kind: type[_S], *names: str
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command `--config` and a flag for each named setting, or for all of them.

    The command gets the loaded settings as its first argument, and keeps its other options.
    """
    fields = {name: kind.model_fields[name] for name in names or kind.model_fields}
    fields = {name: field for name, field in fields.items() if not field.exclude}  # file only

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def load_and_run(config: Path | None, **options: Any) -> None:
            flags = {name: options.pop(name) for name in fields}
            command(kind.load(config, **flags), **options)

        _, *own = inspect.signature(command).parameters.values()
        parameters = [option.replace(kind=option.KEYWORD_ONLY) for option in own]
        parameters += [_option("config", ConfigOption)]
        parameters += [_option(name, _flag(field)) for name, field in fields.items()]
        vars(load_and_run)["__signature__"] = inspect.Signature(parameters)
        load_and_run.__annotations__ = {option.name: option.annotation for option in parameters}
        return load_and_run

    return decorate


def _option(name: str, annotation: object) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)


def _flag(field: FieldInfo) -> object:
    """Flags are text, which the settings class then checks like a variable or a file's entry."""
    stated = field.default is not None and field.default_factory is None
    meaning = f"{field.description} [default: {field.default}]" if stated else field.description
    return Annotated[str | None, typer.Option(help=meaning, metavar="VALUE")]
