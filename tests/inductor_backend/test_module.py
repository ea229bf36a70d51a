"""The exported module under `torch.compile`."""

import uuid
from dataclasses import replace

import pytest

from rule_export.exporters.module.load import module_of
from rule_export.exporters.registry import EXPORTERS
from tests.rule_export.cases import rule

pytestmark = pytest.mark.slow


def store(guard="", pattern="any -> any", **rest):
    return rule(pattern, guard, rewrite="keep", target="inductor_cpu", **rest)


def exported(*rules):
    return module_of(EXPORTERS["inductor"](rules, ()).text)


@pytest.fixture
def compiled(torch):
    """Gives the results, and how many kernels Inductor made or found in its cache."""
    from torch._inductor import metrics

    def compile_(function, arguments, options, **settings):
        torch._dynamo.reset()
        metrics.reset()
        return torch.compile(function, options=options, **settings)(
            *arguments
        ), metrics.generated_kernel_count

    return compile_


def rotated(x, angles):
    return x * angles.cos()


def test_a_rule_stores_where_it_matches_and_no_cache_or_earlier_compile_hides_that(torch, compiled):
    from torch._dynamo.utils import counters

    arguments = torch.randn(8, 64), torch.randn(64)
    ours = exported(store("recompute >= 8", name=f"new_{uuid.uuid4().hex}"))
    elsewhere = [store("recompute > 8"), store(pattern="gather -> any"), store(evidence="types bf16")]
    elsewhere.append(replace(store(), target="inductor_cuda"))
    options = [{}, ours.options(), exported(*elsewhere).options(), ours.options(rules=[]), {}]
    runs = [compiled(rotated, arguments, each) for each in options]
    assert [kernels for _, kernels in runs] == [1, 2, 1, 1, 1]
    torch.testing.assert_close(runs[1][0], rotated(*arguments))
    counters.clear()
    assert compiled(rotated, arguments, ours.options())[1] == 2
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert not torch._inductor.config.post_grad_custom_post_pass


def test_a_store_beside_tiled_loops_gives_right_results(torch, compiled):
    def relative_attention(scores, table, distances, gains):
        bias = table[distances].T
        weights = (scores + bias).exp()
        return weights / weights.sum(-1, keepdim=True) + bias, scores[:8] * gains.cos()

    arguments = torch.randn(32, 32), torch.randn(20), torch.randint(20, (32, 32)), torch.randn(32)
    options, wanted = exported(store()).options(), relative_attention(*arguments)
    torch.testing.assert_close(compiled(relative_attention, arguments, options)[0], wanted)
    del options["_post_fusion_custom_pass"]
    assert not torch.allclose(compiled(relative_attention, arguments, options)[0][0], wanted[0], atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_storing_every_site_changes_no_result_or_gradient(torch, compiled, seed):
    from tests.inductor_backend.random_programs import random_program

    program, arguments = random_program(seed)
    trained = arguments[seed].requires_grad_(seed == 0)
    results = [compiled(program, arguments, exported(store()).options())[0][0], program(*arguments)[0]]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    if trained.requires_grad:
        gradients = (torch.autograd.grad(each.sum(), trained) for each in results)
        torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)


def test_free_sizes_stay_free(torch, compiled):
    from torch._dynamo.utils import counters
    from torch._inductor import metrics

    torch._dynamo.reset()
    counters.clear()
    metrics.reset()
    fast = torch.compile(rotated, options=exported(store()).options(), dynamic=True)
    for shape in ((8, 64), (5, 33)):
        arguments = torch.randn(shape), torch.randn(shape[1])
        torch.testing.assert_close(fast(*arguments), rotated(*arguments))
    assert (counters["stats"]["unique_graphs"], metrics.generated_kernel_count) == (1, 2)


def test_another_pytorch_is_refused(torch, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.14.0")
    with pytest.raises(ImportError, match=r"PyTorch 2\.13, and this is 2\.14\.0"):
        exported(store())
