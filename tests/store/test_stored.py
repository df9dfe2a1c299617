"""What a release stored opens whole in every later one. The files under stored/ are never edited."""

import json
from pathlib import Path

import pytest
from tpustack.hooks.snapshots import Lock, Snapshot, StoredCode

from tpustack.capacity.spec import Policy
from tpustack.config.stack import StackConfig
from tpustack.core.errors import TpustackError
from tpustack.core.pod import PodInfo
from tpustack.provider.job import JobState
from tpustack.provider.setup import SetupState
from tpustack.provider.slice import SliceState
from tpustack.provider.sweep import SweepState
from tpustack.store.records import JobRecord, OutputClaim, Release

STORED = json.loads((Path(__file__).parent / "stored/format-1.json").read_text())
MODELS = {
    "state": {"Sweep": SweepState, "Slice": SliceState, "Setup": SetupState, "Job": JobState},
    "bucket": {"job": JobRecord, "claim": OutputClaim, "policy": Policy, "release": Release}
    | {"snapshot": Snapshot, "locks": Lock, "manifests": StoredCode},
}


@pytest.mark.parametrize(("place", "name"), [(place, name) for place, models in MODELS.items() for name in models])
def test_a_record_opens_whole_and_a_newer_one_is_refused(place, name):
    model, stored = MODELS[place][name], STORED[place][name]
    assert model.load(stored, name).model_dump(exclude_unset=True) == stored
    with pytest.raises(TpustackError, match="written by a newer tpustack"):
        model.load(stored | {"format": 2}, name)


def test_an_upgrade_restarts_no_job():
    snapshot = Snapshot.load(STORED["bucket"]["snapshot"], "")
    assert snapshot.job.digest == STORED["bucket"]["job"]["digest"] == STORED["bucket"]["release"]["digest"]
    assert StackConfig.model_validate(snapshot.stack["config"]).job.teardown == "on-success"
    assert PodInfo.load(STORED["state"]["Slice"]["pod"]).node_ids == STORED["bucket"]["job"]["nodes"]
