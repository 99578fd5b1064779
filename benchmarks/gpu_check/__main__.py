"""On a real card, test all that the simulated one cannot. Without a card, run on the simulated one.

Writes report.md and recordings.zip. A part that is run again replaces its own results there, and keeps the others'.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from benchmarks.gpu_check import report
from benchmarks.gpu_check.parts import PARTS
from benchmarks.gpu_check.processes import wait_or_kill
from benchmarks.gpu_check.results import FAILED, ROOT, Results

STEPS_LIMIT_S = 450  # for a part's steps
PART_LIMIT_S = 465  # for its process, should that hang itself; ending it and saving fit into eight minutes
OUTPUT_BYTES = 2**18  # of the end of a part's output, so that the archive stays small
SIMULATOR = (sys.executable, str(ROOT / "tests/simgpu/simgpu"))


def environment():
    """One card, since frameworks spread over all that they see. With `CI` set, tests would fail where they skip."""
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    changes = {"CUDA_VISIBLE_DEVICES": first_card, "PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"}
    changes["HF_HUB_OFFLINE"] = "1"
    return {name: value for name, value in os.environ.items() if name != "CI"} | changes


def find_gpu():
    """Return the command that starts Python on a GPU, real or else simulated, and that machine's description."""
    errors = []
    for python in ((sys.executable,), (*SIMULATOR, sys.executable)):
        command = [*python, "-m", "benchmarks.gpu_check.machine"]
        done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=PART_LIMIT_S)
        if done.returncode == 0:
            return python, json.loads(done.stdout.splitlines()[-1])
        errors.append(done.stderr.strip())
    sys.exit("There is neither a GPU nor a simulated one to run on.\n" + "\n".join(dict.fromkeys(errors)))


def run_part(part, results, python, description):
    shutil.rmtree(results.folder, ignore_errors=True)
    results.folder.mkdir()
    started_at = time.time()
    command = [*python, "-m", "benchmarks.gpu_check.steps", part, results.folder, str(started_at + STEPS_LIMIT_S)]
    try:
        with results.output.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(command, env=environment(), start_new_session=True, **streams)
        status = wait_or_kill(process.pid, PART_LIMIT_S)
        if status is None:
            results.fail("The whole part", f"was ended after {PART_LIMIT_S} s")
        elif status:
            results.error("The whole part", f"{results.output.read_text(errors='replace')}\nStatus {status}.")
    except KeyboardInterrupt:
        results.fail("The whole part", "was interrupted")
        raise
    finally:
        started = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(started_at))
        results.conditions.write_text(
            json.dumps(description | {"started": started, "seconds": time.time() - started_at})
        )
        results.output.write_bytes(results.output.read_bytes()[-OUTPUT_BYTES:])


def save(parts_folder, out):
    with tempfile.TemporaryDirectory(dir=out) as drafts:
        archive = shutil.make_archive(f"{drafts}/recordings", "zip", parts_folder)
        Path(archive).replace(out / "recordings.zip")
    (out / "report.md").write_text(report.render(parts_folder), encoding="utf-8")


def run_parts(parts, out):
    """Return whether a check of these parts failed."""
    python, description = find_gpu()
    print(
        ("On the SIMULATED GPU: " if description["simulated"] else "On ") + description["machine"]["Card"], flush=True
    )
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        if (out / "recordings.zip").exists():
            shutil.unpack_archive(out / "recordings.zip", folder)
        for part in parts:
            results = Results(Path(folder, part))
            try:
                run_part(part, results, python, description)
            finally:
                save(Path(folder), out)
            print(f"{part}: {report.tally(results)}", flush=True)
            for result in results.read():
                if result.status == FAILED:
                    print(f"  {result.check}: {result.detail}", flush=True)
                    has_failed = True
    return has_failed


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--out", type=Path, default="gpu-check", metavar="FOLDER", help="by default, gpu-check")
    args = parser.parse_intermixed_args(arguments)
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"no such part: {', '.join(unknown)}. The parts are {', '.join(PARTS)}")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {args.out}: {error.strerror}")
    if not _is_ours_or_empty(args.out):
        parser.error(f"{args.out} has a report.md or recordings.zip that this command did not write")
    try:
        has_failed = run_parts(args.parts or list(PARTS), args.out)
    except KeyboardInterrupt:
        has_failed = True
    print(f"The report is {args.out / 'report.md'}")
    return int(has_failed)


def _is_ours_or_empty(out):
    """Whether writing the two files would destroy nothing else."""
    archive = out / "recordings.zip"
    if not archive.exists():
        return not (out / "report.md").exists()
    return zipfile.is_zipfile(archive) and any(part.name in PARTS for part in zipfile.Path(archive).iterdir())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a job's time limit also leaves a report
    sys.exit(main())
