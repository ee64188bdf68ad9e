"""Translates TensorRT's error about a node into a plain-language cause and a fix."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx
import onnx_graphsurgeon as gs

from trtbuild.engine.worker.jobs import BuilderError
from trtbuild.errors import listed
from trtbuild.graph import cost, splitting, target_limits, walk
from trtbuild.records.graph import PassReport
from trtbuild.targets.row_types import Form
from trtbuild.targets.table import REWRITE
from trtbuild.targets.target import Target

Advice = tuple[str, str]
_MASK = "keep the full-size tensor and mask it (torch.where), and select after the plan has run"
_SHAPED_BY_DATA = {
    "NonZero": f"for x[mask], nonzero() or masked_select(): {_MASK}",
    "Compress": _MASK,
    "Unique": "run this step after the plan",
    "NonMaxSuppression": "export the model without its NMS, and add `postprocess: {nms: ...}`",
}
_SIZE_OPERANDS = {
    **dict.fromkeys(["Range", "ConstantOfShape"], slice(0, None)),
    **dict.fromkeys("Reshape Expand Tile TopK OneHot Pad Split".split(), slice(1, 2)),
    **dict.fromkeys(["Slice", "Resize"], slice(1, None)),
}
_CRASH = (
    "TensorRT itself crashes on this part of the graph",
    f"{REWRITE}; or try another TensorRT release, and send NVIDIA the saved subgraph",
)
# TensorRT's error codes are too coarse to identify a cause, so match the message text.
_BY_MESSAGE = {
    r"zero.?point|shiftIsAllZeros": (
        "TensorRT quantizes symmetrically, and this zero point is not 0",
        "build from the float model, with `precision: int8`",
    ),
    r"unsupported (input|output|data)? ?type|Unsupported ONNX data type|import initializer"
    r"|(?-i:UINT8)|must have type|has type \w+ but|incompatible types": (
        "{target} does not support {op} on {dtypes}",
        "cast to float32 or int32 before this step",
    ),
    r"convert ONNX dimensions|MAX_DIMS": (
        "a tensor has more than 8 dimensions, which is TensorRT's limit",
        "merge neighbouring axes with reshape",
    ),
    r"K exceeds the maximum": (
        "TensorRT sorts at most 3840 elements",
        "take a smaller k, or sort after the plan has run",
    ),
    r"must be an initializer|is_weights\(\)|must be a (build.time )?constant": (
        "{target} needs an operand of {op} to be a constant, and the graph computes it",
        "make that operand a plain number or a buffer, or make the dimension it depends on static",
    ),
    r"ConditionalOutputLayer|then.*else": (
        "the two branches of an If give different shapes or ranks, which TensorRT does not allow",
        "pad both branches to one shape; for a squeeze, name only axes that are always 1",
    ),
    r"workspace|out of memory|OutOfMemory": (
        "the builder has too little memory for the largest shapes",
        "raise `builder.workspace`, or lower the profile's max",
    ),
    r"volume|broadcast|dimensions not compatible|not conformable": (
        "the input shapes of {op} are incompatible at some size in the profile",
        "narrow the profile, or give its dimensions a `step`",
    ),
    r"no runners|Could not find any implementation|Myelin|Internal Error": (
        "the builder has no kernel for {op} with these shapes and dtypes ({dtypes})",
        f"make its dynamic dimensions static, or run it in fp32 with `keep`; or {REWRITE}",
    ),
}


def advice(
    node: gs.Node | None, failure: BuilderError, target: Target, data: Collection[str]
) -> Advice:
    """Return the cause and the fix for a builder error.

    `data` names the model inputs that are ordinary tensors, rather than shape tensors.
    """
    if found := node and _from_the_node(node, failure, target, data):
        return found
    if failure.crash:
        return _CRASH
    typed = list(map(walk.dtype_of, node.inputs)) if node else []
    if node and node.op == "Cast":  # The dtype at fault may be that of its result.
        typed.append(walk.dtype_of(node.outputs[0]))
    facts = {
        "target": target,
        "op": node.op if node else "some op",
        "dtypes": listed(dict.fromkeys(str(each) for each in typed if each is not None))
        or "its dtypes",
    }
    for pattern, (cause, fix) in _BY_MESSAGE.items():
        if re.search(pattern, failure.message, re.IGNORECASE):
            return cause.format(**facts), fix
    attrs = node.attrs if node else {}
    settings = listed(f"{k}={v}" for k, v in attrs.items() if not hasattr(v, "name"))
    form = f" ({settings})" if settings else ""
    return f"{target} does not support this form of {facts['op']}{form}", REWRITE


def of_form(row: Form, op: str, target: Target, passes: Sequence[PassReport] = ()) -> Advice:
    """Return the cause and the fix for an op variant that TensorRT rejects or misreads.

    `row` describes the variant. If `passes` shows that the pass meant to rewrite it was skipped or
    gave up, the advice says so.
    """
    cause = target_limits.explain(row, op, target)
    name = "parser_forms" if row.in_fp32 else row.fixed_by
    for each in (each for each in passes if each.name == name):
        if each.skipped:
            return cause, f"remove `{name}` from `passes.skip`"
        if each.declined:
            cause += f"; the pass `{name}` declined: {'; '.join(each.declined)}"
    return cause, row.fix or ("run it in fp32 with `keep`" if row.in_fp32 else REWRITE)


def unimplemented(op: str, target: Target) -> Advice:
    if op in _SHAPED_BY_DATA:
        return shaped_by_data(op, target)
    if "Sequence" in op:
        return (
            "the op works on a list of tensors of dynamic length, which TensorRT does not support",
            "use one stacked tensor instead of a list, or make the list's length static",
        )
    return f"{target} does not implement {op}", REWRITE


def of_added_cast(cast: gs.Node, op: str, target: Target) -> Advice:
    """Return the advice for when TensorRT rejects a Cast that a pass added next to an `op` node."""
    old, new = (walk.dtype_of(each) for each in (cast.inputs[0], cast.outputs[0]))
    return (
        f"this {op} needs a conversion from {old} to {new}, which {target} rejects here",
        "compute this step in float32 or int32; for a quantized model, build the float one with "
        "`precision: int8`",
    )


def past_int32(value: int, target: Target) -> Advice:
    cause = f"the op computes with the value {value}, but {target} has no 64-bit integers"
    return cause, "keep that arithmetic within int32, or choose a newer target"


def shaped_by_data(op: str, target: Target) -> Advice:
    cause = f"the op's output shape depends on the data, and {target} lacks such an op"
    return cause, _SHAPED_BY_DATA[op]


def shaped_by_results(graph: gs.Graph, target: Target) -> Iterator[tuple[gs.Node, Advice]]:
    """Yield the nodes whose output shapes depend on the model's activations, each with advice.

    If the graph has NonMaxSuppression nodes, yield all of those. Otherwise yield only the first
    node with such a shape. The advice is a (cause, fix) pair.
    """
    computed: set[str] = set()
    sized = []
    for node in graph.nodes:
        if any(tensor.name in computed for tensor in _sizes(node)):
            sized.append(node)
        is_fed = node.op not in ("Shape", "Size") and any(t.name in computed for t in node.inputs)
        if is_fed or (cost.multiplies(node) and isinstance(node.inputs[1], gs.Constant)):
            computed |= {tensor.name for tensor in node.outputs if tensor.name}
    suppressing = [node for node in walk.nodes(graph) if node.op == "NonMaxSuppression"]
    yield from ((node, shaped_by_data(node.op, target)) for node in suppressing)
    if sized and not suppressing:
        operands = (tensor for node in sized for tensor in _sizes(node) if tensor.name in computed)
        data = [tensor.name for tensor in graph.inputs]
        yield sized[0], _computed_size(_sized_by(sized[0], data), operands, target)


def evidence(message: str) -> str:
    """Return TensorRT's error message without its C++ source locations and missing-GPU errors."""
    lines = (line for line in message.splitlines() if not re.search("cudaError|CUDA", line))
    text = re.sub(
        r"\s*In \w+ at \S+:\d+|^Invalid Node - \S*|\[\w+\.cpp::.*?\]", "", " ".join(lines)
    )
    text = " ".join(text.removeprefix("IBuilder::buildSerializedNetwork:").split())
    return "" if text == "false" else text[:400]


def _from_the_node(
    node: gs.Node, failure: BuilderError, target: Target, data: Collection[str]
) -> Advice | None:
    message = failure.message
    if node.op in _SHAPED_BY_DATA and not (
        target.has("data_dependent_shapes") and target.imports(node.op)
    ):
        return shaped_by_data(node.op, target)
    if refusals := [row for row in target_limits.faults(node, target) if not row.wrong]:
        return of_form(refusals[0], node.op, target)
    if sources := _sized_by(node, data):
        return _computed_size(sources, _sizes(node), target)
    readers = [node, *map(walk.producer, node.inputs)]
    if "Myelin" in message and (
        quantized := [each.inputs[0] for each in readers if each and each.op == "DequantizeLinear"]
    ):
        return (
            f"{target} has no kernel for this {node.op} on {walk.dtype_of(quantized[0])} values",
            "keep the layer in fp16 with `keep`, or try another release: TensorRT-RTX builds "
            "int8 convolutions from 1.7 on",
        )
    if node.op in ("Div", "Mod") and failure.crash == "SIGFPE":
        return "an integer division by zero crashes TensorRT", "make the divisor nonzero"
    if node.domain or not onnx.defs.has(node.op):
        return _custom_op(".".join(filter(None, [node.domain, node.op])), target)
    if message.strip() == "false" or "Plugin not found" in message:
        return unimplemented(node.op, target)
    return None


def _custom_op(name: str, target: Target) -> Advice:
    if target.flavor == "rtx":
        return (
            f"{name} is not a standard ONNX op, and TensorRT-RTX does not support plugins",
            "export the model without it, or write `target: tensorrt` and name its library under "
            "`builder.plugins`",
        )
    return (
        f"{name} is not a standard ONNX op, and no loaded plugin implements it",
        "name its library under `builder.plugins`, or export the model without it",
    )


def _computed_size(inputs: Sequence[str], operands: Iterable[gs.Tensor], target: Target) -> Advice:
    cause = (
        f"the op's output shape is computed from the data in {listed(inputs)}, and "
        f"{target} needs every shape before the plan runs"
    )
    if not (sizes := splitting.size_sources(operands)):
        return cause, "pad to a fixed maximum length, and mask the padding"
    names = ["length"] if len(sizes) == 1 else [f"length_{n + 1}" for n in range(len(sizes))]
    lines = [
        "split the model where that size is known. Add this line to the recipe:",
        f"split: {json.dumps([tensor.name for tensor in sizes], ensure_ascii=False)}",
        "and this to each profile, with your own [min, opt, max] for the size:",
        *(f"{name}: [1, 256, 2048]" for name in names),
    ]
    return cause, "\n".join(lines)


def _sizes(node: gs.Node) -> list[gs.Tensor]:
    operands = list(node.inputs)[_SIZE_OPERANDS.get(node.op, slice(0))]
    return [tensor for tensor in operands if tensor.name and walk.constant(tensor) is None]


def _sized_by(node: gs.Node, data: Collection[str]) -> list[str]:
    """Return the model inputs whose values, not just shapes, determine the node's output shape."""
    sources = walk.upstream(_sizes(node), stop=lambda t: walk.producer(t, "Shape", "Size"))
    seen = {tensor.name for tensor in sources}
    return [f"`{name}`" for name in data if name in seen]
