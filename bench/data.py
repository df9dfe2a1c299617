"""The data cases: `mode: copy` against gcloud, and the first step with a warm compile cache against a cold one."""

import json
import os
import random
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

from bench.results import Results, Sample, measure, times
from bench.rig import empty_project
from support.datasets import make_bucket
from support.driver import Driver
from support.gcloud import Gcloud
from support.waiting import until
from tpustack.rehearsal.client import Rehearsal

_BYTES = 2 * 10**9
_FILES = 2000
_MODEL = """
    import json, os, time
    import jax, jax.numpy as jnp

    @jax.jit
    def layer(x, weight):
        return x + jax.nn.gelu(x * weight) * jnp.sin(x)

    def loss(weights, x):
        for weight in weights:
            x = layer(x, weight)
        return x.var()

    step = jax.pmap(lambda *given: jax.lax.pmean(jax.grad(loss)(*given), "devices"), axis_name="devices")
    devices = jax.local_device_count()
    inputs = jnp.ones((devices, 48, 64)), jnp.ones((devices, 8, 64))
    # CPU collectives connect at first use, and would not wait for a worker that is still compiling.
    jax.pmap(lambda x: jax.lax.psum(x, "devices"), axis_name="devices")(jnp.ones(devices)).block_until_ready()
    durations = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, seconds, **_: durations.append((name, seconds)))
    jax.block_until_ready(step(*inputs))
    compiling = max(seconds for name, seconds in durations if name.endswith("/backend_compile_duration"))
    was_cached = any(name.endswith("/cache_retrieval_time_sec") for name, _ in durations)
    with open(os.path.expanduser("~/first-step.json"), "w") as file:
        json.dump({"time": time.time(), "compiling": compiling, "was_cached": was_cached}, file)
"""


def copy(cloud: Rehearsal, results: Results) -> None:
    took = {files: _race_copies(cloud, results, files) for files in (_FILES, 10 * _FILES)}
    ours, theirs = took[_FILES]["tpustack"], took[_FILES]["gcloud"]
    ratio = theirs.seconds / ours.seconds
    result, is_met = f"{ratio:.1f}x as fast as gcloud, {ours.peak_mb:.0f} MB", ratio >= 1 and ours.peak_mb < 200
    results.judge("copy", 1, times(took[_FILES]), result, "at least 1x, under 200 MB", is_met)
    more = took[10 * _FILES]["tpustack"]
    growth = (more.seconds / ours.seconds, more.peak_mb / ours.peak_mb)
    measured = f"ten times the files: {more.seconds:.2f} s and {more.peak_mb:.0f} MB"
    result = "{:.1f}x the time, {:.1f}x the memory".format(*growth)
    results.judge("copy", 1, measured, result, "at most 10x", max(growth) <= 10)


def _race_copies(cloud: Rehearsal, results: Results, files: int) -> dict[str, Sample]:
    with empty_project(cloud, 1) as project:
        bucket, chance = make_bucket(cloud, files={"text/0/0": b""}), random.Random(0)
        project.configure(data={"text": {"from": "gs://lab-data/text", "mode": "copy"}}, job={"wait": True})
        project.workload(run="true")
        driver = Driver(project, cloud)
        driver.up()
        for number in range(files):
            bucket.write(f"text/{number // 100}/{number}", chance.randbytes(_BYTES // files))
        (home,), target = driver.homes(), project.root / "by-gcloud"
        agents = home / ".tpustack"
        gcloud = Gcloud(cloud, Path(tempfile.mkdtemp(dir=project.root)))
        # The worker's own command for the step, as its agent has left it, and that worker's metadata address.
        step = [sys.executable, "-IS", agents / "agent/current", "data", agents / "steps/data/data.json"]
        agent = psutil.Process(int((agents / "agent.lock").read_text()))
        variables = {"HOME": str(home), "GCE_METADATA_HOST": agent.environ()["GCE_METADATA_HOST"]}

        def into(folder: Path, *command: object, env: dict[str, str]) -> Sample:
            folder.mkdir(exist_ok=True)
            os.sync()
            sample = measure(*command, env=env)
            sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
            assert (len(sizes), sum(sizes)) == (files, _BYTES), f"{command} did not copy everything"
            shutil.rmtree(folder)
            return sample

        tools = {"tpustack": (3, partial(into, agents / "data/text", *step, env=variables))}
        if files == _FILES:
            command = ["gcloud", "storage", "cp", "--recursive", "gs://lab-data/text", target]
            tools["gcloud"] = (3, partial(into, target, *command, env=gcloud.env))
        return results.race(f"copy-{files}", 1, tools)


def compile_cache(cloud: Rehearsal, results: Results) -> None:
    for workers in (1, 4):
        _first_steps(cloud, results, workers)


def _first_steps(cloud: Rehearsal, results: Results, workers: int) -> None:
    with empty_project(cloud, workers) as project:
        driver = Driver(project, cloud)
        project.write("model.py", _MODEL)
        project.workload(framework="jax", python=None)

        def set_up_slice() -> None:
            """With the cache off, so that loading it is timed."""
            project.configure(job={"wait": True, "compile_cache": False})
            project.workload(run=f"python -c 'import jax' {os.urandom(4).hex()}")
            driver.up()
            driver.open_to_commands()
            project.configure(job={"compile_cache": None})
            project.workload(run="python model.py")

        def first_step(name: str) -> tuple[Sample, list[dict]]:
            """Also returns what each worker reports."""
            marks = [home / "first-step.json" for home in driver.homes()]
            for mark in marks:
                mark.unlink(missing_ok=True)
            started = time.time()
            peak_mb = measure("tpustack", "run", "-s", "dev").peak_mb
            reports = [json.loads(mark.read_text()) for mark in marks]
            sample = Sample(max(report["time"] for report in reports) - started, peak_mb)
            hits = sum(report["was_cached"] for report in reports)
            return results.record("compile-cache", workers, name, [sample], hits=hits), reports

        set_up_slice()
        cold, cold_reports = first_step("cold")
        relaunch, relaunch_reports = first_step("relaunch")
        cloud.control("preempt")
        until(lambda: driver.held()[1] == [])
        set_up_slice()
        new_slice, new_slice_reports = first_step("new-slice")
    compiling = min(report["compiling"] for report in cold_reports)
    hits = sum(report["was_cached"] for report in relaunch_reports + new_slice_reports)
    took = {"cold": cold, "relaunch": relaunch, "new-slice": new_slice}
    measured = f"{times(took)}; {compiling:.0f} s to compile; {hits} of {2 * workers} hits"
    shares = [warm.seconds / cold.seconds for warm in (relaunch, new_slice)]
    result = "{:.2f}x and {:.2f}x the cold time".format(*shares)
    is_met = max(shares) <= 1 / 3 and compiling >= 10
    results.judge("compile-cache", workers, measured, result, "at most a third, of a 10 s compile or more", is_met)
