"""Every part of TensorRT's API that trtbuild uses exists in NVIDIA's own mainline bindings.

Mainline TensorRT needs a GPU to build, so the code is read rather than run. That works because
engine/ always gives an object of one TensorRT class the same name.
"""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trtbuild.engine
from trtbuild.engine import builder_options
from trtbuild.engine.runtime import bindings

RELEASES = {
    "10.3": "tensorrt-cu12-bindings==10.3.0",
    "10.16": "tensorrt-cu13-bindings==10.16.1.11",
    "11.4": "tensorrt-cu13-bindings==11.4.0.106",
}
CLASSES = {
    "trt": "trt",
    "builder": "Builder",
    "config": "IBuilderConfig",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "e": "ParserError",
    "tensor": "ITensor",
    "layer": "ILayer",
    "boundary": "IAttentionInputLayer",
    "attention": "IAttention",
    "profile": "IOptimizationProfile",
    "merged": "ITimingCache",
    "runtime": "Runtime",
    "engine": "ICudaEngine",
    "context": "IExecutionContext",
    "handle": "IExecutionContext",
    "inspector": "EngineInspector",
    "refitter": "Refitter",
    "weights_parser": "OnnxParserRefitter",
    "registry": "IPluginRegistry",
}
# Reached only once `check_options` or `hasattr` has seen TensorRT-RTX.
RTX_ONLY = {
    "DynamicShapesKernelSpecializationStrategy",
    "ComputeCapability",
    "num_compute_capabilities",
    "set_compute_capability",
    "create_runtime_config",
    "set_execution_context_allocation_strategy",
}
# Reached only once `hasattr` or the table of targets has seen such a release.
SINCE_10_14 = {"EngineStat", "get_engine_stat", "ATTENTION_INPUT", "IAttentionInputLayer"}
SINCE_10_14 |= {"IAttention"}
NOT_TENSORRT = {
    ("dlpack.py", "tensor"),
    ("engine.py", "builder"),
    ("bucket_picker.py", "profile"),
    ("timing.py", "layer"),
    *((f"{n}.py", "context") for n in "caller execution gpu_decoder loaded_plan timing".split()),
}
SOURCES = {
    path.name: ast.parse(path.read_text(encoding="utf-8"))
    for path in Path(trtbuild.engine.__file__).parent.rglob("*.py")
    if path.name not in ("__init__.py", "kernel_cache.py")  # that cache is TensorRT-RTX's alone
}


@pytest.fixture(scope="module", params=RELEASES)
def api(request):
    """By class, each member's docstring, which starts with its signatures."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    folder = request.config.cache.mkdir(f"tensorrt-{request.param}-{sys.implementation.cache_tag}")
    if not any(folder.glob("*.dist-info")):
        install = ["pip", "install", "-q", "--no-deps", "--target", folder, RELEASES[request.param]]
        subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    describe = [sys.executable, Path(__file__).with_name("describe.py"), folder]
    return json.loads(subprocess.run(describe, check=True, capture_output=True).stdout)


def class_of(node, file=""):
    """The TensorRT class of an expression such as `config`, `self.context` or `trt.DataType`."""
    name = getattr(node, "id", None) or getattr(node, "attr", "")
    if isinstance(node, ast.Attribute) and name[0].isupper() and class_of(node.value) == "trt":
        return name
    return None if (file, name) in NOT_TENSORRT else CLASSES.get(name)


def takes(doc, call):
    """Whether one of a function's signatures takes a call's arguments."""
    given = len(call.args) + len(call.keywords)
    is_open = any(isinstance(argument, ast.Starred) for argument in call.args)
    for signature in re.findall(r"(?m)^(?:\d+\. )?\w+\((.*)\) -> ", doc):
        parameters = [p for p in re.split(r", (?=\w+: )", signature) if not p.startswith("self")]
        required = sum(bool(each) and " = " not in each for each in parameters)
        named = all(f"{keyword.arg}: " in signature for keyword in call.keywords)
        if named and given <= len(parameters) and (is_open or required <= given):
            return True
    return False


def problems(sources, api):
    for file, tree in sources.items():
        calls = {id(node.func): node for node in ast.walk(tree) if isinstance(node, ast.Call)}
        for node in (each for each in ast.walk(tree) if isinstance(each, ast.Attribute)):
            owner, name = class_of(node.value, file), node.attr
            if owner is None or {owner, name} & RTX_ONLY or name.startswith("__"):
                continue
            if {owner, name} & SINCE_10_14 and "EngineStat" not in api:
                continue
            key = f"{name}=" if isinstance(node.ctx, ast.Store) else name
            if key not in api.get(owner, ()):
                yield f"{file}:{node.lineno}: there is no {owner}.{key}"
            elif call := calls.get(id(node)):
                doc = api[name]["__init__"] if name in api else api[owner][name]
                if not takes(doc, call):
                    yield f"{file}:{node.lineno}: {owner}.{name} takes other arguments"


def test_every_member_exists_and_takes_our_arguments(api):
    assert list(problems(SOURCES, api)) == []


@pytest.mark.parametrize(
    "mistake",
    [
        "builder.build_engine(network, config)",
        "trt.BuilderFlag.STRICT_TYPES",
        "config.max_workspace_size = 1",
        "engine.num_layers = 1",
        "self.context.set_input_shape(name)",
        "trt.OnnxParser(network)",
    ],
)
def test_a_mistake_would_be_found(api, mistake):
    assert len(list(problems({"x.py": ast.parse(mistake)}, api))) == 1


def test_no_tensorrt_object_escapes_under_another_name(api):
    members = {name for owner in CLASSES.values() for name in api.get(owner, ())}
    distinctive = {name for name in members if "_" in name[1:]}
    escaped = [
        f"{file}:{node.lineno}: {node.attr}"
        for file, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr in distinctive - {"__doc__", "__init__"}
        and class_of(node.value, file) is None
    ]
    assert escaped == []


def test_enum_members_that_are_looked_up_by_name(api):
    assert set(builder_options._FLAGS.values()) <= api["BuilderFlag"].keys()
    assert "AMPERE_PLUS" in api["HardwareCompatibilityLevel"]
    assert {*bindings._NUMPY_NAMES, "INT64", "INT32", "UINT8", "BOOL"} <= api["DataType"].keys()


def test_callbacks_have_the_names_that_tensorrt_calls(api):
    overrides = [
        (class_of(base), method.name)
        for tree in SOURCES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
        for base in filter(class_of, node.bases)
        for method in node.body
        if isinstance(method, ast.FunctionDef) and method.name not in ("__init__", "last_error")
    ]
    assert len(overrides) >= 8
    for owner, name in overrides:
        assert name in api[owner] or f"def {name}(" in api[owner]["__doc__"], (owner, name)
