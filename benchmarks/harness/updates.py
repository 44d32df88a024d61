"""Times the model's side of training: updates on preloaded batches, and the data wait of `fit`."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import streamtrain as st
from streamtrain import user_code
from streamtrain.planning.fields import choose_fields
from streamtrain.planning.plan import Plan, make_plan
from streamtrain.planning.splits import choose_episodes
from streamtrain.runs.display import Display
from streamtrain.settings.definitions import Settings
from streamtrain.storage.tables import read_csv
from streamtrain.stream.feed import Feed
from streamtrain.stream.pool import Pool


def median_seconds(update: Callable[[], object], seconds: float) -> float:
    """Return the median time of calls made for about `seconds`, after two that compile and warm up."""
    times: list[float] = []
    while len(times) < 3 or sum(times[2:]) < seconds:
        began = time.perf_counter()
        update()
        times.append(time.perf_counter() - began)
    return statistics.median(times[2:])


def plan_for(dataset: st.Dataset, settings: Settings) -> tuple[Plan, Any]:
    """Return the plan that `fit` would make for these episodes, and the user's model, if any."""
    source = None
    if settings.model:
        from streamtrain.training.building import call_if_no_blueprint, with_fields_of

        source = call_if_no_blueprint(user_code.load(settings.model, "--model"), settings.seed)
        settings = with_fields_of(source, dataset.spec, settings)
    settings = replace(settings, val_fraction=0)
    episodes, fields = choose_episodes(dataset, None, settings), choose_fields(dataset, settings)
    with Pool(0) as pool:
        return make_plan(pool, dataset.spec, episodes, fields, settings, Display(True), {}), source


def time_updates(
    dataset: st.Dataset, settings: Settings, batch_sizes: Sequence[int], seconds: float
) -> list[dict[str, float]]:
    """Time the train step of `fit`, repeated on one batch of each size."""
    from streamtrain.training.behavior_cloning import BehaviorCloningLoss
    from streamtrain.training.building import build
    from streamtrain.training.optimization import make_optimizer
    from streamtrain.training.step import TrainStep

    plan, source = plan_for(dataset, settings)
    built, train = build(plan, source, False, None, None), plan.train
    objective = BehaviorCloningLoss(built.model, built.signature, settings.loss_weights)
    optimizer = make_optimizer(settings, built.model)
    step = TrainStep(
        built.model,
        optimizer,
        objective,
        train.reader.spec,
        settings.clip_norm,
        settings.precision,
        plan.recurrent_chunk(),
    )
    results = []
    for size in batch_sizes:
        sampler = train.sampler(replace(plan.settings, batch_size=size), shuffle=True)
        with Pool(0) as pool:
            [(_, batch)] = Feed(pool, train.reader, sampler, train.error_policy, 1 << 30, False).batches(0, 1)
            taken = median_seconds(lambda batch=batch: step(batch), seconds)
        results.append({"seconds": taken, "steps_per_second": int(batch.mask.sum()) / taken})
    return results


class _StopTimingError(Exception):
    """Ends a run without its final evaluation and report."""


def time_waiting(dataset: st.Dataset, settings: dict[str, Any], seconds: float) -> float:
    """Return the share of time that `fit` waits for data, over `seconds` or more after its first epoch."""
    import keras

    marks: list[tuple[float, float]] = []  # since the first update: seconds, and seconds spent waiting

    class Stopwatch(keras.callbacks.Callback):
        first = 0.0

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            self.first = self.first or time.monotonic()

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            elapsed = time.monotonic() - self.first
            marks.append((elapsed, elapsed * float(read_csv(run / "usage.csv")[-1]["data_wait"])))
            if elapsed - marks[0][0] > seconds:
                raise _StopTimingError

    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(_StopTimingError):
        run = Path(folder) / "run"
        fixed = {"epochs": 10**6, "val_fraction": 0, "twin": False, "quiet": True}
        st.Trainer(dataset, run_dir=run, callbacks=[Stopwatch()], **settings, **fixed).fit()
    elapsed, waited = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    return max(0.0, waited / elapsed)
