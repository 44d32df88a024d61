import graphlib

import grimp


def test_no_modules_import_each_other_even_for_types_or_inside_functions():
    """`lint-imports` checks the order of packages. This checks modules, apart from `__init__.py` files."""
    graph = grimp.build_graph("streamtrain", cache_dir=None)
    modules = {name for name in graph.modules if not graph.find_children(name)}
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises CycleError, naming the cycle
    assert order.index("streamtrain.errors") < order.index("streamtrain.training.trainer")


def test_importing_the_models_registers_every_layer(python):
    """Otherwise a run that uses the layer loads only in a process that has built a network."""
    script = """
import importlib, pkgutil
import streamtrain.models, keras
before = set(keras.saving.get_custom_objects())
for module in pkgutil.walk_packages(streamtrain.models.__path__, "streamtrain.models."):
    importlib.import_module(module.name)
print("unregistered:", [name for name in keras.saving.get_custom_objects() if name not in before])
"""
    assert "unregistered: []" in python.run("-c", script, fresh=True).stdout
