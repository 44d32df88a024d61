"""The loop of every worker but the chief: load, update and validate when the chief says so."""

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
    """Carry out the chief's commands. Returns once the chief has written the final files."""
    learner, signals = Learner(job, model, start), Signals()
    batches = job.batches(Monitor(pool, watch, {}))
    with signals.held(), pool.checking(signals.check):
        while command := job.group.broadcast():
            if command[0] == LOAD:
                pool.check()  # a worker with no rows to load would never notice a signal otherwise
                batch = None  # so that its slot can be filled again
                batch = next(batches)
            elif command[0] == UPDATE:
                assert batch is not None
                if command[1] is not None:  # the chief's callbacks may have changed it
                    learner.optimizer.learning_rate = command[1]
                learner.step(batch, command[2])
            else:
                with learner.average.applied():
                    job.validate(learner.measure)
