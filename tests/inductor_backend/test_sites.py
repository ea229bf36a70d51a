"""Sites as the module reads them, against PyTorch's values and the labels' features."""

from collections import Counter

import numpy as np
import pytest

from featurize import features_of
from fusemine.workspace import shipped
from gpu_profiler.backends.registry import backend_of
from opgraph.numpy_interpreter import evaluate
from opgraph.targets import TARGETS
from rule_export.exporters.module.load import module_of
from rule_export.exporters.registry import EXPORTERS
from rule_export.language.ast import Condition, MergePattern, Rule

pytestmark = pytest.mark.slow

TARGET = "inductor_cpu"
SEEDS = range(12)


def graph_of(function, *arguments):
    from torch.fx.experimental.proxy_tensor import make_fx

    from inductor_backend.programs import Program
    from inductor_backend.sites import lowered_graphs

    [(graph, inlined)] = lowered_graphs(Program(make_fx(function)(*arguments), list(arguments), [], {}, True))
    return graph, inlined


@pytest.fixture(scope="module")
def random_graphs(torch):
    from tests.inductor_backend.random_programs import random_program

    programs = [random_program(seed) for seed in SEEDS]
    return [(graph_of(function, *arguments)[0], arguments) for function, arguments in programs]


def test_a_site_computes_what_its_nodes_do(torch, random_graphs):
    from inductor_backend.sites import graph_from
    from rule_export.exporters.standalone.fx_reader import NHWC, SiteReader, channels_last_in
    from rule_export.exporters.standalone.fx_sites import sites_in

    ops = Counter()
    for graph, arguments in random_graphs:
        run = torch.fx.Interpreter(torch.fx.GraphModule({}, graph), garbage_collect_values=False)
        run.run(*arguments)
        last = channels_last_in(graph)

        def array(node, at=0, run=run, last=last):
            value = run.env[node][at] if isinstance(run.env[node], tuple) else run.env[node]
            return (value.permute(NHWC) if node in last else value).numpy()

        for site in sites_in(graph):
            if not (reader := SiteReader(site, last)).parts:
                continue
            own, names = graph_from(reader)
            known = [(names.get(tensor), array(node)) for node, tensor in reader.tensors.items()]
            known += [(names.get(tensor), array(node, 1)) for node, tensor in reader.means.items()]
            known += [
                (names.get(t.storage), array(node))
                for node, t in reader.tensors.items()
                if t.storage.is_output
            ]
            values = {name: value for name, value in known if name}
            results = evaluate(own, {name: values[name] for name in own.inputs})
            for name, result in zip(own.outputs, results, strict=True):
                np.testing.assert_allclose(result.ravel(), values[name].ravel(), rtol=2e-3, atol=2e-4)
            ops.update(node.op for node in own.nodes)
    assert {"Gather", "Transpose", "Slice", "Expand", "Where", "Cast", "ReduceMean", "ReduceMax"} <= set(ops)


def test_the_module_computes_the_features_that_labels_have(torch, random_graphs):
    from featurize.features import FEATURES
    from inductor_backend.programs import read_program
    from inductor_backend.sites import lowered_graphs, samples_in

    names = [name for name in FEATURES if name not in TARGETS[TARGET].unknown_features]
    guard = tuple(Condition(name, "!=", 0) for name in names)
    module = module_of(
        EXPORTERS["inductor"]([Rule("all", TARGET, MergePattern("any", "any"), guard, "keep")], ()).text
    )
    programs = (read_program(shipped.PROGRAMS / f"{name}.pt2", {}) for name in ("t5", "unet_block", "mamba2"))
    graphs = [graph for graph, _ in random_graphs] + [lowered_graphs(each)[0][0] for each in programs]
    compared, wrong = 0, set()
    for graph in graphs:
        sites = {site.producer[-1]: site for site in module.sites_in(graph)}
        for value, sample in samples_in(graph):
            merge = module.Merge(module.SiteReader(sites[value], module.channels_last_in(graph)).parts)
            wanted, compared = features_of(sample), compared + 1
            found = {name: (getattr(merge, name), wanted[name]) for name in names}
            wrong |= {(name, *pair) for name, pair in found.items() if pair[0] != pytest.approx(pair[1])}
    assert compared > 150 and not wrong


def test_only_what_inductor_inlines_is_mined(torch):
    from inductor_backend.sites import samples_in

    def program(x, angles, logits):
        return (x * angles.cos() + logits.exp(),)

    graph, inlined = graph_of(program, torch.ones(8, 16), torch.ones(16), torch.ones(16))
    found = {str(value.target): value in inlined for value, _ in samples_in(graph)}
    assert found == {"aten.cos.default": True, "aten.exp.default": False}


def test_gathered_rows_that_are_summed_are_a_site(torch):
    from inductor_backend.sites import samples_in

    graph, _ = graph_of(lambda table, ids: (table[ids].sum(1),), torch.ones(9, 16), torch.ones(4, 5).long())
    assert [features_of(sample)["bag_size"] for _, sample in samples_in(graph)] == [5]


def test_free_sizes_are_decided_at_those_given(torch, tmp_path):
    class Scaled(torch.nn.Module):
        def forward(self, x, angles):
            return x * angles.cos()

    shapes = ({0: torch.export.Dim("rows")}, None)
    program = torch.export.export(Scaled(), (torch.ones(8, 16), torch.ones(16)), dynamic_shapes=shapes)
    torch.export.save(program, path := tmp_path / "scaled.pt2")
    [sample], sizes = backend_of(TARGET).decisions(path, {})
    [(name, traced)] = sizes.items()
    [larger], _ = backend_of(TARGET).decisions(path, {name: 100})
    assert [features_of(each)["recompute"] for each in (sample, larger)] == [traced, 100]
