"""Draws the diagram of a run's network, model.png, with pydot."""

import shutil
from pathlib import Path

import keras
import pydot

from streamtrain.errors import warn
from streamtrain.models.compat import producer
from streamtrain.storage.atomic import atomic_file
from streamtrain.storage.faults import retried


@retried
def draw_model(model: keras.Model, path: Path) -> None:
    """Write the diagram. A failure only warns, because it is no reason to stop training."""
    if not shutil.which("dot"):
        warn(
            "Graphviz is not installed, so model.png is not drawn (apt install graphviz, "
            "or brew install graphviz)"
        )
        return
    try:
        image = _graph(model).create(format="png")
    except (OSError, AssertionError) as error:  # pydot asserts that dot succeeded
        warn(f"Graphviz failed, so model.png is not drawn: {error}")
        return
    with atomic_file(path) as temporary:
        temporary.write_bytes(image)


def _graph(model: keras.Model) -> pydot.Dot:
    graph = pydot.Dot(graph_type="digraph", ranksep="0.3")
    graph.set_node_defaults(shape="box", style="rounded,filled", fontname="Helvetica", fontsize="11")
    has_graph = isinstance(model, keras.Function | keras.Sequential) and hasattr(model, "outputs")
    if not has_graph:  # of a subclassed model, only the layers are known
        for layer in model.layers or [model]:
            graph.add_node(_node(layer, ""))
        return graph
    pending, seen = list(model.outputs), set()
    while pending:
        tensor = pending.pop()
        operation, call, sources = producer(tensor)
        if (id(operation), call) not in seen:
            seen.add((id(operation), call))
            shape = ", ".join(["B", *(str(side or "T") for side in tensor.shape[1:])])
            graph.add_node(_node(operation, shape))
            for source in sources:
                graph.add_edge(pydot.Edge(str(id(producer(source)[0])), str(id(operation))))
                pending.append(source)
    return graph


def _node(operation: keras.Operation, shape: str) -> pydot.Node:
    trained = bool(getattr(operation, "trainable_weights", None))
    name = operation.name.replace("\\", "").replace('"', "")
    label = f'"{name}\\n{type(operation).__name__}{f" [{shape}]" if shape else ""}"'
    return pydot.Node(str(id(operation)), label=label, fillcolor="#cfe3f7" if trained else "#f0f0f0")
