"""No source file imports another that imports it back, inside functions included."""

from graphlib import TopologicalSorter

import grimp


def test_imports_form_no_cycle():
    graph = grimp.build_graph("equipact", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100
