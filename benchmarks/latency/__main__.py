"""The latency of trtbuild's plans against three peers, in one run on one GPU.

    python -m benchmarks.latency results.jsonl [MODEL...]

Every route is prepared in a process of its own, all at once, and then timed one at a time. It needs
`nvidia-modelopt[onnx]` and diffusers, and about 8 GB of memory for each model. To time many models,
run a few at a time with the same results file.
"""

from __future__ import annotations

from benchmarks import networks, racing
from benchmarks.latency import report, routes


def main() -> None:
    parser = racing.parser_for(__doc__)
    parser.add_argument("models", nargs="*", default=list(networks.ARCHITECTURES))
    names = [route.__name__ for route in routes.ROUTES]
    parser.add_argument("--without", action="append", default=[], choices=names, help="a route")
    args = parser.parse_args()
    chosen = [route for route in routes.ROUTES if route.__name__ not in args.without]
    work = [(route, model) for route in chosen for model in args.models]
    report.print_tables(racing.race(work, args.results, args.minutes))


if __name__ == "__main__":
    main()
