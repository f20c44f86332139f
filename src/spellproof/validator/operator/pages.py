"""Pages that hold no script and load nothing, in which text can be nothing but text."""

import jinja2
import msgspec
from markupsafe import Markup

from spellproof.host.logs import printable
from spellproof.validator.explain import describe, timestamp
from spellproof.validator.policy.pay import as_credits

CONTENT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'none'"


def templates(*packages: str) -> jinja2.Environment:
    """The templates of `packages`, and this package's, whose frame and style they share."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [*map(jinja2.PackageLoader, (*packages, "spellproof.validator.operator"))]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["content_policy"] = CONTENT_POLICY
    environment.filters |= {
        "time": lambda at: timestamp(at).replace("T", " ").removesuffix("Z"),
        "credits": as_credits,
        "event": describe,
        "figure": figure,
        "percent": lambda share: "–" if share is None else f"{share:.0%}",
        "spelling": lambda digits: bytes.fromhex(digits).decode(errors="backslashreplace"),
        "json": lambda value: msgspec.json.encode(value).decode(),
    }
    return environment


def figure(value: float | None, places: int = 0) -> str:
    return "–" if value is None else f"{value:,.{places}f}"


def _shown(value: object) -> object:
    """Escaping leaves control characters and direction overrides at work, so spell them out."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
