"""The cases and their targets."""

import time
from functools import partial

from bench.results import Results, measure, times
from bench.rig import Rig, empty_project
from support.gcloud import Gcloud
from tpustack.rehearsal.client import Rehearsal

FILES = 2000
_DELAYS = (0.25, 0.5)  # long enough that reading the code, which goes on during the login, hides no round trip


def exec_true(rig: Rig, results: Results) -> None:
    quick, slow = (5, 3) if rig.workers <= 16 else (3, 1) if rig.workers <= 64 else (1, 1)
    tools = {
        "tpustack": (quick, partial(rig.tpustack, "exec", "true")),
        "gcloud": (slow, partial(rig.gcloud, "$SSH --command=true")),
        "ssh": (slow, rig.exec_with_ssh),
    }
    took = results.race("exec", rig.workers, tools)
    ratio, peak = took["gcloud"].seconds / took["tpustack"].seconds, took["tpustack"].peak_mb
    results.judge("exec", rig.workers, times(took), f"{ratio:.1f}x as fast as gcloud", "at least 3x", ratio >= 3)
    if rig.workers >= 256:
        results.judge("exec", rig.workers, "the client's peak memory", f"{peak:.0f} MB", "under 150 MB", peak < 150)


def first_push(rig: Rig, results: Results) -> None:
    rig.tpustack("run", "--detach")
    rig.write_tree(FILES)
    with rig.relayed(0):
        before = rig.bytes_sent()
        sample = rig.tpustack("run", "--detach")
        results.record("first-push", rig.workers, "tpustack", [sample], bytes=rig.bytes_sent() - before)
    smallest, *larger = rows = [row for row in results.rows if row["case"] == "first-push"]
    if larger:
        sent = ", ".join(f"{row['bytes'] / 1e6:.1f} MB sent for {row['workers']}" for row in (smallest, rows[-1]))
        ratio = rows[-1]["bytes"] / smallest["bytes"]
        sizes = f"{smallest['workers']}, {rig.workers}"
        results.judge("first-push", sizes, sent, f"{ratio:.2f}x the bytes", "at most 1.2x", ratio <= 1.2)


def relaunch(rig: Rig, results: Results) -> None:
    rig.write_tree(FILES)
    for tool in ("tpustack", "rsync+ssh", "tpustack"):  # the first copies; then a launch that records the hashes
        rig.relaunch(tool)
    rounds = {"tpustack": 3, "rsync+ssh": 3, "gcloud": 1}
    took = results.race("relaunch", rig.workers, {tool: (n, partial(rig.relaunch, tool)) for tool, n in rounds.items()})
    for rival, target in (("gcloud", 10), ("rsync+ssh", 1)):
        pair, ratio = {tool: took[tool] for tool in ("tpustack", rival)}, took[rival].seconds / took["tpustack"].seconds
        result = f"{ratio:.2f}x as fast as {rival}"
        results.judge("relaunch", rig.workers, times(pair), result, f"at least {target}x", ratio >= target)


def round_trips(rig: Rig, results: Results) -> None:
    """Work takes the same time at either delay, so what a longer delay adds is round trips alone."""
    rig.write_tree(FILES)
    rig.relaunch("tpustack")
    with rig.relayed(0.1):
        took = results.race("relaunch-100ms", rig.workers, {"tpustack": (3, partial(rig.relaunch, "tpustack"))})
    launches, logins = [], []
    for delay in _DELAYS:
        with rig.relayed(delay):
            launches.append(min(rig.relaunch("tpustack").seconds for _ in range(2)))
            logins.append(_login_seconds(rig))
    whole, login = ((slow - fast) / (_DELAYS[1] - _DELAYS[0]) for fast, slow in (launches, logins))
    measured = f"{times(took)} at 100 ms; {whole:.1f} round trips, {login:.1f} of them to log in"
    after = round(whole - login)
    results.judge("round-trips", rig.workers, measured, f"{after} after the login", "at most 6", after <= 6)


def _login_seconds(rig: Rig) -> float:
    with rig.driver.pod() as pod:
        started = time.perf_counter()
        pod.connect()
        return time.perf_counter() - started


def scale(rig: Rig, results: Results) -> None:
    rig.tpustack("run", "--detach")
    took = {"first-push": [], "relaunch": []}
    for files in (FILES, 10 * FILES):
        rig.write_tree(files)
        first = rig.tpustack("run", "--detach")
        took["first-push"].append(results.record(f"first-push-{files}-files", rig.workers, "tpustack", [first]))
        rig.relaunch("tpustack")
        tools = {"tpustack": (3, partial(rig.relaunch, "tpustack"))}
        took["relaunch"].append(results.race(f"relaunch-{files}-files", rig.workers, tools)["tpustack"])
    for step, (small, large) in took.items():
        ratios = large.seconds / small.seconds, large.peak_mb / small.peak_mb
        measured = f"{step}: " + " to ".join(f"{s.seconds:.2f} s and {s.peak_mb:.0f} MB" for s in (small, large))
        result = "{:.1f}x the time, {:.1f}x the memory".format(*ratios)
        results.judge("scale", rig.workers, measured, result, "at most 10x", max(ratios) <= 10)


def noop_up(cloud: Rehearsal, results: Results) -> None:
    with empty_project(cloud, 4) as project:
        cloud.control("faults", ssh_server="openssh")
        empty = project.root / "empty"
        empty.mkdir()
        runtime = "{name: python, options: {toolchain: pip, virtualenv: ../.venv}}"
        (empty / "Pulumi.yaml").write_text(f"name: empty\nruntime: {runtime}\n")
        (empty / "__main__.py").write_text("import pulumi\n")
        up, tools = ("pulumi", "up", "--yes", "--skip-preview"), {}
        for tool, folder in (("tpustack", project.root), ("empty", empty)):
            measure("pulumi", "stack", "init", "dev", cwd=folder)
            measure(*up, cwd=folder)
            tools[tool] = (3, partial(measure, *up, "--expect-no-changes", cwd=folder))
        took = results.race("noop-up", 4, tools)
    ratio = took["tpustack"].seconds / took["empty"].seconds
    results.judge("noop-up", 4, times(took), f"{ratio:.1f}x an empty program", "at most 3x", ratio <= 3)


def show_help(cloud: Rehearsal, results: Results) -> None:
    gcloud = Gcloud(cloud, cloud.folder.parent / "gcloud")
    gcloud("--help")
    tools = {
        "tpustack": (5, partial(measure, "tpustack", "--help")),
        "gcloud": (3, partial(measure, "gcloud", "--help", env=gcloud.env)),
    }
    took = results.race("help", 0, tools)
    ratio = took["gcloud"].seconds / took["tpustack"].seconds
    results.judge("help", "", times(took), f"{ratio:.1f}x as fast as gcloud", "at least 3x", ratio >= 3)


ALONE = {"help": show_help, "noop-up": noop_up}
# The cases of one size share a slice, in this order.
ON_WORKERS = {
    "exec": (exec_true, [4, 16, 64, 256]),
    "first-push": (first_push, [4, 64]),
    "round-trips": (round_trips, [4]),
    "relaunch": (relaunch, [16]),
    "scale": (scale, [1]),
}
