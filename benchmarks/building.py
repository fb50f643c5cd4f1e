"""imgparquet's builds against those of the peers that come closest, for more rounds than `peers.py` has time for.

Run `peers.py` first: it checks the rows, and shows which peers those are.
"""

from __future__ import annotations

import harness
from comparison.entry import Entry
from comparison.environments import CONTENDERS
from comparison.report import TARGETS

CLOSEST = {"digits": ("daft", "lance"), "photos": ("datasets", "litdata")}


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=CLOSEST, default=CLOSEST, help="the workloads to run")
    args = parser.parse_args()
    harness.compile_package()
    named = {contender.name: contender for contender in CONTENDERS}
    rows = []
    for workload in (getattr(harness, name)(args) for name in args.only):
        first, second = (named[name] for name in CLOSEST[workload.name])
        builders = {}
        for contender in (first, named["imgparquet"], second):  # ours runs next to both
            contender.install(args.work)
            builders[contender.title] = Entry(contender, workload, args.work).builder()
        rates = harness.interleave(builders, args.repeats)
        ours = rates.pop("imgparquet")
        ratio = ours.median / max(rate.median for rate in rates.values())
        target = TARGETS["build", workload.name]
        peers = "; ".join(f"{title} {rate:,.0f}" for title, rate in rates.items())
        rows.append(
            [
                workload.name,
                f"{ours:,.0f}",
                peers,
                f"{ratio:.2f}",
                f"≥ {target}: {harness.verdict(ratio >= target)}",
            ]
        )
    print(f"{harness.hardware()}. Median (range) of {args.repeats} runs.\n")
    harness.print_table(["Images per second", "imgparquet", "Peers", "Over the faster", "Target"], rows)


if __name__ == "__main__":
    main()
