"""All that a worker other than the chief does: its share of whatever the chief's loop orders."""

import keras

from streamtrain.runs.checkpoints import Checkpoint
from streamtrain.stream.pool import Pool
from streamtrain.stream.watch import RamWatch
from streamtrain.training.job import TrainingJob
from streamtrain.training.learner import Learner
from streamtrain.training.logs.monitor import Monitor
from streamtrain.training.signals import Signals

LOAD, UPDATE, VALIDATE = "load", "update", "validate"


def follow(
    job: TrainingJob, model: keras.Model, start: Checkpoint | None, pool: Pool, watch: RamWatch
) -> None:
    """Returns when the chief has nothing more to order, which is once its files are written."""
    learner, signals = Learner(job, model, start), Signals()
    batches = job.batches(Monitor(watch, {}))
    with signals.held(), pool.checking(signals.check):
        while order := job.group.broadcast():
            if order[0] == LOAD:
                pool.check()  # which a worker with no rows to load would never come to
                batch = None  # so that its slot can be filled again
                batch = next(batches)
            elif order[0] == UPDATE:
                assert batch is not None
                learner.optimizer.learning_rate = order[1]  # which the chief's callbacks may have set
                learner.step(batch, order[2])
            else:
                with learner.average.applied():
                    job.validate(learner.measure)
