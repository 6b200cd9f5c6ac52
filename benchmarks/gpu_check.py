"""Everything that needs a GPU, offline and within eight minutes: the build, the self-checks, the
main job, the benchmark, the tests and compute-sanitizer. The report is rewritten at each step."""

import argparse
import contextlib
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
DEADLINE = 465.0  # Seconds, which leaves time to stop a step and write the report.

# An editable install would be imported in preference to the build under test.
SITE_CUSTOMIZE = """import sys
sys.meta_path[:] = [f for f in sys.meta_path if "ntkit" not in type(f).__module__]
"""


class Step(NamedTuple):
    name: str
    seconds: float  # The most that it may take, so that one hang does not cost the other steps.
    command: list[str]
    prints_json: bool = False


def sources_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted([*ROOT.glob("csrc/core/**/*.*"), *ROOT.glob("csrc/cuda/**/*.*")]):
        digest.update(f"{path.relative_to(ROOT).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def find_sanitizer() -> str:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    path = os.pathsep.join([*os.get_exec_path(), *(f"{home}/bin" for home in homes if home)])
    return shutil.which("compute-sanitizer", path=path) or "compute-sanitizer"


def card_capabilities() -> str:
    """Building for these cards alone leaves more of the time for running. Empty if unknown."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return ""
    return ",".join(sorted(set(re.findall(r"\d+\.\d", listed.stdout))))


def plan(work: Path, rehearse: bool) -> list[Step]:
    python = [sys.executable, *(["-m", "emulator.rehearse"] if rehearse else [])]
    build = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index"]
    build += ["--no-deps", "--target", f"{work}/site", f"--config-settings=build-dir={work}/cmake"]
    doctor = [*python, "-m", "ntkit", "doctor"]
    benchmark = [
        *python,
        "benchmarks/gpu.py",
        *(["--samples=40", "--rounds=1"] if rehearse else []),
    ]
    spectrum = [*python, "-m", "ntkit", "spectrum", "--json", "--out", f"{work}/spectrum"]
    spectrum += ["--size=4", "--widths=8"] if rehearse else ["--device=cuda"]
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
    # Every public function, study, command and zoo model.
    calls = [*pytest, "tests/on_device", *(["-k", "lstm"] if rehearse else [])]
    tests = [*pytest, "tests/cuda/test_device.py", "-k"]
    tests.append("emulated and stream" if rehearse else "hardware")
    steps = [
        Step("build", 200, [*build, "."]),
        Step("doctor", 60, [*doctor, "--json"], prints_json=True),
        Step("spectrum", 60, spectrum, prints_json=True),
        Step("benchmark", 130, benchmark, prints_json=True),
        Step("calls", 120, calls),
        Step("tests", 120, tests),
    ]
    # The self-checks run every kernel, on partly filled tiles.
    for tool in ("memcheck", "racecheck", "synccheck", "initcheck"):
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        steps.append(Step(tool, 70, [find_sanitizer(), *options, *doctor]))
    return steps


def run_step(step: Step, seconds: float, environment: dict[str, str]) -> dict[str, Any]:
    if seconds <= 0:
        return {"outcome": "not run: out of time", "seconds": 0, "output": ""}
    if step.name.endswith("check"):  # Torch's cache would hide an overrun inside one of its blocks.
        environment = {**environment, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    start, pipe = time.monotonic(), subprocess.PIPE
    try:
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=environment,
            stdout=pipe,
            stderr=pipe,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        return {"outcome": "failed", "seconds": 0, "output": str(error)}
    try:
        output, errors = process.communicate(timeout=seconds)
        outcome = "passed" if process.returncode == 0 else "failed"
    except BaseException as stop:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        if not isinstance(stop, subprocess.TimeoutExpired):
            raise
        output, errors = process.communicate()
        outcome = "timed out"
    record = {"outcome": outcome, "seconds": round(time.monotonic() - start, 1)}
    if step.prints_json and output.startswith("{"):
        with contextlib.suppress(json.JSONDecodeError):
            record["result"], output = json.loads(output), ""
    return {**record, "output": (errors + output)[-20000:]}


def run_all(
    steps: list[Step], environment: dict[str, str], report: dict[str, Any], out: Path
) -> bool:
    end = time.monotonic() + DEADLINE
    done = report["steps"] = {}
    for step in steps:
        done[step.name] = run_step(step, min(step.seconds, end - time.monotonic()), environment)
        cards = done.get("doctor", {}).get("result", {}).get("gpus")
        report["card"] = cards[0]["name"] if cards else None
        report["passed"] = [one["outcome"] for one in done.values()] == ["passed"] * len(steps)
        out.write_text(json.dumps(report, indent=1) + "\n")

        record = done[step.name]
        print(f"{step.name:<12}{record['outcome']} ({record['seconds']} s)", flush=True)
        if record["outcome"] != "passed":
            print(record["output"][-2000:], flush=True)
        if "result" in record and (step.name == "benchmark" or record["outcome"] != "passed"):
            print(json.dumps(record["result"]), flush=True)
        if step.name == "build" and record["outcome"] != "passed":
            break
        if step.name == "doctor" and "result" in record and report["card"] is None:
            print("No GPU that the kernels can run on. Try --rehearse.")
            report["passed"] = False
            break
    return report["passed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check/report.json")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="the build and doctor always run")
    parser.add_argument("--rehearse", action="store_true", help="on the emulator, with no GPU")
    options = parser.parse_args()

    work = ROOT / "build" / ("gpu-rehearsal" if options.rehearse else "gpu-check")
    shutil.rmtree(work / "site", ignore_errors=True)
    for folder in (work / "site", options.out.parent):
        folder.mkdir(parents=True, exist_ok=True)
    (work / "site/sitecustomize.py").write_text(SITE_CUSTOMIZE)
    paths = [work / "site", ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "NTKIT_CUDA": "ON"}
    # CMake may be a package of this Python's, whose folder need not be on PATH.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if capabilities := "90" if options.rehearse else card_capabilities():
        environment.setdefault("NTKIT_CUDA_ARCHITECTURES", capabilities)
    if options.rehearse:
        os.environ["PATH"] = os.pathsep.join(
            [str(ROOT / "tests/emulator/bin"), *os.get_exec_path()]
        )

    steps = plan(work, options.rehearse)
    if unknown := set(options.only or ()) - {step.name for step in steps}:
        parser.error(f"no step {unknown.pop()!r}; there are {', '.join(s.name for s in steps)}")
    steps = [s for s in steps if not options.only or s.name in ("build", "doctor", *options.only)]
    report = {"rehearsal": options.rehearse, "kernel_sources_sha256": sources_hash()}
    passed = run_all(steps, environment, report, options.out)
    print(f"{'Passed' if passed else 'FAILED'}. The report is {options.out}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
