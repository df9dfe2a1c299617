"""python -m bench [CASE ...] [--workers N ...]"""

import argparse
import os
import platform
import shutil
import sys
import time
from pathlib import Path

from bench.cases import ALONE, ON_WORKERS
from bench.results import Results
from bench.rig import Rig, empty_project, private_cloud

_PROGRAMS = ("gcloud", "rsync", "ssh", "sshd")


def main() -> None:
    known = [*ALONE, *ON_WORKERS]
    parser = argparse.ArgumentParser(prog="python -m bench")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(known)}; all by default")
    parser.add_argument(
        "--workers", nargs="+", type=int, choices=[2**n for n in range(9)], help="instead of each case's own sizes"
    )
    parser.add_argument("--rounds", type=int, help="for every comparison, instead of its own number")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "build" / "bench.json")
    options = parser.parse_args()
    if unknown := [case for case in options.cases if case not in known]:
        parser.error(f"there is no case {unknown[0]}")
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")]:
        sys.exit(f"The benchmark needs {', '.join(missing)}.")
    results, output, started = Results(options.rounds), options.output.absolute(), time.monotonic()
    try:
        run(options.cases or known, options.workers, results)
    finally:
        results.save(output)
        machine = f"{len(os.sched_getaffinity(0))} cores, {platform.machine()}, Python {platform.python_version()}"
        print(f"\n{results.table()}\n\nMeasured in {time.monotonic() - started:.0f} s on {machine}.")


def run(chosen: list[str], workers: list[int] | None, results: Results) -> None:
    by_size = {}
    for name, (case, sizes) in ON_WORKERS.items():
        if name in chosen:
            for size in workers or sizes:
                by_size.setdefault(size, []).append(case)
    with private_cloud() as cloud:
        for name, case in ALONE.items():
            if name in chosen:
                case(cloud, results)
        for size, cases in sorted(by_size.items()):
            with empty_project(cloud, size) as project:
                rig = Rig(cloud, project)
                for case in cases:
                    case(rig, results)
                    rig.close_kept_connections()


main()
