"""Lists the cause and the fix for each kind of Python code that torch cannot trace correctly."""

NO_TRANSLATION = (
    "torch has no translation of this op to ONNX",
    "write it with other torch functions, or move it out of the model, "
    "into your preprocessing or postprocessing",
)

CUSTOM_OP = (
    "this is a custom op whose body is a kernel, or other code that cannot be traced",
    "give an equivalent in torch code under `model.replace`; or, with `target: tensorrt`, register "
    "an ONNX `symbolic` that names its plugin, and list the library under `builder.plugins`",
)

ROUNDED_SIZE = (
    "the exported graph resizes to another size than torch does. torch rounds `size * "
    "scale_factor` down, so a product such as 49 * (16 / 49) gives 15",
    "pass the `size` that you mean in place of `scale_factor`, or leave this input size out of the "
    "profile with a `step`",
)

_NOT_CONVERTED = (
    "trtbuild converts such code only if torch.export can trace the model, and the model has no "
    "TorchScript modules"
)
_MAKE_IT_TRACEABLE = "fix what else stops torch.export"

DATA = {
    "branch": (
        f"a Python `if` or `while` depends on the data in {{names}}. {_NOT_CONVERTED}",
        f"{_MAKE_IT_TRACEABLE}; or compute both sides and choose with torch.where(condition, a, b)",
    ),
    "number": (
        "a value computed from the data in {names} is converted to a Python or numpy value, so "
        "the graph keeps the traced value as a constant",
        "keep it a tensor, and compute with torch's functions",
    ),
    "loop": (
        f"the data in {{names}} decides how often a Python loop runs. {_NOT_CONVERTED}",
        f"{_MAKE_IT_TRACEABLE}; or run a fixed number of steps, and mask the extra ones",
    ),
    "list": (
        "the data in {names} decides how many Python items this tensor is split into",
        "keep it one tensor, and index or mask it",
    ),
    "padding": (
        "the padded length is the longest of the {names}, so this shape depends on the data",
        "pass total_length=x.shape[TIME_AXIS], where x is the tensor that was packed",
    ),
}
"""The (cause, fix) for each way that Python code can depend on tensor data.

`{names}` is filled in with the names of the model inputs involved.
"""

SIZE = {
    "branch": (
        "a Python branch depends on the size of {names} and goes both ways inside the profile. "
        + _NOT_CONVERTED,
        f"{_MAKE_IT_TRACEABLE}; or narrow the range of {{names}} so that only one branch is taken",
    ),
    "number": (
        "a size computed from the dynamic dimension {names} is converted to a Python number here, "
        "so the graph keeps the traced value as a constant",
        "write x.shape[0] for len(x), drop int() and float(), write n ** 0.5 for math.sqrt(n) and "
        "(n + k - 1) // k for math.ceil(n / k); or give {names} one size",
    ),
    "loop": (
        f"a Python loop runs over {{names}}, which is dynamic. {_NOT_CONVERTED}",
        f"{_MAKE_IT_TRACEABLE}; or work on the whole axis at once, or give {{names}} one size",
    ),
    "list": (
        "the size of {names} decides how many Python items this tensor is split into, and the "
        "graph keeps the traced count",
        "keep it one tensor, and reshape or index it; or give {names} one size",
    ),
    "argument": (
        "this call fixes the dynamic dimension {names} at its traced size: it takes a size as a "
        "constant argument, or matches that axis with a tensor of fixed size",
        "write the step so that {names} is only ever an axis of a tensor, or give it one size",
    ),
    "rank": (
        "squeeze removes an axis only where {names} makes it 1, so the rank varies inside the "
        "profile, and a plan's ranks are fixed",
        "name only axes that are always 1, as in squeeze((2, 3)), or use flatten(1); or raise "
        "the min of {names}",
    ),
}
"""The (cause, fix) for each way that Python code can depend on a dynamic size.

`{names}` is filled in with the names of the dimensions involved.
"""
