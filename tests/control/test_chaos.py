"""Random sequences of commands, edits and faults over the real lifecycles."""

import random
from contextlib import suppress

import pytest

from support.waiting import until
from tpustack.core.errors import TpustackError
from tpustack.environment import steps

ZONES = ["us-east5-a", "us-east5-b"]
CALLS = [
    "POST .*queuedResources",
    "GET .*queuedResources",
    "DELETE .*queuedResources",
    "GET .*/nodes",
    "/storage/v1/b/",
]
# Each trainer takes a lock, and leaves a mark if another has it.
TRAINER = "exec 9> ~/trainer; flock -n 9 || touch {mark}; exec sleep 600"


class Sequence:
    def __init__(self, driver, seed, mark):
        self.driver, self.project, self.mark = driver, driver.project, mark
        self.chance = random.Random(seed)
        self.history = []

    def up(self, **options):
        with suppress(TpustackError):
            self.driver.up(**options)
            assert self.driver.held() == (["ACTIVE"], ["READY"]), self.history

    def replace(self):
        self.up(replace=[self.chance.choice(["Slice", "Setup", "Job"])])

    def cancel(self):
        """Ctrl-C at a random step; or a kill, after which the engine knows nothing of a create under way."""
        known, lines = set(self.driver.state), self.chance.randrange(1, 6)
        up = self.driver.start()
        until(lambda: up.done() or len(self.driver.said.lines) >= lines)
        self.driver.cancel()
        assert up.exception() is None or isinstance(up.exception(), TpustackError)
        if self.chance.random() < 0.5:
            for key in [key for key, entry in self.driver.state.items() if entry.unfinished and key not in known]:
                del self.driver.state[key]

    def refresh(self):
        with suppress(TpustackError):
            self.driver.refresh()

    def destroy(self):
        with suppress(TpustackError):
            self.driver.destroy()
            assert self.driver.held() == ([], [])

    def edit(self):
        edits = [
            {"job": {"env": {"EDIT": str(self.chance.random())}}},
            {"tpu": {"accelerator": self.chance.choice(["v6e-1", "v6e-4"])}},
            {"tpu": {"zone": self.chance.sample(ZONES, self.chance.randint(1, 2))}},
            {"tpu": {"labels": {"run": f"n{self.chance.randrange(9)}"}}},
        ]
        self.project.configure(**self.chance.choice(edits))

    def preempt(self):
        self.driver.cloud.control("preempt", seen_as=self.chance.choice([None, "PREEMPTED"]))

    def fail(self):
        call, code = self.chance.choice(CALLS), self.chance.choice([4, 7, 13, 14])
        when, times = self.chance.choice(["before", "after"]), self.chance.choice([1, 3, 50])
        self.driver.faults(errors=[{"call": call, "code": code, "when": when, "times": times, "who": "user"}])

    def run(self, count):
        moves = (
            [self.up] * 3
            + [self.cancel, self.edit] * 2
            + [self.replace, self.refresh, self.destroy, self.preempt, self.fail]
        )
        for move in [self.chance.choice([self.up, self.cancel]), *self.chance.choices(moves, k=count)]:
            self.history.append(move.__name__)
            move()
            assert set(self.driver.cloud.control("state")["most_slices"].values()) <= {1}, self.history
            assert not self.mark.exists(), self.history
        self.driver.faults(errors=[])
        self.driver.destroy()
        assert self.driver.held() == ([], []), self.history


@pytest.fixture
def play(driver, project, tmp_path, monkeypatch):
    # Grants and installs take most of the time, and have no part in these invariants. The steps run, but are empty.
    project.configure(manage=dict.fromkeys(("apis", "service_account", "firewall"), False))
    monkeypatch.setattr(steps, "script", lambda name: "")

    def run(seeds):
        project.workload(run=TRAINER.format(mark=tmp_path / "two-trainers"))
        driver.faults(step_seconds=0, timing={"poll": 0.02, "api_retry": 0.05, "settle": 0})
        for seed in seeds:
            project.configure(tpu={"accelerator": "v6e-1", "zone": ZONES, "labels": None}, job=None)
            Sequence(driver, seed, tmp_path / "two-trainers").run(count=5)

    return run


def test_a_few_sequences(play):
    play(range(8))


@pytest.mark.chaos
@pytest.mark.parametrize("first", range(0, 1000, 25))
def test_many_sequences(play, first):
    play(range(first, first + 25))
