"""Time and memory of `imgparquet build` on 100,000 and on one million small images."""

import json
import tempfile
from functools import partial

import harness

IMAGES = (100_000, 1_000_000)
CLIENT_BYTES_PER_IMAGE = 40
LINEAR_WITHIN = 1.2
BILLION = 1e9


def build(workload: harness.Workload, runs: list[harness.Run]) -> float:
    with tempfile.TemporaryDirectory(dir=workload.folder.parent) as folder:
        run = harness.run([harness.COMMAND_LINE, "build", workload.folder, folder, *workload.flags, "--json"])
    if (rows := json.loads(run.stdout)["rows"]) != workload.rows:
        raise RuntimeError(f"The build gave {rows:,} rows of {workload.rows:,}.")
    runs.append(run)
    return run.seconds


def main() -> None:
    args = harness.argument_parser(__doc__, repeats=1).parse_args()
    harness.compile_package()
    small, large = workloads = [harness.digits(args, times=count / harness.DIGITS) for count in IMAGES]
    for workload in workloads:
        harness.warm(workload.folder)
    runs: dict[str, list[harness.Run]] = {f"{workload.rows:,}": [] for workload in workloads}
    contenders = {
        name: partial(build, workload, runs[name]) for name, workload in zip(runs, workloads, strict=True)
    }
    times = list(harness.interleave(contenders, args.repeats).values())
    clients = [max(run.peak_client_memory for run in each) for each in runs.values()]
    totals = [max(run.peak_memory for run in each) for each in runs.values()]

    print(f"{harness.hardware()}\n")
    harness.print_table(
        ["Images", "Seconds", "Images/s", "Client's peak, MB", "With workers, MB"],
        [
            [
                name,
                f"{time:.1f}",
                f"{each.rows / time.median:,.0f}",
                f"{client / 1e6:,.0f}",
                f"{total / 1e6:,.0f}",
            ]
            for name, each, time, client, total in zip(runs, workloads, times, clients, totals, strict=True)
        ],
    )
    added = large.rows - small.rows
    core_seconds, memory = (
        (times[1].median - times[0].median) * harness.CORES / added,
        (clients[1] - clients[0]) / added,
    )
    growth = (times[1].median / large.rows) / (times[0].median / small.rows)
    harness.print_table(
        ["Target", "Measured", ""],
        [
            [
                f"The client holds under {CLIENT_BYTES_PER_IMAGE} bytes for each further image",
                f"{memory:,.0f} bytes",
                harness.verdict(memory < CLIENT_BYTES_PER_IMAGE),
            ],
            [
                f"Time per image grows at most {LINEAR_WITHIN}×",
                f"{growth:.2f}×",
                harness.verdict(growth <= LINEAR_WITHIN),
            ],
        ],
    )
    stored = json.loads(runs[f"{large.rows:,}"][0].stdout)["bytes"] / large.rows
    harness.print_table(
        ["", "Each further image", "A billion, extrapolated"],
        [
            [
                "Time × cores",
                f"{core_seconds * 1e6:,.0f} µs",
                f"{core_seconds * BILLION / 3600:,.0f} core-hours",
            ],
            ["Stored", f"{stored:,.0f} bytes", f"{stored * BILLION / 1e9:,.0f} GB"],
        ],
    )


if __name__ == "__main__":
    main()
