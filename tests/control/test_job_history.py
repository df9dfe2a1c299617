"""`jobs`, and reading past jobs with `logs` and `fetch`."""

import json
import re
from dataclasses import replace

import pytest

from support.waiting import until
from tpustack.core.threads import map_in_parallel

REPORT = """echo '{"loss": '$LOSS', "eval": {"steps": 10}, "note": "x"}' >$TPUSTACK_ARTIFACTS/metrics.json"""


def test_jobs_shows_metrics_and_sorts_by_them_also_after_destroy(deployed, project, jobs):
    project.configure(tpu={"price": 3600})
    deployed.up()
    arguments = ["--name", "l{LOSS}", "--each", "LOSS=2.5,NaN,0.25,10", "--env", "HF_TOKEN=hf_hidden"]
    deployed.tpustack("submit", *arguments, "--", REPORT)
    deployed.await_statuses(l10="succeeded")
    deployed.destroy()

    assert list(deployed.jobs("--sort", "loss")) == ["l0.25", "l2.5", "l10", "job", "lNaN"]
    assert list(deployed.jobs("l*", "--sort", "-LOSS")) == ["l10", "l2.5", "l0.25", "lNaN"]
    job = deployed.jobs()["l2.5"]
    assert job["metrics"] == {"loss": 2.5, "eval.steps": 10}
    assert 0 < job["usd"] == pytest.approx(job["seconds"], abs=0.06)
    output = deployed.tpustack("jobs")
    assert re.search(r"NAME +STATUS +COMMIT +WHO +VARIABLES +TIME +PREEMPTED +COST +loss +eval.steps", output)
    assert re.search(r"l2.5 +succeeded .* LOSS=2.5 HF_TOKEN=\[secret\] .* 2.5 +10\n", output)
    assert re.search(r"In all: 1 slice for \d+s, about \$\d+.\d\d. gs://\S+ holds \d+ kB", output)
    assert "Did you mean" in deployed.tpustack("jobs", "--sort", "los", code=1)

    project.configure(tpu={"price": 0})
    assert {job["usd"] for job in deployed.jobs().values()} == {0}


def test_a_timeline_has_the_time_that_a_preemption_lost(deployed, jobs, cloud):
    deployed.up()
    deployed.tpustack("submit", "--name", "a")
    watch = deployed.watch()
    jobs.await_starts("a")
    cloud.control("preempt")
    jobs.await_starts("a", "a")
    jobs.finish()
    watch.finish()
    timeline = deployed.jobs()["a"]["timeline"]
    assert [period["kind"] for period in timeline] == ["waiting", "set-up", "running", "lost", "set-up", "running"]
    assert [period["end"] for period in timeline[:-1]] == [period["start"] for period in timeline[1:]]
    assert re.search(r"\n\.+-+#+x+-+#+\n", deployed.tpustack("jobs", "a"))
    assert "In all: 2 slices" in deployed.tpustack("jobs")


def test_a_thousand_past_jobs_take_at_most_twenty_calls(deployed, jobs, cloud):
    deployed.faults(write_interval=0)
    deployed.up()
    deployed.await_statuses(job="succeeded")
    attempt, records = deployed.attempt(), deployed.records()
    deployed.destroy()
    stack = cloud.folder / "buckets" / records.bucket.name / ".tpustack/dev"

    def store(index):
        past = replace(attempt, job=replace(attempt.job, id=f"past{index}", name=f"past-{index}"))
        records.save_status(past)
        records.save_ending(past)
        (stack / f"history/past{index}/spec.json").touch()
        (stack / f"jobs/past-{index}").mkdir()
        for log in range(6):
            (stack / f"jobs/past-{index}/{log}").touch()

    map_in_parallel(store, list(range(1000)))
    records.bucket.get("the-last-call-before")
    output = deployed.tpustack("jobs")
    calls = [call["call"] for call in cloud.control("journal")]
    since = calls[next(i for i, call in enumerate(calls) if call.endswith("the-last-call-before")) + 1 :]
    assert output.count(" succeeded ") == 1001
    assert len([call for call in since if "/storage/" in call]) <= 20
    assert "at least" in output
    assert "at least" not in deployed.tpustack("jobs", "--size")


def test_logs_tail_and_the_verdict_come_from_the_workers_and_from_the_bucket(deployed, project):
    project.configure(tpu={"accelerator": "v4-16"})
    project.workload(run="seq 5000; sleep 1; echo last of $TPUSTACK_WORKER; sleep 1; exit 3")
    deployed.up()
    deployed.await_statuses(job="failed")
    for _ in ("from the workers", "from the bucket"):
        lines = deployed.tpustack("logs", "--tail", "3").splitlines()
        assert sorted(line for line in lines if line.startswith("[")) == [
            "[0-1] 4999",
            "[0-1] 5000",
            "[0] last of 0",
            "[1] last of 1",
        ]
        assert lines[-1].startswith("Job job (attempt 1) failed: worker")
        assert "[0" not in deployed.tpustack("logs", "--tail", "0")
        deployed.destroy()


@pytest.mark.parametrize("bucket", [{}, None])
def test_fetch_takes_names_patterns_and_attempts(deployed, project, jobs, bucket):
    project.configure(bucket=bucket, job={"retries": 1})
    deployed.up()
    write = "echo $TPUSTACK_JOB $TPUSTACK_ATTEMPT >$TPUSTACK_ARTIFACTS/note; [ $TPUSTACK_ATTEMPT = 2 ]"
    names = "abcd" if bucket is not None else "ab"  # workers keep five attempts
    deployed.tpustack("submit", "--name", "x{N}", "--each", f"N={','.join(names)}", "--", write)
    deployed.await_statuses(**{f"x{names[-1]}": "succeeded"})

    def fetched(folder, *arguments):
        deployed.tpustack("fetch", "", folder, *arguments)
        root = project.root / folder
        return {str(path.relative_to(root)): path.read_text().strip() for path in root.rglob("note")}

    assert fetched("all", "--name", "*") == {f"x{name}/worker-0/note": f"x{name} 2" for name in names}
    assert fetched("first", "--name", "xa", "--attempt", "1") == {"xa/worker-0/note": "xa 1"}
    assert fetched("current", "--attempt", "1") == {"worker-0/note": f"x{names[-1]} 1"}
    assert "No job that has run matches" in deployed.tpustack("fetch", "--name", "y*", code=1)
    if bucket is not None:
        deployed.destroy()
        assert fetched("gone", "--name", "x[ab]") == {"xa/worker-0/note": "xa 2", "xb/worker-0/note": "xb 2"}


def test_fetch_reads_the_output_in_the_bucket_that_the_stack_has_now(deployed, project):
    for bucket in ("first-bucket", "second-bucket"):
        project.configure(bucket={"name": bucket}, job={"wait": True})
        project.workload(run=f"mkdir -p $TPUSTACK_OUTPUT; echo {bucket} >$TPUSTACK_OUTPUT/last.pt")
        deployed.up()
        deployed.tpustack("fetch", "--output", "last.pt", bucket, "--name", "job")
        assert (project.root / bucket / "job/output/last.pt").read_text() == f"{bucket}\n"
        deployed.tpustack("logs")  # which caches this bucket's name


@pytest.mark.parametrize("bucket", [{}, None])
def test_fetch_brings_checkpoints_from_the_output_and_logs_takes_a_name(deployed, project, jobs, bucket):
    project.configure(bucket=bucket)
    deployed.up()
    save = "echo saving; cd $TPUSTACK_OUTPUT; mkdir -p 10/state; echo $TPUSTACK_JOB | tee 10/state/a .100 last.pt 100"
    deployed.tpustack("submit", "--name", "x{N}", "--each", "N=a,b", "--", f"mkdir -p $TPUSTACK_OUTPUT; {save}")
    deployed.await_statuses(xb="succeeded")

    def fetched(path, folder, *arguments):
        deployed.tpustack("fetch", "--output", path, folder, *arguments)
        root = project.root / folder
        files = [file for file in root.glob("*/output/**/*") if file.is_file()]
        return {str(file.relative_to(root)).replace("worker-0/", ""): file.read_text().strip() for file in files}

    assert fetched("", "current") == dict.fromkeys(
        ["xb/output/10/state/a", "xb/output/100", "xb/output/.100", "xb/output/last.pt"], "xb"
    )
    assert fetched(".", "dot") == fetched("", "current")
    assert fetched("*.pt", "some", "--name", "*") == {"xa/output/last.pt": "xa", "xb/output/last.pt": "xb"}
    assert fetched("10", "folder", "--name", "xa") == {"xa/output/10/state/a": "xa"}
    assert "No 11 is in the output of xb." in deployed.tpustack("fetch", "--output", "11", code=1)
    for variable in ("$TPUSTACK_OUTPUT", "${TPUSTACK_OUTPUT}"):
        assert "add --output" in deployed.tpustack("fetch", f"{variable}/last.pt", code=1)
    assert "[0] saving\n[0] xa\n" in deployed.tpustack("logs", "xa")
    if bucket is not None:
        assert "Leave out --worker" in deployed.tpustack("fetch", "--output", "-w", "0", code=1)
        deployed.destroy()
        assert fetched("last.pt", "gone", "--name", "xa") == {"xa/output/last.pt": "xa"}


def test_run_fresh_starts_in_a_new_folder_and_deletes_nothing(deployed, project, cloud):
    project.workload(run="ls $TPUSTACK_OUTPUT; touch $TPUSTACK_OUTPUT/checkpoint")
    deployed.up()
    until(lambda: list(cloud.folder.glob("buckets/*/dev/job/checkpoint")))
    for name in ("job-2", "job-3"):
        output = deployed.tpustack("run", "--fresh")
        assert (f"This is job {name}" in output, "[0] checkpoint" in output) == (True, False)
    assert "[0] checkpoint" in deployed.tpustack("run")
    assert json.loads(deployed.listing("jobs", "job", "--json"))[0]["attempts"] == 2


def test_a_stack_that_was_never_up_is_told_so(deployed):
    for command in (["jobs"], ["logs"], ["fetch", "--name", "*"], ["prune"]):
        assert "is not up" in deployed.tpustack(*command, code=1)
