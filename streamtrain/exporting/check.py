"""Runs an export as a robot would, and compares it with the sequence model."""

import runpy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np

from streamtrain.data.head_kinds import HEAD_KINDS
from streamtrain.data.text import TextEncoder
from streamtrain.errors import StreamtrainError
from streamtrain.exporting.converters import SEQUENCE_MODEL
from streamtrain.exporting.episodes import LEAST_STEPS, LONGEST
from streamtrain.exporting.runner import RUNNER
from streamtrain.models.heads.base import class_of
from streamtrain.models.saving import load_model
from streamtrain.models.startup import quietly
from streamtrain.models.twin import parity
from streamtrain.models.twin.memory import steps_to_check
from streamtrain.models.twin.model import player_of
from streamtrain.models.twin.parity import Played
from streamtrain.models.twin.reference import expected_actions, expected_plans
from streamtrain.runtime.signature import Arrays, Signature

TOLERANCE = 1e-4  # ten times the twin's, since another runtime sums in another order
_UNUSUAL_SENTENCES = ("", "Turn -90°, then STOP!", "Straße ｕｐ 拿起杯子 привет", "go " * 200)  # noqa: RUF001
_MOST_SENTENCES = 200


class Check:
    """Compares exports with the model on the `real` episodes, or on random inputs if there are none.

    Args:
        sentences: those of the real episodes.
        encoders: of the text inputs, as in training.
    """

    def __init__(
        self,
        model: keras.Model,
        signature: Signature,
        real: Sequence[Arrays],
        sentences: Sequence[str],
        encoders: Mapping[str, TextEncoder],
    ) -> None:
        self._encoders, self._sentences = encoders, sentences
        rng = np.random.default_rng(0)
        self._model = model
        self._signature = signature
        self._is_real = bool(real)
        lengths = (LONGEST, LEAST_STEPS - LONGEST)
        self._sequences = list(real) or [parity.random_sequence(signature, it, rng) for it in lengths]
        longest, needed = max(self._sequences, key=parity.steps_in), steps_to_check(model)
        if parity.steps_in(longest) < needed:
            self._sequences.append(parity.resampled(longest, needed, rng))

    @cached_property
    def _expected(self) -> list[Arrays]:
        distinct = {id(sequence): sequence for sequence in self._sequences}
        found = parity.raw_outputs(self._model, self._signature, list(distinct.values()))
        return [found[list(distinct).index(id(sequence))] for sequence in self._sequences]

    @parity.full_precision()
    def of_runner(self, folder: Path, exact: bool = True) -> dict[str, Any]:
        """Check an export through its own runner.py. Unless `exact`, only measure the error."""
        plans: Arrays = {}
        try:
            with quietly():
                load = runpy.run_path(str(folder / RUNNER))["load_policy"]
                policy = self._on_inputs(load(folder, raw=True))
            sentences = self._checked_sentences(policy)
            played = [
                parity.played_by(policy, self._signature, sequence, seed)
                for seed, sequence in enumerate(self._sequences)
            ]
            if any(port.chunk for port in self._signature.outputs):
                with quietly():
                    policy = self._on_inputs(load(folder))
                played = [self._played_fast(policy, it, seed) for seed, it in enumerate(played)]
                policy.reset(0)
                plans = policy.plan({name: rows[0] for name, rows in self._sequences[0].items()})
        except Exception as error:  # each runtime raises its own kinds
            raise StreamtrainError(f"the export fails in its runtime: {str(error).strip()[:600]}") from error
        report = self._report(played, exact)
        if exact and plans:
            self._require_same_plans(played[0], plans)
        return report | ({"sentences": sentences} if self._encoders else {})

    def _checked_sentences(self, policy: Any) -> int:
        """Require the runner to encode sentences as training did. Returns how many were tried."""
        step, count = {name: rows[0] for name, rows in self._sequences[0].items()}, 0
        for name, encoder in self._encoders.items():
            words, size = encoder.coding.words, encoder.coding.size
            every_word = (" ".join(words[at : at + size]) for at in range(0, len(words), size))
            real = list(dict.fromkeys(self._sentences))[:_MOST_SENTENCES]
            for sentence in (*real, *every_word, *_UNUSUAL_SENTENCES):
                if not np.allclose(
                    policy._adapter(step | {name: sentence})[name][0], encoder(sentence).values, 0, 1e-5
                ):
                    raise StreamtrainError(f"it does not encode {sentence[:60]!r} as training did")
                count += 1
        return count

    def _on_inputs(self, policy: Any) -> Any:
        """The episodes hold the model's inputs, rather than the fields that those are defined from."""
        policy.signature = replace(policy.signature, define={})
        policy._warn = lambda message: None  # of a robot's readings, which these inputs are not
        return policy._configure(None, False, False, None)

    def _played_fast(self, policy: Any, played: Played, seed: int) -> Played:
        """With the actions of a robot's policy, which runs a second model between two chunks."""
        steps = parity.outputs_by_step(policy, self._sequences[seed], seed)
        return played._replace(
            actions={name: np.stack([it[name] for it in steps]) for name in played.actions}
        )

    def _require_same_plans(self, played: Played, plans: Arrays) -> None:
        expected = expected_plans(self._model, self._signature, played.raw, played.given)
        for port in (it for it in self._signature.outputs if it.chunk):
            size = parity.action_gap(self._model, port, expected[port.name], plans[port.name])
            _require(parity.Difference("plan", port.name, size, max(TOLERANCE, class_of(port).tolerance)))

    @parity.full_precision()
    def of_h5(self, folder: Path, twin_file: str, code: Mapping[str, Any]) -> dict[str, Any]:
        played = list(map(player_of(load_model(folder / twin_file, **code)), self._sequences))
        stored = load_model(folder / SEQUENCE_MODEL, **code)
        self._require_match(parity.raw_outputs(stored, self._signature, self._sequences[:1]), played[:1])
        return self._report(played, exact=True)

    def _require_match(self, expected: Sequence[Arrays], played: Sequence[Played]) -> None:
        for raw, episode in zip(expected, played, strict=True):
            for found in parity.differences(self._model, self._signature, raw, episode, TOLERANCE):
                _require(found)

    def _report(self, played: Sequence[Played], exact: bool) -> dict[str, Any]:
        if exact:
            self._require_match(self._expected, played)
        model, signature = self._model, self._signature
        wanted = [
            expected_actions(model, signature, raw, it.given)
            for raw, it in zip(self._expected, played, strict=True)
        ]
        errors = {}
        for port in signature.outputs:
            found = np.concatenate([episode.actions[port.name] for episode in played])
            error = np.abs(found.astype(np.float64) - np.concatenate([it[port.name] for it in wanted]))
            if not np.isfinite(error).all():
                raise StreamtrainError(f"the export gives {port.name!r} values that are not finite")
            logits = zip(self._expected, played, strict=True)
            gaps = (_largest_gap(raw[port.name], episode.raw[port.name]) for raw, episode in logits)
            errors[port.name] = (
                {"differing": float(np.mean(error > 0)), "largest_raw": max(gaps)}
                if HEAD_KINDS[port.head].discrete
                else {"largest": float(error.max()), "mean": float(error.mean())}
            )
        return {"steps": len(found), "episodes": len(played), "real": self._is_real, "errors": errors}


def _require(found: parity.Difference) -> None:
    if found.is_excessive:
        raise StreamtrainError(f"the export does not match the model, so it is not kept: {found}")


def _largest_gap(expected: np.ndarray, found: np.ndarray) -> float:
    """The largest difference in logits, among the classes that are not masked out."""
    legal = np.isfinite(expected)
    return float(np.abs(expected[legal] - found[legal]).max(initial=0))
