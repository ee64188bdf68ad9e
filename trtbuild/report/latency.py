"""Formats latency measurements and tuning trials as rows of the summary."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from rich import filesize

from trtbuild.errors import listed
from trtbuild.profiles.optimization import describe
from trtbuild.records.latency import FormRace, Timing, TorchTiming, Traffic, Trial

_SLOWEST_LAYERS = 20


def latency_rows(timings: Sequence[Timing]) -> Iterator[tuple[str, str]]:
    for each in timings:
        figures = [
            f"{each.median_ms:.3f} ms median",
            f"{each.p99_ms:.3f} ms p99",
            f"{each.per_second:,.0f} calls/s",
            f"{filesize.decimal(each.device_memory)} on the GPU",
            f"first run {each.first_run_ms:,.0f} ms",
        ]
        shape = f"{describe(each.sizes)} (profile {each.plan_profile})"
        yield "latency", f"{shape}: {', '.join(figures)}"
        if each.torch:
            yield "torch", against_torch(each.torch, each.median_ms)
        for layer in each.layers[:_SLOWEST_LAYERS]:
            times = f"{layer.lost_ms:.3f} of {layer.ms:.3f} ms lost"
            yield "layer", f"{times}  {listed(layer.modules, 3) or layer.name}: {layer.reason}"
        if len(each.layers) > _SLOWEST_LAYERS:
            yield "layer", f"{len(each.layers)} layers in total; --json lists them all"


def against_torch(peer: TorchTiming, plan_ms: float) -> str:
    """Say how fast the plan is against the torch model."""

    def compared(ms: float) -> str:
        return f"{ms:.3f} ms (the plan is {ms / plan_ms:.2f}x as fast)"

    compiled = compared(peer.compiled_ms) if peer.compiled_ms else f"failed: {peer.compile_error}"
    return f"in {peer.dtype}, eager {compared(peer.eager_ms)}; torch.compile {compiled}"


def traffic_rows(traffic: Traffic | None) -> Iterator[tuple[str, str]]:
    """Yield a summary row for the benchmark whose input shapes vary between calls, if it ran."""
    if traffic:
        figures = [
            f"{traffic.median_ms:.3f} ms median",
            f"{traffic.p99_ms:.3f} ms p99",
            f"{traffic.slowest_ms:.1f} ms max",
            f"{traffic.per_second:,.0f} calls/s",
        ]
        calls = f"{traffic.calls:,} calls of {traffic.shapes} shapes, including host copies"
        yield "mixed", f"{calls}: {', '.join(figures)}"


def tuning_rows(trials: Sequence[Trial]) -> Iterator[tuple[str, str]]:
    yield from (("raced", _race_line(each)) for trial in trials for each in trial.forms)
    for trial in trials:
        outcome = trial.failure or f"{trial.median_ms:.3f} ms{' (kept)' if trial.chosen else ''}"
        yield "tried", f"{'; '.join(recipe_lines(trial.settings)) or 'as written'}: {outcome}"
    for trial in trials:
        if trial.chosen:
            lines = recipe_lines(trial.settings)
            yield "tuned", "add this to the recipe:" if lines else "nothing beat the recipe"
            yield from (("", line) for line in lines)


def _race_line(race: FormRace) -> str:
    layers = race.module or race.nodes[0]
    layers += f" and {len(race.nodes) - 1} like it" if len(race.nodes) > 1 else ""
    if race.rewritten_ms is None or race.plain_ms is None:
        return f"{layers}: `{race.name}` was not timed: {race.failure}"
    return f"{layers}: {race.rewritten_ms:.3f} ms with `{race.name}`, {race.plain_ms:.3f} without"


def recipe_lines(settings: dict[str, Any]) -> list[str]:
    """Convert settings with dotted keys, such as `builder.tf32`, to lines of recipe YAML."""
    sections: dict[str, list[str]] = {}
    lines = []
    for key, value in settings.items():
        section, _, name = key.partition(".")
        text = json.dumps(value, ensure_ascii=False)
        if not isinstance(value, dict):  # A mapping holds node names, which need their quotes.
            text = text.replace('"', "")
        if name:
            sections.setdefault(section, []).append(f"{name}: {text}")
        else:
            lines.append(f"{section}: {text}")
    return lines + [f"{name}: {{{', '.join(items)}}}" for name, items in sections.items()]
