"""Joins the modules of `runtime` into an export's runner.py."""

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterator

from streamtrain import __version__, errors
from streamtrain.runtime import exported, policy, signature

RUNNER = "runner.py"

_HEADING = f'''"""Runs the policy in this folder. It needs Python 3.10, NumPy and the model's runtime.

    sys.path.insert(0, "this/folder")
    from runner import load_policy

    policy = load_policy("this/folder")
    policy.reset()                          # at the start of each episode
    outputs = policy({{"observation": x}})    # one step of raw values; policy.json names the fields

Written by streamtrain {__version__}.
"""
'''
_ENDING = """

if __name__ == "__main__":  # a check to run on the robot
    print(load_policy(Path(__file__).parent))
"""


def runner_source() -> str:
    imports = list(_imports(inspect.getsource(errors)))
    bodies, borrowed = [], dict[str, None]()
    for module in (signature, policy, exported):
        source = inspect.getsource(module)
        own = list(_imports(source))
        imports += own
        bodies.append("\n".join(source.splitlines()[own[-1].end_lineno :]))
        for node in own:
            if isinstance(node, ast.ImportFrom) and node.module == errors.__name__:
                borrowed |= dict.fromkeys(alias.name for alias in node.names)
    parts = [*(inspect.getsource(getattr(errors, name)) for name in borrowed), *bodies]
    body = "\n\n\n".join(part.strip() for part in parts)
    return f"{_HEADING}\n{_merged(imports, body)}\n\n\n{body}\n{_ENDING}"


def _imports(source: str) -> Iterator[ast.Import | ast.ImportFrom]:
    return (node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom))


def _merged(imports: list[ast.Import | ast.ImportFrom], body: str) -> str:
    """The import statements that the body needs, without duplicates and without streamtrain."""
    used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
    whole, parts = set(), defaultdict(set)
    for node in imports:
        for alias in (alias for alias in node.names if (alias.asname or alias.name) in used):
            if isinstance(node, ast.Import):
                whole.add(f"import {ast.unparse(alias)}")
            elif not str(node.module).startswith("streamtrain"):
                parts[node.module].add(ast.unparse(alias))
    named = (f"from {module} import {', '.join(sorted(names))}" for module, names in parts.items())
    return "\n".join([*sorted(whole), *sorted(named)])
