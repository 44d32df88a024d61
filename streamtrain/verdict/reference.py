"""Measures every column of a policy's commands, beside baselines that are fitted on its training episodes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from streamtrain.data.metadata import metadata_of
from streamtrain.runs.verdict import ColumnFigures
from streamtrain.runtime.policy import Policy
from streamtrain.runtime.signature import Arrays
from streamtrain.settings.definitions import Settings
from streamtrain.verdict.baselines import LinearRegression, holding
from streamtrain.verdict.columns import Space, target_of
from streamtrain.verdict.demos import Demos, Limits, Recordings
from streamtrain.verdict.scoring import Scorer, mean, ratio

OFFSET = 0.01  # in spreads: the small change of the state that a policy should not overreact to

_FITTED = Limits(episodes=100, length=2000, steps=40_000)
_MOST_FITTED_VALUES = 2_000_000


@dataclass(frozen=True)
class Candidate:
    """A policy to judge, and what is known of its training.

    Attributes:
        remembers: it has a history of observations, or a recurrent state.
    """

    policy: Policy
    remembers: bool
    settings: Settings
    update: int
    checkpoint: str = "final"


@dataclass(frozen=True)
class Evidence(ColumnFigures):
    """A column's figures, with those that only the rules use. `Scorer` defines them."""

    samples: bool
    varies: bool
    early_lead: float
    reproduced: float
    agreement_between_episodes: float
    episodes_apart: float
    inertia: float
    added_to_inertia: float


def fitted_lengths(training: Recordings) -> dict[str, int]:
    """The training episodes that the baselines are fitted on, with the number of steps of each."""
    steps = min(_FITTED.steps, _MOST_FITTED_VALUES // training.width)
    return replace(_FITTED, steps=steps).choose(training.lengths)


class Reference:
    """What a policy is measured against: the roles of the columns, and the baselines.

    Attributes:
        demos: the training episodes that these come from. Without any, the roles come from the judged ones.
        state: the geometry of the state.
        judged: the names of the outputs that decide the verdict.
    """

    def __init__(
        self, candidate: Candidate, episodes: Recordings, demos: Demos, training: Recordings | None
    ) -> None:
        self.training = training
        self.demos = training.demos(fitted_lengths(training)) if training else demos
        reference, metadata = self.demos, metadata_of(episodes.reader.loader)
        self.state = Space.of(reference.sequences(reference.state, reference.step >= 0))
        ports = candidate.policy.signature.outputs
        self.targets = [target_of(port, episodes, reference, self.state, metadata) for port in ports]
        trained = [it for it in self.targets if candidate.settings.loss_weights.get(it.name, 1) > 0]
        self.judged = [it.name for it in [it for it in trained if it.is_action] or trained]
        has_fixed_noise = candidate.settings.denoiser_noise > 0
        self._sampled = {it.name for it in ports if it.noise or (it.head == "denoiser" and has_fixed_noise)}
        has_inputs = training is not None and reference.state.size > 0
        self._linear = LinearRegression(reference, self.state, candidate.remembers) if has_inputs else None

    def evidence(self, demos: Demos, commands: Arrays, offset: Arrays | None = None) -> list[Evidence]:
        """The figures of every column. `offset` has the commands for a slightly changed state."""
        return [
            column
            for target in self.targets
            for column in self._columns(
                Scorer(target, demos), commands[target.name], (offset or {}).get(target.name)
            )
        ]

    def _columns(self, scorer: Scorer, commands: np.ndarray, offset: np.ndarray | None) -> Iterator[Evidence]:
        target, demos, space = scorer.target, scorer.demos, scorer.target.space
        nothing = np.full(len(target.names), np.nan)
        linear = self._linear.predict(target, demos) if self._linear else None
        has_range = self.training and not space.discrete
        figures = {
            "follows_state": target.follows,
            "spread": space.spread,
            "error": scorer.error(commands),
            "mean": scorer.error(np.broadcast_to(space.centre, commands.shape)) if self.training else nothing,
            "hold": scorer.error(holding(target, demos)),
            "linear": nothing if linear is None else scorer.error(linear),
            "agreement": scorer.agreement(commands),
            "linear_agreement": nothing if linear is None else scorer.agreement(linear),
            "outside_range": mean(scorer.outside(commands, self.demos)) if has_range else nothing,
            "sensitivity": nothing
            if offset is None or space.discrete
            else ratio(scorer.error(offset, commands), OFFSET * space.spread),
            "early_lead": scorer.early_lead(),
            "varies": scorer.varies,
            "reproduced": scorer.reproduced(commands),
        }
        figures["first_jump"], figures["demo_first_jump"] = scorer.first_jump(commands)
        figures["border_jump"], figures["demo_border_jump"] = scorer.border_jump(commands)
        figures["agreement_between_episodes"], figures["episodes_apart"] = scorer.between_episodes(commands)
        figures["inertia"], figures["added_to_inertia"] = scorer.inertia(commands, self.state)
        for place, (name, unit) in enumerate(zip(target.names, target.units, strict=True)):
            yield Evidence(
                output=target.name,
                name=name,
                unit=unit,
                discrete=space.discrete,
                judged=target.name in self.judged,
                samples=target.name in self._sampled,
                **{figure: values[place].item() for figure, values in figures.items()},
            )
