"""`ntkit doctor` shows the build, the devices and the result of each self-check."""

import argparse
import json
from typing import Any


def add_command(commands: Any) -> None:
    summary = "the build, the devices, and each GPU kernel's self-check"
    parser = commands.add_parser("doctor", help=summary, description=f"Show {summary}.")
    parser.set_defaults(run=_run)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    parser.allow_abbrev = False


def _run(options: argparse.Namespace) -> int:
    from ntkit.backend.diagnosis import diagnose

    report = diagnose()
    print(json.dumps(report) if options.json else _table(report))
    return 0 if report["healthy"] else 1


def _table(report: dict[str, Any]) -> str:
    torch_cuda = f"CUDA {report['torch_cuda']}" if report["torch_cuda"] else "no CUDA"
    lines = [
        ("ntkit", f"{report['ntkit']} on Python {report['python']}"),
        ("torch", f"{report['torch']}, with {torch_cuda}"),
        ("torch lacks", ", ".join(report["torch_lacks"]) or "nothing that ntkit reads"),
        ("CUDA kernels", report["cuda_build"] or "not built"),
    ]
    for name, status in report["backends"].items():
        state = "usable" if status["usable"] else "not usable"
        lines.append((f"backend {name}", f"{state}: {status['reason']}"))
    for card in report["gpus"]:
        about = f"{card['name']}, capability {card['capability']}, running {card['code']} code"
        lines.append((f"cuda:{card['index']}", card["obstacle"] or about))
        for kernel, why in card["failures"].items():
            lines.append((f"  {kernel}", f"FAILED: {why}" if why else "agrees with torch"))
    return "\n".join(f"{label:<16}{value}" for label, value in lines)
