import graphlib

import grimp


def test_no_modules_import_each_other_even_for_types_or_inside_functions():
    """`lint-imports` checks the order of packages. This checks modules, apart from `__init__.py` files."""
    graph = grimp.build_graph("streamtrain", cache_dir=None)
    modules = {name for name in graph.modules if not graph.find_children(name)}
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises CycleError, naming the cycle
    assert order.index("streamtrain.errors") < order.index("streamtrain.training.trainer")
