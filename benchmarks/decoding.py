"""Greedy decoding through `Engine`, against transformers' compiled static cache, in one run.

    python -m benchmarks.decoding results.jsonl [MODEL...]

Both take torch tensors on the GPU, and read each token back to the host. The weights are seeded
and random. The time per token leaves out the first, which includes the prefill and any encoder.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf
import yaml

import trtbuild
from benchmarks import racing
from benchmarks.racing import Ready, Timer

BATCHES = (1, 8)
CAPACITY = {"llama": 512, "whisper": 448}
PEER = "transformers"
_PROMPT, _REPEATS = 64, 3


class Subject(NamedTuple):
    model: str
    variant: Any
    """Our precision, or the peer's batch, since it compiles anew for each."""

    def __str__(self) -> str:
        return f"{self.model}, {self.variant}"


def llama() -> hf.PreTrainedModel:
    torch.manual_seed(0)
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 16}
    config = hf.LlamaConfig(**sizes, num_attention_heads=16, num_key_value_heads=4)
    return hf.LlamaForCausalLM(config).eval()


def whisper() -> hf.PreTrainedModel:
    """Return a model with the sizes of whisper-tiny, which are the config's defaults."""
    torch.manual_seed(0)
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig()).eval()


MODELS = {"llama": llama, "whisper": whisper}


def prompt_of(model: str, batch: int) -> dict[str, torch.Tensor]:
    """Return the first call's inputs, with the decoder's tokens as the last entry."""
    torch.manual_seed(1)
    if model == "llama":
        return {"input_ids": torch.randint(32000, (batch, _PROMPT)).cuda()}
    start = torch.full((batch, 1), hf.WhisperConfig().decoder_start_token_id).cuda()
    return {"input_features": torch.randn(batch, 80, 3000).cuda(), "decoder_input_ids": start}


def recipe_of(model: str, precision: str, folder: Path) -> Path:
    MODELS[model]().save_pretrained(folder / "model")
    lengths = {"sequence": [1, _PROMPT, 2 * _PROMPT]} if model == "llama" else {}
    keys = {
        "model": {"huggingface": "model"},
        "kv_cache": {"length": CAPACITY[model]},
        "profiles": [{"batch": [1, 1, max(BATCHES)], **lengths}],
        "precision": precision,
        "data": "random",
        "verify": {"max_gflops": 30},  # this shortens the checks, and does not change the plan
    }
    if precision == "int4":  # random weights lose more than trained ones, and all are to be timed
        keys["verify"] |= {"tolerance": 0.9}
    (recipe := folder / "net.yaml").write_text(yaml.safe_dump(keys))
    return recipe


def ours(subject: Subject, folder: Path) -> Ready:
    manifest = trtbuild.build(recipe_of(*subject, folder), folder / "build")
    engine = trtbuild.Engine(folder / "build" / "net.json")
    megabytes = sum(plan.bytes for plan in manifest.plans) / 1e6

    def generate(inputs: dict[str, torch.Tensor], count: int) -> None:
        engine.reset()
        name = list(inputs)[-1]
        for _ in range(count):
            inputs = {name: engine(inputs)["logits"].argmax(1, keepdim=True)}
        inputs[name].cpu()

    for batch in BATCHES:
        row = {"route": subject.variant, "megabytes": megabytes}
        yield _timer(subject.model, batch, generate, row)


def theirs(subject: Subject, folder: Path) -> Ready:
    model = MODELS[subject.model]().cuda().half()

    def generate(inputs: dict[str, torch.Tensor], count: int) -> None:
        inputs = {n: v.half() if v.is_floating_point() else v for n, v in inputs.items()}
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        # Whisper's own `generate` adds work around this one, such as splitting long recordings.
        hf.GenerationMixin.generate(model, **inputs, **options, cache_implementation="static").cpu()

    yield _timer(subject.model, subject.variant, generate, {"route": PEER})
    if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        raise RuntimeError("transformers did not compile its decoder, so its figure is not fair")


def _timer(model: str, batch: int, generate: Callable[..., None], row: dict[str, Any]) -> Timer:
    inputs, count = prompt_of(model, batch), CAPACITY[model] - 2 * _PROMPT
    calls = [partial(generate, inputs, each) for each in (count, 1)]
    racing.waited(calls * 2)

    def timed() -> dict[str, Any]:
        whole, first = (statistics.median(racing.waited([call] * _REPEATS)) for call in calls)
        times = {"first": first, "token": (whole - first) / (count - 1)}
        return row | {"model": model, "batch": batch} | times

    return timed


def main() -> None:
    parser = racing.parser_for(__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    args = parser.parse_args()
    precisions = {"llama": ("fp16", "int4"), "whisper": ("fp16",)}
    work = [(ours, Subject(model, each)) for model in args.models for each in precisions[model]]
    work += [(theirs, Subject(model, batch)) for model in args.models for batch in BATCHES]
    rows = racing.race(work, args.results, args.minutes)
    cells = {(row["model"], row["batch"], row["route"]): row for row in rows}

    def figures(key: tuple[str, int, str]) -> list[str]:
        own, peer = cells[key], cells.get((*key[:2], PEER))
        ratio = f"{peer['token'] / own['token']:.2f}" if peer else ""
        size = f"{own['megabytes']:.0f}" if "megabytes" in own else ""
        return [*map(str, key), f"{own['token']:.3f}", ratio, f"{own['first']:.2f}", size]

    head = ["Model", "Batch", "Route", "ms a token", "Speed-up", "First token, ms", "Plans, MB"]
    racing.print_table(head, map(figures, sorted(cells)))


if __name__ == "__main__":
    main()
