"""Plans a lone convolution as a call of cuDNN. As in PyTorch, uneven padding and the bias are launches."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen.cuda.flatten_loops import flat_index
from kernelgen.cuda.launch_types import Convolution, Operand
from kernelgen.cuda.libraries.plan import MOST_ELEMENTS, LibraryPlan
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Access, Pass, Stage, Store, load
from kernelgen.ir.op_formula import primitive
from kernelgen.lower.padding import guards_of
from opgraph.fusion.group import Group
from opgraph.ops.tensors import TensorType

_PADDED = "padded"


def cudnn_plan(group: Group, tf32: bool) -> LibraryPlan | None:
    """For a static group of one op. None unless that is a convolution which cuDNN can run."""
    [node] = (group.nodes[at] for at in group.working_nodes)
    if node.op not in ("Conv", "ConvTranspose") or len(group.outputs) != 1:
        return None
    stored = {value: group.storage(value) for value in node.inputs if value}
    image, weights, *bias = (Operand(stored[x], group.types[x].extents) for x in node.inputs if x)
    tensor, rank = group.types[node.outputs[0]], len(image.extents) - 2
    result, pads, transposed = (
        Operand(group.outputs[0], tensor.extents),
        node.attrs["pads"],
        node.op != "Conv",
    )
    is_even = pads[:rank] == pads[rank:]
    is_huge = any(each.elements > MOST_ELEMENTS for each in group.types.values())
    if rank > 3 or is_huge or not {*stored.values()} <= {*group.inputs} or (transposed and not is_even):
        return None
    plan = LibraryPlan()
    if not is_even:
        image, pads = (
            _padded(plan, image, tensor.dtype, (0, 0, *pads[:rank]), (0, 0, *pads[rank:])),
            (0,) * rank,
        )
    # cuDNN has no convolution along one axis, so that one gets a first axis of one pixel.
    more = (1,) * (rank == 1)
    image, weights, whole = (
        Operand(x.buffer, (*x.extents[:2], *more, *x.extents[2:])) for x in (image, weights, result)
    )
    pads = (0,) * len(more) + pads[:rank]
    strides, dilations = (more + node.attrs.get(name, (1,) * rank) for name in ("strides", "dilations"))
    sliding = pads, strides, dilations, node.attrs["group"]
    plan.calls.append(Convolution(image, weights, whole, tensor.dtype, *sliding, transposed, tf32))
    for addend in bias:
        batch, channels = tensor.extents[:2]
        loops = _loops((batch, channels, tensor.elements // (batch * channels)))
        place = Access(result.buffer, tensor.dtype, flat_index(loops))
        added = primitive("add", load(place), load(Access(addend.buffer, tensor.dtype, Index.of(loops[1]))))
        plan.after.append(_stage(loops, Store(place, added)))
    return plan


def _padded(
    plan: LibraryPlan, image: Operand, dtype: str, before: Sequence[int], after: Sequence[int]
) -> Operand:
    extents = tuple(map(sum, zip(before, image.extents, after, strict=True)))
    loops, index = _loops(extents), Index()
    guards: list[Index] = []
    for loop, margin, extent in zip(loops, before, image.extents, strict=True):
        coordinate = Index.of(loop) + -margin
        index = index * extent + coordinate
        guards += guards_of(coordinate, extent)
    plan.scratch[_PADDED] = TensorType(dtype, extents)
    read = load(Access(image.buffer, dtype, index, tuple(guards)))
    plan.before.append(_stage(loops, Store(Access(_PADDED, dtype, flat_index(loops)), read)))
    return Operand(_PADDED, extents)


def _loops(extents: Sequence[int]) -> list[Var]:
    return [Var(f"i{at}", extent) for at, extent in enumerate(extents)]


def _stage(loops: Sequence[Var], store: Store) -> Stage:
    return Stage(tuple(loop for loop in loops if loop.extent != 1), (Pass((), (), (store,)),))
