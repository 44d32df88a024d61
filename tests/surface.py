"""The public surface as text. `python -m tests.surface` rewrites surface.txt and the reference's flags."""

import inspect
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path

from streamtrain.cli.main import COMMANDS, parser_of

PINNED = Path(__file__).with_name("surface.txt")
REFERENCE = Path(__file__).parents[1] / "docs" / "reference.md"
FLAGS_HEADING = "## Flags\n"
MODULES = ("streamtrain", "streamtrain.algorithms", "streamtrain.formats", "streamtrain.models")
# Users receive instances of these classes, and never create them.
GIVEN = {
    "Batch": "streamtrain.stream.batch",
    "Blueprint": "streamtrain.models",
    "ExportedPolicy": "streamtrain.runtime.exported",
    "RemotePolicy": "streamtrain.runtime.client",
    "Survey": "streamtrain.formats",
    "Twin": "streamtrain.models",
    "TwinPolicy": "streamtrain.models.twin.policy",
}


def _signature(function):
    parts = [
        part.replace(annotation=part.empty)
        for name, part in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    return str(inspect.Signature(parts))


def _members(kind):
    """Those that streamtrain's own classes define or assign, rather than Keras's."""
    names = set()
    for base in (base for base in kind.__mro__ if base.__module__.startswith("streamtrain")):
        names |= {*vars(base), *vars(base).get("__annotations__", ())}
        for targets in re.findall(r"(?m)^ +(self\.[^=(\n]*)=", inspect.getsource(base)):
            names |= set(re.findall(r"self\.(\w+)[:, ]", targets))
    return sorted(name for name in names if not name.startswith("_"))


def _described(name, value):
    maker = value.__init__ if inspect.isclass(value) else value
    is_ours = getattr(maker, "__module__", "").startswith("streamtrain") and value.__name__ not in GIVEN
    yield name + (_signature(maker) if is_ours else "")
    for member in _members(value) if inspect.isclass(value) else ():
        found = getattr(value, member, None)
        yield f"{name}.{member}" + (
            _signature(found) if inspect.isfunction(found) or inspect.ismethod(found) else ""
        )


def _flags(command):
    return [action for action in parser_of(command)._actions if action.dest != "help"]


def _spelled(action):
    return action.option_strings[0] if action.option_strings else action.metavar


def lines():
    public = {f"{module}.{name}": module for module in MODULES for name in import_module(module).__all__}
    for name, module in (
        public | {name: module for name, module in GIVEN.items() if module not in MODULES}
    ).items():
        yield from _described(name, getattr(import_module(module), name.rpartition(".")[2]))
    for command in COMMANDS:
        yield from sorted(f"streamtrain {command} {_spelled(action)}" for action in _flags(command))


def _cells(action):
    """A flag's usage, its meaning, and its default."""
    text = (action.help or "").replace("%(default)s", str(action.default)).replace("%%", "%")
    meaning, _, default = text.partition(" (default: ")
    value = "" if action.nargs == 0 else f" {action.metavar or '|'.join(action.choices)}"
    return _spelled(action) + value + " ..." * (action.nargs == "+"), meaning, default.removesuffix(")")


def _row(usage, meaning, by_default):
    commands = [command for own in by_default.values() for command in own]
    defaults = [
        f"{', '.join(own)}: {default or 'none'}" if len(by_default) > 1 else default
        for default, own in by_default.items()
    ]
    cells = [f"`{usage}`", meaning, "<br>".join(defaults), " ".join(commands)]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def flag_tables():
    """One row for each meaning of a flag, with each command's own default."""
    tables = defaultdict(lambda: defaultdict(lambda: defaultdict(lambda: defaultdict(list))))
    for command in sorted(COMMANDS, key=lambda name: name != "fit"):
        for group in parser_of(command)._action_groups:
            title = "general" if group.title == "options" else group.title
            for action in (it for it in group._group_actions if it.option_strings and it.dest != "help"):
                usage, meaning, default = _cells(action)
                tables[title][_spelled(action)][usage, meaning][default].append(command)
    return "\n".join(
        f"### {title.capitalize()}\n\n| Flag | Meaning | Default | Commands |\n|---|---|---|---|\n"
        + "".join(_row(*key, by_default) for rows in flags.values() for key, by_default in rows.items())
        for title, flags in tables.items()
    )


def reference():
    text = REFERENCE.read_text()
    return text[: text.index("### ", text.index(FLAGS_HEADING))] + flag_tables()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()))
    REFERENCE.write_text(reference())
