"""`trtbuild init` guesses a torch model's inputs from the signature of its forward()."""

import pytest
import yaml

from support import modules


@pytest.mark.parametrize(
    ("arguments", "result", "inputs"),
    [
        ("x, **kwargs", "x", ["x"]),
        ("x, *args, scale=2, **kwargs", "x * scale", ["x"]),
        ("*args, **kwargs", "args[0]", ["args"]),
    ],
)
def test_variadic_parameters_are_not_required_inputs(project, arguments, result, inputs):
    project.write("net.py", modules.HEADER + modules.forward(f"return {result} + 1", arguments))
    written = yaml.safe_load(project.run("init", "net.py:Net", "-o", "-").stdout)
    assert list(written["inputs"]) == inputs
