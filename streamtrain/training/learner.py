"""The model in training, with its optimiser, its moving average, and its update and validation steps."""

import keras
import numpy as np
import tensorflow as tf

from streamtrain.runs.checkpoints import Checkpoint
from streamtrain.training import state
from streamtrain.training.ema import MovingAverage
from streamtrain.training.job import TrainingJob
from streamtrain.training.optimization import make_optimizer
from streamtrain.training.step import MeasureStep, TrainStep


class Learner:
    """Holds all the variables that training changes. Each worker has one, and they hold the same values."""

    def __init__(self, job: TrainingJob, model: keras.Model, start: Checkpoint | None) -> None:
        settings, objective = job.settings, job.objective
        if settings.deterministic:
            tf.config.experimental.enable_op_determinism()
        trained = model if objective.trained is None else objective.trained
        self.model = model
        self.average = MovingAverage(model, settings.ema)
        self.measure = MeasureStep(model, objective, job.spec)
        # Creating a variable waits for the chief's value, and would not notice that a worker has failed.
        job.group.all_gather()
        with job.strategy.scope():
            self.optimizer = make_optimizer(settings, trained, job.own_optimizer)
            self.step = TrainStep(
                trained,
                self.optimizer,
                objective,
                job.spec,
                settings.clip_norm,
                settings.precision,
                job.chunk,
                self.average,
                background=job.unread_seconds > 0,
            )
        self._variables = state.training_variables(model, self.optimizer)
        for owner, variables in (("objective", objective.own_variables), ("average", self.average.variables)):
            self._variables |= {owner: list(variables)} if variables else {}
        if start is not None:
            self._restore(start, settings.learning_rate)

    @property
    def learning_rate(self) -> float:
        return float(self.optimizer.learning_rate.numpy())

    def capture(self) -> state.ArrayLists:
        arrays = {owner: [part.numpy() for part in parts] for owner, parts in self._variables.items()}
        if "average" in arrays:
            places = {id(weight): place for place, weight in enumerate(self.model.weights)}
            arrays["averaged"] = [np.array([places[id(weight)] for weight in self.model.trainable_weights])]
        return arrays

    def _restore(self, start: Checkpoint, asked_rate: float) -> None:
        for owner, variables in self._variables.items():
            state.assign(variables, start.arrays[owner], f"the checkpoint at update {start.update}")
        if start.state["learning_rate"] != asked_rate:  # otherwise keep the rate that a callback set
            self.optimizer.learning_rate = asked_rate
