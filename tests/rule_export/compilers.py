"""Loads exported modules, and tells what they match in real onnxscript and real TVM.

A match is the set of the first results of its ops, views apart, by their names in the model.
"""

import importlib.util
import tempfile
import warnings
from pathlib import Path

import onnx
import onnx_ir as ir

from opgraph.onnx_io.importer import import_model
from ort_backend.load.sample_inputs import inputs_of
from ort_backend.load.weights import drawn_by_use, gather_weights, zeros
from rule_export.exporters.registry import EXPORTERS
from rule_export.planner.plan_graph import plan_by_rules


def module_of(text):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "exported.py")
        path.write_text(text, encoding="utf-8")
        spec = importlib.util.spec_from_file_location("exported", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


def exported(format_name, rules, *mined):
    """`mined` are ModelProtos."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"model{at}.onnx") for at in range(len(mined))]
        for model, path in zip(mined, paths, strict=True):
            onnx.save(model, path)
        return EXPORTERS[format_name](rules, [(path, {}) for path in paths])


def graph_of(model, symbolic=True):
    return import_model(ir.from_proto(model), symbolic=symbolic).graph


def named(graph, groups):
    return {frozenset(graph.nodes[at].outputs[0] for at in group.nodes) for group in groups}


def engine_matches(model, rules, target="cpu"):
    graph = graph_of(model)
    return named(graph, plan_by_rules(graph, rules, target).groups)


def with_weights(path, drawn=True):
    """A zoo model with drawn weights, or else zeros, and inputs for it."""
    model = onnx.load(path, load_external_data=False)
    with tempfile.TemporaryDirectory() as folder:
        gather_weights(
            model, path.parent, Path(folder, "weights"), drawn_by_use(model, 0) if drawn else zeros
        )
        onnx.load_external_data_for_model(model, folder)
    inputs = inputs_of(model.graph, graph_of(onnx.load(path, load_external_data=False)))
    return model, inputs.feeds(inputs.sizes)


def onnxscript_matches(model, rewritten):
    """Read from the result alone: what the model computed between each call's inputs and outputs."""
    graph, matches = graph_of(model), set()
    for call in (node for node in rewritten.graph.node if node.domain == "fusemine"):
        stack, found = list(call.output), set()
        while stack:
            value = stack.pop()
            if value in graph.producer and value not in call.input and graph.producer[value] not in found:
                found.add(graph.producer[value])
                stack += graph.nodes[graph.producer[value]].inputs
        matches.add(frozenset(graph.nodes[at].outputs[0] for at in found if graph.nodes[at].kind != "view"))
    return matches


def in_relax(model, shapes=None):
    """The module as TVM's importer gives it, and by a variable's name the node whose result it is."""
    from tvm import relax
    from tvm.ir import GenericConst
    from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

    nodes, node_of = iter(model.graph.node), {}

    class Importer(ONNXGraphImporter):
        def _convert_operator(self, *arguments):
            node, shape = next(nodes), arguments[1][0] if arguments[1] else None
            if (
                node.op_type == "ConstantOfShape"
                and isinstance(shape, GenericConst)
                and not shape.value.shape[0]
            ):
                # TVM's importer fails on the scalar that five of the zoo's models make this way.
                return relax.const(onnx.numpy_helper.to_array(node.attribute[0].t).reshape(()))
            result = super()._convert_operator(*arguments)
            if isinstance(result, relax.Tuple):
                return relax.Tuple([self._bound(result.fields[0], node), *result.fields[1:]])
            return self._bound(result, node)

        def _bound(self, value, node):
            is_op = isinstance(value, relax.Call) and getattr(value.op, "name", "").startswith("relax.")
            value = self.bb.emit(value) if is_op else value
            if isinstance(value, relax.Var):
                node_of.setdefault(value.name, node)
                if isinstance(item := self.bb.lookup_binding(value), relax.TupleGetItem):
                    node_of.setdefault(item.tuple_value.name, node)
            return value

    [opset] = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Importer(shapes or {}, "float32").from_onnx(model.graph, opset), node_of


def tvm_matches(model, table, shapes=None):
    """The matches, and the fused module."""
    from tvm import relax

    module, node_of = in_relax(model, shapes)
    accepted = []

    def watched(entry):
        def check(context):
            if verdict := entry.check(context):
                accepted.append([var.name for var in context.matched_bindings])
            return verdict

        return relax.transform.FusionPattern(entry.name, entry.pattern, entry.annotation_patterns, check)

    fused = relax.transform.FuseOpsByPattern(list(map(watched, table)))(module)
    assert sorted(map(len, accepted)) == sorted(len(_bindings(callee)) for callee in composites(fused))
    views = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
    spelled = ([node_of[name] for name in names if name in node_of] for names in accepted)
    return {frozenset(n.output[0] for n in nodes if n.op_type not in views) for nodes in spelled}, fused


def composites(module):
    """The function of each call that `FuseOpsByPattern` has made."""
    import tvm

    callees = (getattr(binding.value, "op", None) for binding in _bindings(module["main"]))
    return [module[callee] for callee in callees if isinstance(callee, tvm.ir.GlobalVar)]


def run_in_tvm(module, feeds):
    import tvm

    machine = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    results = machine["main"](*map(tvm.runtime.tensor, feeds.values()))
    return [each.numpy() for each in ([results] if hasattr(results, "numpy") else results)]


def _bindings(function):
    return [binding for block in function.body.blocks for binding in block.bindings]
