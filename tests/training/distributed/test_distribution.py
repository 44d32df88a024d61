"""Training on several devices and worker processes.

TensorFlow's port has no authentication, so the workers run in a network namespace of their own.
"""

import contextlib
import json
import os
import signal

import numpy as np
import psutil
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.storage.tables import read_csv
from streamtrain.stream.sampler import Sampler
from tests.episodes import random_episodes, write_npz
from tests.fork_server import ForkServer
from tests.processes import is_gone, private_network, wait_until

# Nine are for training, so the last batch of an epoch has one row, and only the first device gets data.
EPISODES = random_episodes([2, 40, 3, 25, 4, 9, 31, 5, 17, 6, 12, 3])
SETTINGS = {"memory": "gru", "units": 8, "dense": 8, "batch_size": 4, "val_fraction": 0.25, "ema": 0.9}
SETTINGS |= {"outputs": ["action", "next=observation@1"], "optimizer": "sgd", "learning_rate": 0.05}
SETTINGS |= {"loss": "next=huber", "metrics": "action=RootMeanSquaredError"}
# For the tests of how workers stop and resume, which do not depend on the network.
FEEDFORWARD = SETTINGS | {"memory": "none", "twin": "none"}

LOADER = """
import os, pathlib, streamtrain as st
from streamtrain.formats import EpisodeFilesLoader

class Recording(EpisodeFilesLoader):
    def augment(self, episode, rng):
        with open(f"loaded-{os.environ['RANK']}", "a") as file:
            print(len(episode["action"]), file=file)
        if pathlib.Path(f"fail-{os.environ['RANK']}").exists():
            raise OSError("the disk has gone")
        if pathlib.Path("corrupt").exists() and len(episode["action"]) in (25, 31, 40):
            raise OSError("the disk has a bad block")
        return episode
"""


class Launcher:
    """Starts worker processes in one folder and one network, and kills them when the test ends."""

    def __init__(self, folder, server, stack):
        self.folder, self._server, self._stack = folder, server, stack

    def start(self, variables, *command, fresh=False):
        process = self._server.start(*command, cwd=self.folder, variables=variables, fresh=fresh)
        return self._stack.enter_context(process)

    def fit(self, count, *flags, each=lambda rank: (), has_chief=False, fresh=()):
        """Run `streamtrain fit` on `count` workers. Those with a rank in `fresh` import all anew."""
        addresses = [f"localhost:{2222 + rank}" for rank in range(count)]
        jobs = {"chief": addresses[:1], "worker": addresses[1:]} if has_chief else {"worker": addresses}
        configs = (
            {"cluster": jobs, "task": {"type": job, "index": index}}
            for job in jobs
            for index in range(len(jobs[job]))
        )
        command = ["-m", "streamtrain", "fit", "--config", "settings.json", "--run-dir", "run", *flags]
        return [
            self.start(
                {"TF_CONFIG": json.dumps(config), "RANK": str(rank)},
                *command,
                *each(rank),
                fresh=rank in fresh,
            )
            for rank, config in enumerate(configs)
        ]


@pytest.fixture(scope="session")
def isolated_python():
    with private_network() as prefix:
        if prefix is None and not os.environ.get("STREAMTRAIN_OPEN_PORTS"):
            pytest.skip("network namespaces are not permitted, and STREAMTRAIN_OPEN_PORTS is not set")
        server = ForkServer(prefix or [])  # the network lasts as long as a process is in it
    with server:
        yield server


@pytest.fixture
def launcher(tmp_path, isolated_python):
    write_npz(tmp_path / "data", EPISODES)
    (tmp_path / "mine.py").write_text(LOADER)
    own = {"episodes_dir": "data", "loader": "mine.py:Recording", "workers": 0}
    (tmp_path / "settings.json").write_text(json.dumps(FEEDFORWARD | own))
    with contextlib.ExitStack() as stack:
        yield Launcher(tmp_path, isolated_python, stack)


def ended(processes, statuses, seconds=240):
    outputs = [process.communicate(timeout=seconds) for process in processes]
    assert [process.returncode for process in processes] == statuses, outputs
    assert not any("Traceback (most" in errors and "the disk" not in errors for _, errors in outputs), outputs
    return outputs


def assert_same_training(run, alone):
    ours, theirs = (Checkpoints(RunFolder.open(folder)).load() for folder in (run, alone))
    assert ours.update == theirs.update
    for owner in ("weights", "optimizer", "average", "ledger"):
        for found, expected in zip(ours.arrays[owner], theirs.arrays[owner], strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
    for table in ("history.csv", "evaluation.csv"):
        for found, expected in zip(read_csv(run / table), read_csv(alone / table), strict=True):
            numbers = [name for name in expected if name not in ("episode", "split")]
            assert [float(found[name]) for name in numbers] == pytest.approx(
                [float(expected[name]) for name in numbers], abs=1e-4
            )


@pytest.mark.parametrize("window", [None, 4])
def test_the_shares_of_a_batch_make_up_the_whole(window):
    keys, lengths = list("abcdefg"), [1, 9, 2, 30, 4, 4, 7]
    whole = Sampler(keys, 5, window=window, lengths=lengths)
    shares = [Sampler(keys, 5, window=window, lengths=lengths, rank=rank, ranks=3) for rank in range(3)]
    assert {(share.batches_per_epoch, share.max_rows) for share in shares} == {(whole.batches_per_epoch, 2)}
    for index in range(3 * whole.batches_per_epoch):
        assert sorted(segment for share in shares for segment in share.batch(index)) == sorted(
            whole.batch(index)
        )


TWO_DEVICES = """
import json, sys, numpy as np, streamtrain as st, streamtrain.models, keras, tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
settings = json.loads(sys.argv[1])
st.Trainer("data", run_dir="run", epochs=3, workers=0, cpu_only=True, **settings).fit()

class RecordMask(keras.Layer):
    def call(self, inputs, training=False):
        if training:
            tf.numpy_function(lambda values: masks.append(values[0, 0] > 0), [inputs], [])
        return inputs

def built():
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None, 3), name="observation")
    hidden = keras.layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l2")(inputs)
    seen = RecordMask()(keras.layers.Dropout(0.5)(keras.layers.Dense(64, "sigmoid")(inputs)))
    spare = keras.layers.BatchNormalization(momentum=0.5, name="norm")(inputs)
    return keras.Model(inputs, {"action": keras.layers.Dense(2)(hidden), "seen": seen, "spare": spare})

weights = []
for distribute in ("none", tf.distribute.MirroredStrategy(["CPU:0"]), "auto"):
    model, masks, probe = built(), [], np.ones((1, 1, 3), np.float32)
    model.predict(probe, verbose=0)
    st.Trainer(
        "data", model, run_dir=f"own{len(weights)}", distribute=distribute, twin=False, quiet=True, workers=0,
        updates=1, window=2, pad=False, batch_size=3, optimizer="sgd", learning_rate=0.1,
    ).fit()
    weights.append([it.numpy() for it in (*model.trainable_weights, model.get_layer("norm").moving_mean)])
    np.testing.assert_allclose(model.predict(probe, verbose=0)["action"], model(probe)["action"], 1e-6)
for alone, *others in zip(*weights):
    np.testing.assert_allclose([alone, alone], others, rtol=0, atol=1e-6)
assert len(masks) == 2 and (masks[0] != masks[1]).any(), "each device must have its own dropout"
assert not any(isinstance(it.value, tf.distribute.DistributedValues) for it in model.variables)
"""


def test_two_devices_train_as_one_does(tmp_path, fit, python):
    data = write_npz(tmp_path / "data", EPISODES)
    result = python.run("-c", TWO_DEVICES, json.dumps(SETTINGS), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "2 CPUs, which share each batch" in result.stdout
    assert_same_training(tmp_path / "run", fit(data, epochs=3, twin=False, **SETTINGS).run_dir)


ON_TWO_DEVICES = """
import json, sys, streamtrain as st, streamtrain.models, tensorflow as tf
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
both = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
st.Trainer("data", run_dir="run", distribute=both, epochs=3, workers=0, **json.loads(sys.argv[1])).fit()
"""


@pytest.mark.long
def test_a_transformer_with_an_instruction_trains_on_two_devices_as_on_one(tmp_path, fit, python):
    data = write_npz(tmp_path / "data", [it | {"task": f"do {n % 3}"} for n, it in enumerate(EPISODES)])
    settings = SETTINGS | {"memory": "transformer", "context": 3, "inputs": ["observation", "task"]}
    result = python.run("-c", ON_TWO_DEVICES, json.dumps(settings), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert_same_training(tmp_path / "run", fit(data, epochs=3, twin=False, **settings).run_dir)


WITH_CALLBACK = """
import json, sys, streamtrain as st, streamtrain.models, keras
from mine import Recording
halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
trainer = st.Trainer(
    Recording("data"), callbacks=[halving], distribute="slurm", epochs=3, workers=0, **json.loads(sys.argv[1])
)
print(trainer.fit(), (trainer.run_dir / "report.html").exists(), trainer.twin is not None)
"""


def test_two_tasks_of_slurm_each_load_their_share_and_train_as_one_does(launcher, fit):
    import keras

    job = {"SLURM_JOB_ID": "77", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost"}
    job |= {"SLURM_STEP_TASKS_PER_NODE": "2"}
    script = ["-c", WITH_CALLBACK, json.dumps(SETTINGS)]
    tasks = [launcher.start(job | {"SLURM_PROCID": rank, "RANK": rank}, *script) for rank in "01"]
    (chief, _), (other, _) = ended(tasks, [0, 0])
    (run,) = (launcher.folder / "runs").iterdir()
    assert "2 CPUs on 2 workers" in chief and "as asked" in chief
    assert chief.endswith(f"runs/{run.name} True True\n") and other == f"runs/{run.name} True False\n"
    loaded = [(launcher.folder / f"loaded-{rank}").read_text().split() for rank in "01"]
    assert list(map(len, loaded)) == [3 * 5, 3 * 4]
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    assert_same_training(
        run, fit(launcher.folder / "data", epochs=3, callbacks=[halving], twin=False, **SETTINGS).run_dir
    )


def checkpoints(launcher):
    return Checkpoints(RunFolder(launcher.folder / "run")).updates()


@pytest.mark.long
def test_a_run_survives_lost_workers_and_signals_and_resumes_on_any_number_of_workers(launcher, fit):
    def start(count):
        before = max(checkpoints(launcher), default=0)
        flags = ["--resume", "--updates", 10**6, "--checkpoint-every", 2, "--learning-rate", 0.01]
        workers = launcher.fit(count, *flags, "--workers", 1)
        wait_until(lambda: max(checkpoints(launcher), default=0) > before + 2, 240)
        return workers, [child for it in workers for child in psutil.Process(it.pid).children()]

    for count, victim, number in ((2, 1, signal.SIGKILL), (3, 0, signal.SIGKILL), (2, 1, signal.SIGSTOP)):
        workers, loaders = start(count)
        (lost := workers.pop(victim)).send_signal(number)
        for _, errors in ended(workers, [1] * len(workers), seconds=90):
            assert "another worker has ended or cannot be reached" in errors and "--resume" in errors
            assert "{{function_node" not in errors
        lost.kill()
        wait_until(lambda loaders=loaders: all(map(is_gone, loaders)))
    workers, _ = start(2)
    workers[1].terminate()
    (output, _), _ = ended(workers, [143, 143])
    update = checkpoints(launcher)[-1]
    assert f"checkpoint is at update {update}" in output
    ended(launcher.fit(1, "--resume", "--updates", update + 3, "--learning-rate", 0.01), [0])
    alone = fit(launcher.folder / "data", updates=update + 3, **FEEDFORWARD | {"learning_rate": 0.01})
    assert_same_training(launcher.folder / "run", alone.run_dir)


@pytest.mark.long
def test_one_workers_bad_episode_stops_all_with_its_cause_and_a_checkpoint(launcher):
    workers = launcher.fit(2, "--updates", 10**6)
    wait_until(lambda: checkpoints(launcher), 240)
    (launcher.folder / "fail-1").touch()
    (_, chief), (_, other) = ended(workers, [2, 2])
    assert "worker 1 (localhost:2223) has stopped: episode 'episode_" in chief
    assert "the disk has gone" in chief and "the disk has gone" in other
    record = RunFolder.open(launcher.folder / "run").record
    assert (record["status"], record["counters"]["update"]) == ("failed", checkpoints(launcher)[-1])


ENVIRONMENT = """
import gymnasium, numpy as np

class Still(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (3,))
    action_space = gymnasium.spaces.Box(-9, 9, (2,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        return np.zeros(3, np.float32), float(action.sum()), True, False, {}
"""


@pytest.mark.long
def test_a_chief_task_rolls_out_and_all_skip_the_episodes_that_any_finds_bad(launcher):
    (launcher.folder / "still.py").write_text(ENVIRONMENT)
    (launcher.folder / "corrupt").touch()
    flags = ["--epochs", 3, "--on-error", "skip", "--env", "still.py:Still"]
    flags += ["--rollout-every", 3, "--rollout-episodes", 2, "--twin", "auto"]
    (chief, _), (other, _) = ended(launcher.fit(2, *flags, has_chief=True), [0, 0])
    assert "2 CPUs on 2 workers" in chief and not other
    run = (launcher.folder / "run").rename(launcher.folder / "together")
    ended(launcher.fit(1, *flags), [0])
    assert_same_training(run, launcher.folder / "run")
    assert "2 skipped" in RunFolder.open(run).record["account"]  # the third is for validation: not augmented
    ours, alone = (read_csv(folder / "rollouts.csv") for folder in (run, launcher.folder / "run"))
    assert len(ours) > 1
    assert [float(row["mean_return"]) for row in ours] == pytest.approx(
        [float(row["mean_return"]) for row in alone], abs=1e-4
    )


IMPATIENT = """
import socket, sys, streamtrain.models
from streamtrain.cli.main import main
from streamtrain.training.distributed import rendezvous
rendezvous._REMINDER_SECONDS, rendezvous._LIMIT_SECONDS = 0, int(sys.argv[1])
rendezvous._HANDSHAKE_SECONDS = 3
occupied = [socket.create_server(("localhost", int(port))) for port in sys.argv[2:]]
sys.exit(main(["fit", "--config", "settings.json", "--run-dir", "run"]))
"""


def first_of_three(launcher, *arguments):
    jobs = {"worker": [f"localhost:{port}" for port in (2222, 2223, 2224)]}
    config = json.dumps({"cluster": jobs, "task": {"type": "worker", "index": 0}})
    return launcher.start({"TF_CONFIG": config}, "-c", IMPATIENT, *arguments)


@pytest.mark.long
@pytest.mark.parametrize(
    ("taken", "status", "message"),
    [
        ([2223], 1, "or cannot be reached from localhost:2222: localhost:2224\n"),
        ([2223, 2224], 1, "a worker has ended, or another program has its port"),
        ([2222], 2, "cannot listen on the port of localhost:2222"),
    ],
)
def test_a_cluster_that_never_forms_ends_with_the_cause(launcher, taken, status, message):
    ((_, errors),) = ended([first_of_three(launcher, 1, *taken)], [status], seconds=120)
    assert message in errors and not (launcher.folder / "run").exists()


@pytest.mark.long
def test_a_worker_names_the_workers_it_waits_for_and_stops_on_a_signal(launcher):
    worker = first_of_three(launcher, 200, 2224)
    reminder = "warning: still waiting for these workers to start: localhost:2223"
    wait_until(lambda: reminder in worker.output()[1].splitlines())
    worker.terminate()
    ended([worker], [143], seconds=60)


def test_workers_that_disagree_are_rejected_before_anything_is_written(launcher):
    workers = launcher.fit(2, each=lambda rank: ["--seed", rank], fresh=[0])
    for _, errors in ended(workers, [2, 2]):
        assert "worker 1 differs from the chief in --seed: 1, not 0" in errors
    assert not (launcher.folder / "run").exists()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("{worker", "Expecting property name"),
        ({"cluster": {"worker": ["a:1", "b:1"]}}, "it lacks 'task'"),
        ({"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 2}}, "has no worker 2"),
        ({"cluster": {"worker": ["a:1"], "ps": ["b:1"]}, "task": {"type": "ps", "index": 0}}, "not ps"),
        ({"cluster": {"worker": ["a", "b"]}, "task": {"type": "worker", "index": 0}}, "HOST:PORT"),
        ({"cluster": {"worker": ["a:1", "b:70000"]}, "task": {"type": "worker", "index": 0}}, "HOST:PORT"),
        ({"cluster": {"worker": ["a:1", "a:1"]}, "task": {"type": "worker", "index": 0}}, "same address"),
    ],
)
def test_a_wrong_tf_config_is_rejected_unless_it_is_to_be_ignored(
    config, cause, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("TF_CONFIG", config if isinstance(config, str) else json.dumps(config))
    data = write_npz(tmp_path / "data", EPISODES)
    assert main(["fit", "--episodes-dir", str(data)]) == 2
    assert cause in capsys.readouterr().err
    assert st.Trainer(data, run_dir=tmp_path / "run", distribute="none").run_dir == tmp_path / "run"


def test_a_program_that_has_used_tensorflow_is_rejected_without_waiting_for_the_others(tmp_path, monkeypatch):
    from streamtrain.training.distributed import cluster

    cluster.tf.constant(0)
    monkeypatch.delattr(cluster, "await_others")
    config = {
        "cluster": {"worker": ["localhost:2222", "localhost:2223"]},
        "task": {"type": "worker", "index": 0},
    }
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    with pytest.raises(st.StreamtrainError, match="TensorFlow is in use already"):
        st.Trainer(tmp_path)


def test_slurm_is_rejected_outside_a_job_step(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with pytest.raises(st.StreamtrainError, match=r"srun.*SLURM_JOB_ID"):
        st.Trainer(tmp_path, distribute="slurm")


def test_slurms_tasks_keep_slurms_order(monkeypatch):
    from streamtrain.training.distributed.cluster import slurm_config

    job = {"JOB_ID": "1", "STEP_NODELIST": "node[9-10]", "STEP_TASKS_PER_NODE": "2,1", "PROCID": "2"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert slurm_config() == {
        "cluster": {"worker": ["node9:20016", "node9:20017", "node10:20016"]},
        "task": {"type": "worker", "index": 2},
    }


@pytest.mark.long
def test_a_worker_that_never_has_a_row_still_stops_on_a_signal(launcher):
    workers = launcher.fit(2, "--updates", 10**6, "--batch-size", 1)
    wait_until(lambda: checkpoints(launcher), 240)
    workers[1].send_signal(signal.SIGINT)
    (output, _), _ = ended(workers, [130, 130], seconds=90)
    assert f"checkpoint is at update {checkpoints(launcher)[-1]}" in output
    assert not (launcher.folder / "loaded-1").exists()
