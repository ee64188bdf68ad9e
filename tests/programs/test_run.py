"""`trtbuild run` runs an unchanged program on its plans, or says why it cannot."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import trtbuild
from support.programs import EITHER_WAY, LOOP, write

RECIPE = {
    "model": {"program": ["program.py", "2"], "module": "Net"},
    "inputs": {"x": {"shape": ["batch", 8]}},
    "profiles": [{"batch": [1, 2, 4]}],
    "precision": "fp16",
}
CHANGES = """
    net = Net().eval()
    with torch.no_grad():
        for line in sys.argv[2:]:
            exec(line)
        net(torch.ones(2, 8))
"""


def table(result):
    return [" ".join(line.split()) for line in result.stderr.splitlines()]


@pytest.fixture
def run(project):
    """Exports `Net` from a program that executes its arguments, and returns a way to run that."""
    write(project, CHANGES)
    project.run("export", project.recipe("Net", **RECIPE))
    return lambda *lines, flags=(), exits=0: project.run(
        "run", "--emulate", *flags, "program.py", 2, *lines, exits=exits
    )


@EITHER_WAY
def test_a_recorded_program_gives_its_own_results_on_the_plans(project, emulate):
    write(
        project,
        """
        @dataclasses.dataclass
        class Batch:
            x: torch.Tensor
            extra: tuple

        class Head(Net):
            def forward(self, batch):
                y = self.body(batch.x + batch.extra[0]) * batch.extra[1]
                return Batch(y, (y.argmax(-1), None))

        open("runs", "a").write("*")
        device = "cuda" if torch.cuda.is_available() else "cpu"
        net, head = torch.compile(Net().eval().to(device)), Head().eval().to(device, torch.half)
        hooked = []
        head.register_forward_hook(lambda *_: hooked.append(1))
        results = []
        with torch.inference_mode():
            for rows in map(int, sys.argv[1:]):
                x = net(torch.randn(rows, 8).to(device)).half()
                out = head(batch=Batch(x, (x[:1], 2)))
                assert type(out) is Batch and out.extra[1] is None
                assert (out.x.dtype, out.x.device) == (x.dtype, x.device)
                results.append(out.x.float().cpu())
        assert len(hooked) == len(results)
        np.save("result.npy", torch.cat(results).numpy())
        """,
    )
    project.run("record", "program.py", *[2, 6] * 50)
    project.run("build", "recipes/Head.yaml", "recipes/Net.yaml", "-j", 2)
    assert Path("runs").read_text() == "**"
    assert "float32: float16" in Path("recipes/Head.yaml").read_text()
    project.run("record", "-o", "other", "--module", "Head.body.1", "program.py", 3, 5, 4)
    expected = np.load("result.npy")
    result = project.run("run", "--check", *["--emulate"] * emulate, "program.py", 3, 5, 4)
    assert 0 < np.abs(np.load("result.npy") - expected).max() < 0.01
    label = "emulated plan" if emulate else "plan"
    assert [line.rsplit(" ", 3)[0] for line in table(result)[1:]] == [
        f"Net {label} Net 3 3",
        f"Head {label} Head 3 3",
    ]


def test_other_weights_are_an_error_before_and_during_the_run(run):
    call, change = "net(torch.ones(2, 8))", "net.body[2].bias.data += 1e-6"
    said = run(change, flags=["--fallback"], exits=2).stderr
    assert "program.py:20: the weights of Net differ" in said
    assert "has changed the weights" in run(call, change, exits=2).stderr
    swallowed = f"try: {call}\nexcept Exception: sys.exit()"
    assert "weights" in run(change, swallowed, exits=2).stderr
    assert (
        "Net emulated plan Net 2 2" in table(run(call, "net.load_state_dict(net.state_dict())"))[1]
    )


def test_other_code_or_settings_are_an_error_too(run):
    call = "net(torch.ones(2, 8))"
    assert "does not compute what Net does" in run("Net.forward = lambda _, x: x", exits=1).stderr
    assert "does not compute what Net does" in run(call, "net.shift = 1", exits=1).stderr
    assert "does not compute" in run(call, "net.forward = lambda x, gain=1.0: x", exits=1).stderr
    hook = "net.body.register_forward_hook(lambda *_: None)"
    assert "hook on its submodule `body`" in run(call, hook, exits=3).stderr
    backward = f"with torch.enable_grad(): {call}.relu_().sum().backward()"
    assert "a plan has no gradients" in run(backward, exits=2).stderr


def test_a_call_that_no_plan_takes_is_an_error_unless_it_may_fall_back(run):
    large, scaled = "net(torch.ones(9, 8))", "net(torch.ones(2, 8), gain=3)"
    assert "add `- {batch: [1, 2, 9]}`" in run(large, exits=2).stderr
    assert "has `gain=3`, and the plan was built with `gain=1.0`" in run(scaled, exits=2).stderr
    rows = table(run(large, scaled, "nn.ReLU()(torch.ones(1))", flags=["--fallback"]))
    assert rows[1].startswith("Net emulated plan Net 1 1")
    assert rows[2:4] == ["Net torch (fallback) 2", "ReLU torch 1"]


def test_a_module_is_found_by_its_weights_if_the_order_of_calls_changes(run):
    rows = table(run("net(torch.ones(2, 8)); Net()(torch.ones(8))"))
    assert rows[1].startswith("Net emulated plan Net 2") and rows[2] == "Net torch 1"
    rows = table(run("torch.manual_seed(0); Net().eval()(torch.ones(2, 8))"))
    assert [row.split()[0] for row in rows[1:]] == ["Net", "Net#2"]


def test_the_programs_exit_code_and_traceback_are_its_own(run):
    assert "exit code 9" in run("net(torch.ones(2, 8)); sys.exit(9)", exits=9).stderr
    assert "never calls `Net`" in run("nn.ReLU()(torch.ones(1)); sys.exit()", exits=2).stderr
    command = [sys.executable, "-m", "trtbuild", "run", "--emulate", "program.py", "2", "1 / 0"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "ZeroDivisionError" in result.stderr and ", in run" not in result.stderr


def test_a_program_may_change_its_working_directory(run):
    rows = table(run("os.mkdir('inner'); os.chdir('inner')"))
    assert rows[1].startswith("Net emulated plan Net 1 1")


def test_a_thread_that_outlives_sys_exit_still_runs_on_the_plans(run):
    late = "import threading; threading.Timer(2, net, [torch.ones(2, 8)]).start(); sys.exit()"
    assert table(run(late))[1].startswith("Net emulated plan Net 1 1")


@pytest.mark.no_gpu
def test_without_a_gpu_nothing_falls_back_to_emulation(project):
    write(project, LOOP)
    assert "trtbuild record" in project.run("run", "program.py", 2, exits=2).stderr
    project.run("export", project.recipe("Net", **RECIPE))
    assert "--emulate" in project.run("run", "program.py", 2, exits=4).stderr


@pytest.mark.gpu
def test_swapped_weights_leave_the_gpu_and_remain_usable(project):
    write(
        project,
        """
        class Wide(torch.nn.Sequential):
            def __init__(self):
                super().__init__(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(4)))

        wide, x = Wide().eval().cuda(), torch.randn(2, 1024).cuda()
        tied = torch.nn.Linear(1024, 1024, bias=False).cuda()
        tied.weight, alias = wide[0].weight, wide[1].weight.detach()
        weights = [each.detach().cpu() for each in wide.parameters()]
        with torch.no_grad():
            torch.nn.functional.linear(x, alias)  # cuBLAS takes its workspace.
            import gc
            gc.collect()  # An earlier run in this process may have left its weights.
            before = torch.cuda.memory_allocated()
            def freed():
                return round((before - torch.cuda.memory_allocated()) / alias.nbytes)
            first = wide(x)
            counts = [freed()]
            assert all(p.is_cuda and p.cpu().equal(w) for p, w in zip(wide.parameters(), weights))
            assert alias.data_ptr() == wide[1].weight.data_ptr()
            with torch.autocast("cuda"):  # A new form of call runs in torch again.
                wide(x)
            tied(x)
            assert wide(x).equal(first)
            print("freed", *counts, freed())
            if sys.argv[1:] == ["change"]:
                wide[3].weight.data += 1
                wide(x)
        """,
    )
    model = {"program": ["program.py"], "module": "Wide"}
    recipe = project.recipe("Wide", model=model, inputs={"input": {"shape": [2, 1024]}})
    project.run("build", recipe)
    assert "freed 3 2" in project.run("run", "program.py").stdout
    assert "freed 0 0" in project.run("run", "--keep-weights", "program.py").stdout
    assert "has changed the weights" in project.run("run", "program.py", "change", exits=2).stderr


@pytest.mark.gpu
def test_a_plan_stays_right_when_a_larger_one_replaces_the_scratch_memory():
    torch.manual_seed(0)
    models = [
        torch.nn.Sequential(*(torch.nn.Conv2d(16, 16, 3, padding=1) for _ in range(4)))
        .cuda()
        .eval()
        for _ in range(2)
    ]
    images = [torch.rand(1, 16, side, side).cuda() for side in (16, 1024)]
    with torch.no_grad():
        small, large = (trtbuild.compile(m, [x]) for m, x in zip(models, images, strict=True))
        first = [small(images[0]) for _ in range(8)][-1]
        large(images[1])
        bystanders = [torch.zeros(1 << 18, device="cuda") for _ in range(64)]
        assert all(small(images[0]).equal(first) for _ in range(8))
    assert not any(each.any() for each in bystanders)
