from itertools import pairwise

import pytest

from gpu_profiler.measure.trial import GUARD_BYTES, Trial, trial_of
from opgraph.fusion.group import cut
from opgraph.fusion.sample import op_by_op
from tests.gpu_profiler.labelled import chain
from tests.random_graphs import random_graph


def test_a_long_chain_takes_turns_in_its_output_and_one_more_buffer():
    layout = trial_of(chain(ops=["Neg"] * 9)).layout
    assert len(layout.slots) == 3
    assert layout.fused == ((layout.unfused[0][0], layout.unfused[-1][-1]),)


def test_buffers_are_aligned_apart_and_staggered():
    slots = trial_of(chain(4096, ["Neg"] * 3)).layout.slots
    assert all(slot.offset % 256 == 0 for slot in slots)
    assert all(b.offset - a.offset - a.nbytes >= 2 * GUARD_BYTES for a, b in pairwise(slots))
    assert len({slot.offset % 4096 for slot in slots}) == len(slots)


@pytest.mark.parametrize("seed", range(40))
def test_every_step_finds_its_operands_where_they_were_left(seed):
    graph = random_graph(seed)
    sample = op_by_op(cut(graph, graph.working_nodes).group)
    trial = Trial(sample.group, (sample.group.working_nodes,), sample.parts)
    group, layout = trial.group, trial.layout
    room = {slot.offset: slot.nbytes for slot in layout.slots}
    held = {slot.offset: name for slot, name in zip(layout.slots, group.inputs, strict=False)}
    for step, offsets in zip(trial.unfused_steps, layout.unfused, strict=True):
        placed, reads = list(zip(offsets, step.buffers, strict=True)), len(step.group.inputs)
        assert all(held[offset] == name for offset, name in placed[:reads])
        assert all(offsets.count(at) == 1 and room[at] >= group.types[v].nbytes for at, v in placed[reads:])
        held.update(placed[reads:])
    assert [held[offset] for offset in layout.fused[0]] == [*group.inputs, *group.outputs]


def test_peak_memory_is_the_inputs_the_live_results_and_one_steps_scratch():
    trial, tensor_bytes = trial_of(chain(1000, ["Neg"] * 4)), 4000
    assert trial.peak_bytes(trial.fused_steps, [100]) == 2 * tensor_bytes + 100
    assert trial.peak_bytes(trial.unfused_steps, [0, 10, 20, 0]) == 3 * tensor_bytes + 20
    stock = Trial(trial.group, trial.fused, ())
    assert stock.peak_bytes(stock.unfused_steps, [0]) == 3 * tensor_bytes
