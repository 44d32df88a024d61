"""Joins the modules of `runtime` into an export's runner.py."""

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module

from streamtrain import __version__, errors

RUNNER = "runner.py"

# Each after those that it imports.
_MODULES = (
    *("data.resizing", "data.selection", "data.sentence_model", "data.text"),
    *("data.ros_messages", "data.ros_images"),
    *("runtime.signature", "runtime.limits", "runtime.frames"),
    *("runtime.ranges", "runtime.observations", "runtime.threads", "runtime.policy", "runtime.description"),
    *("runtime.exported", "runtime.schedule", "runtime.controller", "runtime.messages", "runtime.client"),
    "runtime.ros_inputs",
)

_HEADING = f'''"""Runs the policy in this folder. It needs Python 3.10, NumPy and the model's runtime.

    sys.path.insert(0, "this/folder")
    from runner import load_policy

    policy = load_policy("this/folder")
    policy.reset()                          # at the start of each episode
    outputs = policy({{"observation": x}})    # one step of raw values; policy.json names the fields

`Controller(policy)` plans in the background, and `connect(url)` gives the policy of `streamtrain serve`.
`RosInputs(policy)` makes observations from live messages, for a policy that was trained on ROS bags.

Written by streamtrain {__version__}.
"""
'''
_ENDING = """

if __name__ == "__main__":  # a check to run on the robot
    print(load_policy(Path(__file__).parent))
"""


def runner_source() -> str:
    imports, bodies = list(_imports(inspect.getsource(errors))), []
    for name in _MODULES:
        source = inspect.getsource(import_module(f"streamtrain.{name}"))
        own = list(_imports(source))
        imports += own
        bodies.append("\n".join(source.splitlines()[own[-1].end_lineno :]))
    body = "\n\n\n".join(part.strip() for part in [*_borrowed("\n".join(bodies)), *bodies])
    return f"{_HEADING}\n{_merged(imports, body)}\n\n\n{body}\n{_ENDING}"


def _borrowed(body: str) -> list[str]:
    """The definitions in `errors` that the body uses, and those that they use in turn."""
    source, own = inspect.getsource(errors), {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.AnnAssign):
            name = ast.unparse(node.target) if isinstance(node, ast.AnnAssign) else node.name
            own[name] = ast.get_source_segment(source, node) or ""
    used: set[str] = set()
    while new := (own.keys() & _names_in("\n".join([body, *map(own.__getitem__, used)]))) - used:
        used |= new
    return [source for name, source in own.items() if name in used]


def _names_in(source: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}


def _imports(source: str) -> Iterator[ast.Import | ast.ImportFrom]:
    return (node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom))


def _merged(imports: list[ast.Import | ast.ImportFrom], body: str) -> str:
    """The import statements that the body needs, without duplicates and without streamtrain."""
    used = _names_in(body)
    whole, parts = set(), defaultdict(set)
    for node in imports:
        for alias in (alias for alias in node.names if (alias.asname or alias.name) in used):
            if isinstance(node, ast.Import):
                whole.add(f"import {ast.unparse(alias)}")
            elif not str(node.module).startswith("streamtrain"):
                parts[node.module].add(ast.unparse(alias))
    named = (f"from {module} import {', '.join(sorted(names))}" for module, names in parts.items())
    return "\n".join([*sorted(whole), *sorted(named)])
