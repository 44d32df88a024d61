"""DAgger (Ross, Gordon and Bagnell, 2011): clone the expert on the states that the policy itself reaches."""

from collections.abc import Callable, Mapping

from streamtrain.algorithms.online_job import OnlineJob
from streamtrain.data.examples import ExampleReader
from streamtrain.data.fields import Output
from streamtrain.envs.action_source import ACTION, ActionSource
from streamtrain.envs.simulator import Outcome
from streamtrain.stream.sampler import Segment
from streamtrain.training.behavior_cloning import BehaviorCloningLoss
from streamtrain.training.building import BuiltModel


class Dagger(OnlineJob):
    columns = ("agreement", "expert_share")

    def prepare(self, built: BuiltModel) -> ExampleReader:
        env, output = self.setup.description, Output(ACTION, ACTION, None, 0, built.signature.outputs[0].head)
        self.objective = BehaviorCloningLoss(built.model, built.signature, {})
        return ExampleReader(self.replay.loader, env.fields, list(env.seen), [output])

    def action_source(self, number: int) -> ActionSource:
        """The expert's share decays each round. `--init-from` skips the expert-only first round."""
        options = self.setup.options
        share = options.expert_decay ** (self.progress.epochs + bool(self.settings.init_from))
        return ActionSource(labels=True, expert_share=share, noise=options.noise)

    def add_episodes(self, outcomes: Mapping[int, Outcome]) -> int:
        for number, outcome in outcomes.items():
            self.replay.add(number, outcome.episode or {}, outcome.length)
        steps = sum(outcome.length for outcome in outcomes.values())
        self.logs["agreement"] = sum(outcome.agreed for outcome in outcomes.values()) / steps
        self.logs["expert_share"] = sum(outcome.guided for outcome in outcomes.values()) / steps
        return self.setup.options.round_updates

    def segments(self) -> Callable[[int], list[Segment]]:
        traces = self.replay.traces(self.settings.window or 0, self.settings.lead, final=False)
        count = self.settings.batch_size or 1
        return lambda index: traces.draw(count, self.rng(self.progress.epochs, index))
