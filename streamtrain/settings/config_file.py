"""Reading settings from a YAML, TOML or JSON file."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from streamtrain.errors import StreamtrainError
from streamtrain.settings.definitions import Settings, recipe_settings
from streamtrain.storage.text import decode

_MOST_VALUES = 300_000
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{(\w+)\})", re.ASCII)
_PATHS = {"run_dir", "env", "expert", "guide"} | {
    name for name, rule in Settings.rules().items() if re.search("PATH|DIR|FILE|RUN", rule.metavar or "")
}
_FENCED = re.compile(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", re.DOTALL)
_QUOTED = r'"(?:[^"\\\n]|\\.)*"'
_JSON_COMMENT = re.compile(rf"({_QUOTED})|(?://|#)[^\n]*|/\*(?s:.*?)\*/")
_JSON_LAST_COMMA = re.compile(rf"({_QUOTED})|,(?=\s*[]}}])")
_SPACING = re.compile(rf"({_QUOTED})|^[ \xa0]+|[ \xa0]*[:=,][ \xa0]*|-\xa0|\xa0+$", re.MULTILINE)


def read_config(path: str | Path) -> dict[str, Any]:
    """Read the values by setting name. Keys may be spelled as flags. A run.json is accepted too."""
    path = Path(path).expanduser()
    with _reading(f"the config file {path}"):
        values = _parsed(path)
        if isinstance(values, dict) and "format_version" in values:
            values = values.get("algorithm", {}).get("config") or values.get("settings", {})
        if not isinstance(values, dict):
            raise ValueError("it must hold one setting a line, such as `epochs: 10`")
        values = _unique(
            (
                str(key).strip().lstrip("-").replace("-", "_"),
                value.strip(" ") if isinstance(value, str) else value,
            )
            for key, value in values.items()
        )
        return {name: _expanded(value, name) if name in _PATHS else value for name, value in values.items()}


def _expanded(value: Any, name: str) -> Any:
    """Replace `$VARIABLE` and `${VARIABLE}` in paths, except where a file really has such a name."""
    if isinstance(value, dict):
        return {key: _expanded(item, name) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item, name) for item in value]

    def replacement(match: re.Match[str]) -> str:
        variable, rest = match[1] or match[2], re.split("[/:]", value[match.end() :])[0]
        as_written = value[: match.end()] + rest
        if any(os.path.exists(os.path.expanduser(it)) for it in (as_written, as_written.partition("=")[2])):
            return match[0]
        if not os.environ.get(variable):
            raise ValueError(f"{name} uses ${variable}, and that environment variable is not set")
        return os.environ[variable]

    return _VARIABLE.sub(replacement, value) if isinstance(value, str) else value


def read_values(path: Path, kind: str, example: str) -> dict[str, Any]:
    """Read another `kind` of file in the same formats. YAML's scalars stay text."""
    with _reading(f"{kind} {path}"):
        if not isinstance(values := _parsed(path), dict):
            raise ValueError(f"it must hold one entry a line, such as {example}")
        return values


def _parsed(path: Path) -> Any:
    text = _tidied(decode(path.read_bytes()))
    if not text.strip():
        raise ValueError("it is empty")
    if path.suffix.lower() == ".toml":
        values = tomllib.loads(text)
    elif path.suffix.lower() == ".json":
        values = json.loads(_strict_json(text), object_pairs_hook=_unique)
    else:
        untabbed = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(), text)
        values = yaml.load(untabbed, _TextLoader)
    _check_nesting(values)
    return values


@contextmanager
def _reading(file: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StreamtrainError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise StreamtrainError(f"cannot read {file}: {cause}") from None


def config_text(values: dict[str, Any]) -> str:
    """The values that are set, as YAML that `read_config` reads back."""
    chosen = recipe_settings() if values.get("recipe") == "auto" else ()  # if left out, it is chosen again
    given = {
        name: it for name, it in values.items() if it is not None and (it not in ([], {}) or name in chosen)
    }
    return yaml.safe_dump(given, sort_keys=False, allow_unicode=True)


def _tidied(text: str) -> str:
    """Normalise line ends, and remove what pasting from a web page adds: a code fence and no-break spaces."""
    text = _FENCED.sub(r"\1\2", re.sub(r"\r\n?", "\n", text))
    return _SPACING.sub(lambda match: match[1] or match[0].replace("\xa0", " "), text)


def _strict_json(text: str) -> str:
    """Blank out comments and trailing commas, which editors allow in settings. Line numbers stay the same."""
    for extra in (_JSON_COMMENT, _JSON_LAST_COMMA):
        text = extra.sub(lambda match: match[1] or re.sub(r".", " ", match[0]), text)
    return text


def _check_nesting(values: Any) -> None:
    """YAML's aliases let a few lines stand for billions of values."""
    pending = [values]
    for value in pending:  # the list grows on the way
        if len(pending) > _MOST_VALUES:
            raise ValueError(f"it has more values than the limit of {_MOST_VALUES:,}")
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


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
