"""PyTorch/XLA on CPU. The install is 7 GB."""

import re

import pytest

from support.project import REPOSITORY


@pytest.mark.heavy
@pytest.mark.timeout(1800)
def test_torch_check_trains_on_each_of_two_workers(driver, project):
    project.configure(workload=str(REPOSITORY / "workloads" / "torch-check"), job={"wait": True})
    driver.up()
    assert "Checked workers 0-1: torch_xla 2.9.0, torch 2.9.0" in driver.said
    assert "collectives were not tested" in driver.said
    for worker, home in enumerate(driver.homes()):
        log = driver.log(worker)
        assert "xla:0" in log.splitlines()
        first, last = map(float, re.search(r"loss went from (\S+) to (\S+) in 20 steps", log).groups())
        assert last < first / 10
        assert not list(home.glob(".tpustack/venv/lib/*/site-packages/libtpu*"))
