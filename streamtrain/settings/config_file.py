"""Reading settings from a YAML, TOML or JSON file."""

import codecs
import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from streamtrain.errors import StreamtrainError

_FENCED = re.compile(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", re.DOTALL)
_QUOTED = r'"(?:[^"\\\n]|\\.)*"'
_JSON_COMMENT = re.compile(rf"({_QUOTED})|(?://|#)[^\n]*|/\*(?s:.*?)\*/")
_JSON_LAST_COMMA = re.compile(rf"({_QUOTED})|,(?=\s*[]}}])")
_SPACING = re.compile(rf"({_QUOTED})|^[ \xa0]+|[ \xa0]*[:=,][ \xa0]*|-\xa0|\xa0+$", re.MULTILINE)


def read_config(path: str | Path) -> dict[str, Any]:
    """Values by setting name. Keys may be spelled as flags are. A run's own run.json is accepted too."""
    path = Path(path).expanduser()
    try:
        text = _tidied(_decoded(path.read_bytes()))
        if not text.strip():
            raise ValueError("it is empty")
        if path.suffix.lower() == ".toml":
            values = tomllib.loads(text)
        elif path.suffix.lower() == ".json":
            values = json.loads(_strict_json(text), object_pairs_hook=_unique)
        else:
            untabbed = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(), text)
            values = yaml.load(untabbed, _TextLoader)
        if isinstance(values, dict) and "format_version" in values:
            values = values.get("algorithm", {}).get("config") or values.get("settings", {})
        if not isinstance(values, dict):
            raise ValueError("it must hold one setting a line, such as `epochs: 10`")
        return _unique(
            (
                str(key).strip().lstrip("-").replace("-", "_"),
                value.strip(" ") if isinstance(value, str) else value,
            )
            for key, value in values.items()
        )
    except OSError as error:
        raise StreamtrainError(f"cannot read the config file {path}: {error.strerror}") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise StreamtrainError(f"cannot read the config file {path}: {cause}") from None


def config_text(values: dict[str, Any]) -> str:
    """YAML that `read_config` reads back."""
    given = {name: value for name, value in values.items() if value not in (None, [], {})}
    return yaml.safe_dump(given, sort_keys=False, allow_unicode=True)


def _decoded(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ValueError(f"line {line} is not UTF-8. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _tidied(text: str) -> str:
    """Without what pasting from a web page adds: a code fence, and no-break spaces around the values."""
    text = _FENCED.sub(r"\1\2", text)
    return _SPACING.sub(lambda match: match[1] or match[0].replace("\xa0", " "), text)


def _strict_json(text: str) -> str:
    """Without comments and trailing commas, which editors allow in settings. Lines keep their numbers."""
    for extra in (_JSON_COMMENT, _JSON_LAST_COMMA):
        text = extra.sub(lambda match: match[1] or re.sub(r".", " ", match[0]), text)
    return text


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key} is set twice")
        values[key] = value
    return values


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for each setting to read: YAML takes `010` for 8 and `1e-3` for a word."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _unique((str(key.value), self.construct_object(value, deep)) for key, value in node.value)
