"""What the passes that pad or transpose linear layers cost in latency.

    python -m benchmarks.workarounds results.jsonl [SUBJECT...]

Each subject is built with and without its pass, and the plans are timed one at a time. A ratio
above 1 means that the pass makes the plan slower.
"""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf

import trtbuild
from benchmarks import racing
from trtbuild.engine.library import load_plan, load_tensorrt
from trtbuild.engine.runtime.caller import Caller
from trtbuild.engine.runtime.cuda import Device
from trtbuild.engine.runtime.loaded_plan import LoadedPlan
from trtbuild.engine.worker.timing import measure
from trtbuild.targets.target import resolve

SHAPES = {"16 x 128": (16, 128), "7 x 100": (7, 100), "1 x 40": (1, 40), "1 x 1": (1, 1)}
_PROFILE = {"batch": [1, 16, 16], "length": [1, 128, 128]}
_SMALL = {"num_hidden_layers": 3, "vocab_size": 4000, "use_cache": False}
_SECONDS = 0.3


@dataclass(frozen=True)
class Subject:
    make: Callable[[], Any]
    keys: dict[str, Any] = field(default_factory=dict)
    without: dict[str, Any] = field(default_factory=lambda: {"passes": {"skip": ["layer_widths"]}})
    """The recipe keys that keep the pass from changing the graph."""


def _llama(hidden: int, intermediate: int, heads: int, shared_heads: int) -> Any:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": shared_heads}
    return hf.LlamaModel(hf.LlamaConfig(**sizes, **_SMALL))


def _gated_t5() -> Any:
    config = hf.T5Config(d_ff=1024, num_heads=6, feed_forward_proj="gated-gelu", **_SMALL)
    return hf.T5EncoderModel(config)


def _also_fixed_at(length: int) -> dict[str, Any]:
    return {"profiles": [_PROFILE, {"batch": [2, 2, 2], "length": [length] * 3}]}


# Random weights lose far more to int4 than trained ones, and only the time matters here.
_INT4 = {"precision": "int4", "data": "random", "verify": {"tolerance": 0.9}}
SUBJECTS = {
    "bert": Subject(lambda: hf.BertModel(hf.BertConfig(**_SMALL))),
    "t5": Subject(_gated_t5),
    "llama": Subject(partial(_llama, 1024, 2816, 16, 4)),
    "llama-int4": Subject(partial(_llama, 1024, 2816, 16, 4), _INT4),
    # Skipping `fused_qkv` would give a wrong plan, so the peer avoids a length of 12, the heads.
    "gpt2": Subject(
        lambda: hf.GPT2Model(hf.GPT2Config(**_SMALL)), _also_fixed_at(12), _also_fixed_at(13)
    ),
}


def with_the_pass(name: str, folder: Path) -> racing.Ready:
    return _timers("with", name, {}, folder)


def without_the_pass(name: str, folder: Path) -> racing.Ready:
    return _timers("without", name, SUBJECTS[name].without, folder)


def _timers(route: str, name: str, changes: dict[str, Any], folder: Path) -> racing.Ready:
    torch.manual_seed(0)
    SUBJECTS[name].make().save_pretrained(folder / "model")
    recipe = {
        "model": {"huggingface": "model"},
        "inputs": {"input_ids": {"shape": ["batch", "length"], "dtype": "int64", "range": [3, 99]}},
        "outputs": ["last_hidden_state"],
        "profiles": [_PROFILE],
        "precision": "fp16",
        "builder": {"size_grid": False},
    }
    text = json.dumps(recipe | SUBJECTS[name].keys | changes)
    (folder / "net.yaml").write_text(text, encoding="utf-8")
    manifest = trtbuild.build(folder / "net.yaml", folder / "build")
    done = {each.name: each.changes for each in manifest.passes if each.changes}
    about = {"route": route, "passes": done, "repairs": len(manifest.repairs)}
    trt, device = load_tensorrt(resolve("auto").module), Device(0)
    engine = load_plan(trt, folder / "build" / "net.plan")
    for label, shape in SHAPES.items():
        caller = Caller(LoadedPlan(trt, engine, device, graphs=True, specialization="EAGER"))
        inputs = {each.name: np.ones(shape, each.dtype) for each in caller.interface.inputs}
        yield partial(_timed, about | {"shape": label}, caller, caller.replay(inputs)[1])


def _timed(row: dict[str, Any], caller: Caller, launch: Callable[[], None]) -> dict[str, Any]:
    return row | {"ms": statistics.median(measure(caller.device, launch, caller.stream, _SECONDS))}


def main() -> None:
    parser = racing.parser_for(__doc__)
    parser.add_argument("subjects", nargs="*", default=list(SUBJECTS))
    args = parser.parse_args()
    work = [(route, name) for name in args.subjects for route in (with_the_pass, without_the_pass)]
    rows = racing.race(work, args.results, args.minutes)
    times = {(row["model"], row["shape"], row["route"]): row["ms"] for row in rows}

    def ratio(name: str, shape: str) -> str:
        ours, peer = (times.get((name, shape, route)) for route in ("with", "without"))
        return f"{ours / peer:.2f}" if ours and peer else "not run"

    table = ([name, *(ratio(name, shape) for shape in SHAPES)] for name in args.subjects)
    racing.print_table(["Subject", *SHAPES], table)


if __name__ == "__main__":
    main()
