"""What nbgpudiag costs, with the live panel on in a real kernel. Prints Markdown, and exits 1 if a target is missed.

Use an idle Linux machine with two cores or more. Where there is no GPU, the GPU's rows run on the simulated one.
"""

import argparse
import os
import platform
import statistics
import subprocess
import sys
from importlib.metadata import version

from benchmarks.overhead import checks, peers, profile, steady, whole_runs
from benchmarks.tables import met, print_table
from tests import simulator
from tests.workloads import check

# Each loop's title, and its target after the first seconds.
LOOPS = {
    "tiny": ("Steps under 1 ms", 0.03),
    "long": ("Steps of 10 ms or more", 0.01),
    "modules": ("1,000 modules", 0.01),
    "workers": ("Loading with a worker", 0.01),
}
HARD_SHAPES = {
    "reads": "2,000 calls of `.item()` a step",
    "many-reads": "50,000 calls of `.item()` a step",
    "unrolled": "Training, with a model call for each of 200 tokens",
    "tokens": "Generating 200 tokens for each batch",
    "free-tokens": "Generating with no loader, so that each token is a step",
}
COSTLY_WORKLOADS = ("six_workers_on_one_core", "small_gan", "priorities_kept_as_tensors", "tiny_batches")
WHOLE_RUN_TARGET = 0.05
ESTIMATE_TOLERANCE = 0.02


def percent(share):
    return f"{100 * share:.1f} %"


def mean_with_error(shares):
    """The mean, and its standard error."""
    mean = percent(statistics.fmean(shares))
    return f"{mean} ± {100 * statistics.stdev(shares) / len(shares) ** 0.5:.1f}" if len(shares) > 1 else mean


def one_core_rows(args, magic=steady.MAGIC):
    for device, name in loops_on(args.single_core_devices):
        rounds = [steady.side_by_side(name, device, args.seconds, magic) for _ in range(args.rounds)]
        afterwards = [one.afterwards for one in rounds]
        row = {
            "Loop": LOOPS[name][0],
            "On": args.places[device],
            "Step": f"{1000 * statistics.fmean(one.step_s for one in rounds):.1f} ms",
            "First second": mean_with_error([one.first_second for one in rounds]),
            "First 5 s": mean_with_error([one.first_seconds for one in rounds]),
            "Afterwards": mean_with_error(afterwards),
        }
        yield row | (against_target(name, afterwards) | whole_and_estimate(rounds) if magic else {})


def two_core_rows(args, magic=steady.MAGIC):
    for device, name in loops_on(args.devices):
        afterwards = [steady.in_turns(name, device, args.seconds, magic) for _ in range(args.rounds)]
        row = {"Loop": LOOPS[name][0], "On": args.places[device], "Afterwards": mean_with_error(afterwards)}
        yield row | (against_target(name, afterwards) if magic else {})


def hard_shape_rows(args):
    device = args.single_core_devices[-1]
    for name, title in HARD_SHAPES.items():
        rounds = [steady.side_by_side(name, device, args.seconds) for _ in range(args.rounds)]
        yield {
            "Loop": title,
            "On": args.places[device],
            "Step": f"{1000 * statistics.fmean(one.step_s for one in rounds):.0f} ms",
            "Afterwards": mean_with_error([one.afterwards for one in rounds]),
            **whole_and_estimate(rounds),
            "Met": met(statistics.fmean(one.whole for one in rounds) <= WHOLE_RUN_TARGET),
        }


def peer_rows(args):
    peers.install()
    for device, name in loops_on(args.single_core_devices):
        row = {"Loop": LOOPS[name][0], "On": args.places[device]}
        yield row | {peer: percent(peers.time_peer(peer, name, device)) for peer in peers.PEERS}


def workload_rows(args):
    """Each workload once. They are sized for the simulated GPU."""
    if not simulator.present():
        return
    for path in filter(whole_runs.runs_to_its_end, args.workloads):
        run = whole_runs.time_workload(path)
        is_met = run.overhead <= WHOLE_RUN_TARGET and abs(run.estimate - run.overhead) <= ESTIMATE_TOLERANCE
        yield {
            "Workload": f"`{path.stem}`",
            "Plain": f"{run.plain_s:.1f} s",
            "Whole run": percent(run.overhead),
            "Own estimate": percent(run.estimate),
            "Met": met(is_met),
        }


def profile_rows(args):
    def row(title, shares):
        return {"Run": title} | {source: percent(share) for source, share in shares.items()}

    device = args.devices[-1]
    for name, (title, _) in LOOPS.items():
        yield row(f"{title}, after 5 s", profile.profile_loop(name, device, steady.FIRST_S, 2 * args.seconds))
    for name, title in HARD_SHAPES.items():
        yield row(title, profile.profile_loop(name, device, 0, steady.FIRST_S + args.seconds))
    for name in COSTLY_WORKLOADS if simulator.present() else ():
        yield row(f"`{name}`", profile.profile_workload(check.HERE / f"{name}.py"))


def check_rows(args):
    for device in args.devices:
        yield from checks.run_checks(device)


def loops_on(devices):
    return [(device, name) for device in devices for name in LOOPS]


def against_target(name, afterwards):
    target = LOOPS[name][1]
    return {"Target": f"{100 * target:.0f} %", "Met": met(statistics.fmean(afterwards) <= target)}


def whole_and_estimate(rounds):
    return {
        "Whole run": mean_with_error([one.whole for one in rounds]),
        "Own estimate": percent(statistics.fmean(one.estimate for one in rounds)),
    }


PARTS = {
    "one-core": one_core_rows,
    "two-cores": two_core_rows,
    "one-core-plain": lambda args: one_core_rows(args, magic=""),
    "two-cores-plain": lambda args: two_core_rows(args, magic=""),
    "hard-shapes": hard_shape_rows,
    "peers": peer_rows,
    "workloads": workload_rows,
    "profile": profile_rows,
    "checks": check_rows,
}


def restart_on_simulator_if_needed():
    """Without the launcher's shared card, so that each kernel can make one of its own."""
    has_gpu = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if "SIMGPU_STATE" in os.environ or (not simulator.present() and subprocess.run(has_gpu).returncode):
        launcher = [sys.executable, checks.ROOT / "tests/simgpu/simgpu", "env", "-u", "SIMGPU_STATE"]
        os.execv(sys.executable, [*launcher, sys.executable, "-m", "benchmarks.overhead", *sys.argv[1:]])


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--devices", nargs="+", choices=("cpu", "gpu"), default=["cpu", "gpu"])
    parser.add_argument("--workloads", nargs="+", default=[], metavar="NAME", help="for that part; all by default")
    parser.add_argument("--rounds", type=int, default=4, help="runs of each loop (4)")
    parser.add_argument("--seconds", type=float, default=4, help="length of each, after the first five seconds (4)")
    parser.add_argument("--quick", action="store_true", help="only the GPU's rows of two-cores and checks, in 3 rounds")
    args = parser.parse_args()
    if args.rounds < 1 or args.seconds <= 0:
        parser.error("it needs at least one round, of more than 0 seconds")
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("it needs two cores")
    if args.quick:
        args.parts, args.devices, args.rounds = ["two-cores", "checks"], ["gpu"], 3
    args.workloads = check.chosen_workloads(parser, args.workloads)
    return args


def main():
    args = parse_arguments()
    if "gpu" in args.devices:
        restart_on_simulator_if_needed()
    check.import_ahead(args.workloads if "workloads" in args.parts else [])
    args.places = {device: steady.describe_device(device) for device in args.devices}
    # Two kernels at once would share a real card.
    args.single_core_devices = args.devices if simulator.present() else ["cpu"]
    args.places.setdefault("cpu", "CPU")

    all_met = True
    for part in args.parts:
        rows = []
        for row in PARTS[part](args):
            print(*row.values(), sep="; ", file=sys.stderr, flush=True)
            rows.append(row)
            all_met &= row.get("Met") != met(False)
        print(f"### {part}\n")
        print_table(rows)
    print(f"Means ± standard errors of {args.rounds} rounds of {steady.FIRST_S:g} + {args.seconds:g} s.", end=" ")
    print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, torch {version('torch')}.")
    return not all_met


if __name__ == "__main__":
    sys.exit(main())
