"""Self-contained HTML: templates escape every value, and images are embedded as data URIs."""

import base64
import secrets
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from hilum.utils.atomic_write import write_bytes

_environment = Environment(
    loader=PackageLoader("hilum.outputs"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def render_template(template: str | Path, **values: Any) -> bytes:
    """Render a shared template by name, or a task's own template file. A script runs only with the page's `nonce`."""
    compiled = _compile_file(template) if isinstance(template, Path) else _environment.get_template(template)
    return compiled.render(values, nonce=secrets.token_hex()).encode(errors="backslashreplace")


def write_page(path: Path, template: str | Path, **values: Any) -> None:
    """Write `render_template`'s page to `path` atomically."""
    write_bytes(path, render_template(template, **values))


@cache
def _compile_file(path: Path) -> Template:
    return _environment.from_string(path.read_text(encoding="utf-8"))


def to_data_uri(content: bytes, image_format: str) -> str:
    """Embed an encoded image, whose `image_format` is `png` or `jpeg`."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
