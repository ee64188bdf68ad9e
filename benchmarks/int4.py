"""SmolLM2-135M's perplexity in int4, against plain rounding and Model Optimizer. No GPU.

    python benchmarks/int4.py FOLDER [--peer PYTHON]

Every route calibrates on the same passages of Python's language reference, and is scored on others
of it. Ours run under emulation. PYTHON is that of an environment with `nvidia-modelopt` and
transformers; its AWQ gets blocks of 64, as fine as any of ours, and computes in fp32.
"""

from __future__ import annotations

import argparse
import subprocess
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers as hf

HUB = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, CALIBRATED, SCORED = 128, 64, 32


def passages() -> tuple[np.ndarray, np.ndarray]:
    """Return the token rows to calibrate on, and those to score on. No paragraph is in both."""
    paragraphs = dict.fromkeys(
        " ".join(p.split()) for t in topics.values() for p in t.split("\n\n")
    )
    text = "\n".join(each for each in paragraphs if len(each) > 200)
    tokens = hf.AutoTokenizer.from_pretrained(HUB)(text, verbose=False).input_ids
    rows = np.reshape(tokens[: len(tokens) // LENGTH * LENGTH], (-1, LENGTH))
    first, second = rows[: len(rows) // 2 - 4], rows[len(rows) // 2 :]
    rng = np.random.default_rng(0)
    return rng.permutation(first)[:CALIBRATED], rng.permutation(second)[:SCORED]


def perplexity(logits_of: Callable[[np.ndarray], Any]) -> str:
    losses = [
        torch.nn.functional.cross_entropy(
            torch.as_tensor(logits_of(row[None]))[0, :-1].float(), torch.tensor(row[1:])
        )
        for row in passages()[1]
    ]
    return f"perplexity {torch.stack(losses).mean().exp():.2f}"


def of_torch(model: Any) -> str:
    return perplexity(lambda tokens: model(torch.tensor(tokens)).logits)


def ours(folder: Path, rounding: str) -> str:
    import yaml

    import trtbuild
    from trtbuild.accuracy.cpu.emulation import emulated
    from trtbuild.accuracy.cpu.session import Session
    from trtbuild.graph.io import files

    np.savez(folder / "text.npz", input_ids=passages()[0])
    recipe = {
        "model": {"huggingface": HUB},
        "inputs": {
            "input_ids": {"shape": [1, LENGTH], "dtype": "int64"},
            "attention_mask": {"value": None},
        },
        "data": "text.npz",
        "precision": "int4",
        "calibration": {"rounding": rounding},
    }
    if rounding == "nearest":  # plain rounding is to be scored as it is, however far off
        recipe["verify"] = {"metric": "trtbuild.accuracy.metrics:relative_error", "tolerance": 9}
    (folder / "net.yaml").write_text(yaml.safe_dump(recipe))
    trtbuild.export(folder / "net.yaml", folder)
    graph = files.load(folder / "net.onnx")
    session = Session(emulated(graph))
    return f"{perplexity(lambda tokens: session({'input_ids': tokens})['logits'])}, {sizes(graph)}"


def sizes(graph: Any) -> str:
    """Describe the size of the matmul weights in the decoder's layers, against fp16."""
    config = hf.AutoConfig.from_pretrained(HUB)
    with torch.device("meta"):
        layers = hf.AutoModel.from_config(config).layers
    total = sum(each.numel() for each in layers.parameters() if each.ndim == 2)
    pairs = [node.inputs[:2] for node in graph.nodes if node.op == "DequantizeLinear"]
    packed = sum(codes.values.size for codes, _ in pairs)
    size = packed / 2 + sum(scales.values.nbytes for _, scales in pairs) + 2 * (total - packed)
    return f"{packed / total:.1%} of the weights in int4, at {size / (2 * total):.1%} of their size"


def theirs(model: Any) -> str:
    import modelopt.torch.quantization as mtq

    def with_blocks_of_64(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: 64 if k == -1 else with_blocks_of_64(v) for k, v in value.items()}
        return list(map(with_blocks_of_64, value)) if isinstance(value, list) else value

    def calibrate(model: Any) -> None:
        for rows in np.split(passages()[0], 8):
            model.model(torch.tensor(rows))

    return of_torch(mtq.quantize(model, with_blocks_of_64(mtq.INT4_AWQ_CFG), calibrate))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer")
    parser.add_argument("--as-the-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    model = hf.AutoModelForCausalLM.from_pretrained(HUB, dtype=torch.float32)
    if options.as_the_peer:
        print("Model Optimizer's AWQ:", theirs(model), flush=True)
        return
    options.folder.mkdir(parents=True, exist_ok=True)
    print("fp32:", of_torch(model), flush=True)
    for rounding in ("compensated", "nearest"):
        print(f"{rounding}:", ours(options.folder, rounding), flush=True)
    if options.peer:
        subprocess.run([options.peer, __file__, options.folder, "--as-the-peer"], check=True)


if __name__ == "__main__":
    main()
