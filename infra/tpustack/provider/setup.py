"""Setup: the agent, the environment and the device check on every worker. It only ever updates."""

from tpustack.core.errors import TpustackError
from tpustack.core.files import digest_of
from tpustack.provider.lifecycle import Change, Place, Properties, UnfinishedError, has_unknowns
from tpustack.provider.training import OnWorkers, TrainingInputs
from tpustack.store.records import Policy


class SetupInputs(TrainingInputs):
    policy: Policy

    def wanted(self) -> dict[str, str]:
        """By the input that a difference is shown under."""
        return {
            "pod": digest_of(self.nodes),
            "job": digest_of(self.job and self.job.environment_digest, self.image),
            "policy": digest_of(self.policy.ttl, self.policy.teardown, self.policy.retries, self.bucket),
        }


class SetupState(Place):
    done: dict[str, str] = {}  # empty unless the last attempt finished


class Setup(OnWorkers):
    def diff(self, state: Properties, inputs: Properties) -> Change:
        if has_unknowns(inputs):
            return Change([key for key, value in inputs.items() if has_unknowns(value)])
        old, new = SetupState.load(state, "Setup's state"), SetupInputs.load(inputs, "Setup's inputs")
        return Change([key for key, digest in new.wanted().items() if new.pod and old.done.get(key) != digest])

    def apply(self, state: Properties | None, inputs: Properties) -> Properties:
        from tpustack.hooks import setup

        new = SetupInputs.load(inputs, "Setup's inputs")
        if not new.pod:
            return SetupState(**new.place()).model_dump()
        try:
            with self.connected(new) as pod:
                setup.prepare_slice(pod, self.records(new), new.policy)
                if new.job:
                    setup.Setup(self.context(new, pod)).ensure()
        except TpustackError as error:
            raise UnfinishedError(str(error), SetupState(**new.place())) from None
        return SetupState(**new.place(), done=new.wanted()).model_dump()
