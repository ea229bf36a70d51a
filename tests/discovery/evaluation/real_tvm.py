"""The groups that Apache TVM's own FuseOps forms in a graph, with its own kinds for the ops."""

import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from opgraph.graph import Graph
from opgraph.onnx_io.exporter import to_onnx


def fuse_ops_groups(graph):
    """An op that TVM spells as several is where its result is made."""
    fusing = tvm.transform.Sequential([relax.transform.AnnotateTIROpPattern(), relax.transform.FuseOps()])
    module, last_of = _module(graph)
    module = fusing(module)

    def nodes_in(callee):
        if not isinstance(module[callee], relax.Function):
            return [last_of[callee.name_hint]] if callee.name_hint in last_of else []
        return [at for inner in _callees(module[callee]) for at in nodes_in(inner)]

    return sorted(filter(None, (tuple(sorted(nodes_in(callee))) for callee in _callees(module["main"]))))


def _module(graph):
    """Each node is imported alone, so that its functions can be told from those of an equal node."""
    builder = relax.BlockBuilder()
    imported = [_imported(graph, node) for node in graph.nodes]
    values = {}
    for module, operands in imported:
        for name, parameter in zip(operands, module["main"].params, strict=True):
            if name not in graph.producer:
                values.setdefault(name, relax.Var(name, parameter.ty))
    last_of = {}
    with builder.function("main", list(values.values())):
        with builder.dataflow():
            for at, (node, (module, operands)) in enumerate(zip(graph.nodes, imported, strict=True)):
                results, names = _replayed(builder, module, [values[name] for name in operands], at)
                values.update(zip(node.outputs, results, strict=True))
                if names and node.kind != "view":
                    last_of[names[-1]] = at
            result = builder.emit_output(relax.Tuple([values[name] for name in graph.outputs]))
        builder.emit_func_output(result)
    return builder.get(), last_of


def _imported(graph, node):
    operands = tuple(dict.fromkeys(name for name in node.inputs if name and name not in graph.literals))
    literals = {name: graph.literals[name] for name in node.inputs if name in graph.literals}
    model = to_onnx(Graph((node,), operands, node.outputs, graph.types, literals))
    module = from_onnx(model, keep_params_in_input=False)
    if node.op == "BatchNormalization":
        module = relax.transform.DecomposeOpsForInference()(module)
        module = relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(module))
    return relax.transform.LegalizeOps()(module), operands


def _replayed(builder, module, operands, at):
    main = module["main"]
    known, names = dict(zip(main.params, operands, strict=True)), []

    def copy(value):
        if isinstance(value, relax.Var):
            return known[value]
        if isinstance(value, relax.Tuple):
            return relax.Tuple([copy(field) for field in value.fields])
        if isinstance(value, relax.TupleGetItem):
            return builder.emit(relax.TupleGetItem(copy(value.tuple_value), value.index))
        if not isinstance(value, relax.Call):
            return value
        if not isinstance(value.args[0], tvm.ir.GlobalVar):
            return builder.emit(relax.Call(value.op, list(map(copy, value.args)), value.attrs, value.ty_args))
        name = f"node{at}_{len(names)}"
        callee = builder.add_func(module[value.args[0]].with_attr("origin", name), name)
        names.append(callee.name_hint)
        return builder.emit(relax.Call(value.op, [callee, copy(value.args[1])], value.attrs, value.ty_args))

    for binding in _bindings(main):
        known[binding.var] = copy(binding.value)
    result = copy(main.body.body)
    return list(result.fields) if isinstance(result, relax.Tuple) else [result], names


def _bindings(function):
    return [binding for block in function.body.blocks for binding in block.bindings]


def _callees(function):
    calls = (binding.value for binding in _bindings(function) if isinstance(binding.value, relax.Call))
    return [x for call in calls for x in (call.op, *call.args) if isinstance(x, tvm.ir.GlobalVar)]
