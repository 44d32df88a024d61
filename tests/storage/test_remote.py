"""Datasets and mirrors on a real S3-compatible server."""

import http.client
import os
import shutil
import signal
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pytest

import streamtrain as st
from benchmarks.harness.s3_server import BUCKET, KEY, SECRET, S3Server, program
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.storage import downloads, lru, remote
from streamtrain.storage.cache_home import cache_folder, stored_files
from streamtrain.storage.files import list_folder
from streamtrain.storage.tables import read_csv
from tests.episodes import collect, fit_briefly, random_episodes, run_command, write_npz
from tests.formats.writers import assert_same, write_hdf5
from tests.processes import start_command, wait_until

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not program():
        assert not os.environ.get("CI"), "CI must install SeaweedFS"
        pytest.skip("SeaweedFS is not installed: put `weed` on the PATH, or name it in STREAMTRAIN_SEAWEEDFS")
    with S3Server(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def use(monkeypatch, tmp_path):
    """`use(**variables)` sets the environment, for a client that has not connected yet."""
    import s3fs

    def use(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()

    use(STREAMTRAIN_CACHE_HOME=str(tmp_path / "cache"))
    return use


@pytest.fixture
def demos(server, use, tmp_path):
    """The same episodes in a folder and at a URL."""
    use(**server.environment)
    folder = write_npz(tmp_path / "demos", random_episodes([400] * 12))
    return folder, server.upload(folder, tmp_path.name)


@pytest.fixture
def proxy(server, demos, use):
    """Stands between the client and the server. `faults` says what happens to the next downloads."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault = faults.pop(0) if faults and self.command == "GET" and "?" not in self.path else None
            requests[self.command] += 1
            upstream = http.client.HTTPConnection("127.0.0.1", server.port)
            upstream.request(self.command, self.path, headers=dict(self.headers))
            response = upstream.getresponse()
            status, headers, body = response.status, response.getheaders(), response.read()
            upstream.close()
            if callable(fault):
                fault()
            if fault == "throttle":
                body = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
                status, headers = 503, [("Content-Length", len(body))]
            if fault != "hang up":
                self.send_response_only(status)
                for name, value in headers:
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

        do_HEAD = do_GET

    faults, requests = [], Counter()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        use(AWS_ENDPOINT_URL=f"http://127.0.0.1:{relay.server_port}")
        yield faults, requests
        relay.shutdown()


def forget_downloads(dataset):
    """Remove the files that were fetched to open a dataset."""
    assert dataset.spec
    lru.clear_all()
    shutil.rmtree(cache_folder("downloads"))


def weights(run):
    return [it.tolist() for it in Checkpoints(RunFolder.open(run)).load().arrays["weights"]]


def test_a_dataset_larger_than_the_cache_gives_the_same_batches(demos, use, tmp_path):
    folder, _ = demos
    use(STREAMTRAIN_CACHE_LIMIT="45KB")
    options = {"batch_size": 2, "window": 200, "epochs": 2, "workers": 2}
    assert collect(st.open_dataset(demos[1]), **options) == collect(st.open_dataset(folder), **options)
    size = (folder / "episode_0.npz").stat().st_size
    assert 0 < sum(it.size for it in stored_files(cache_folder("downloads"))) <= 45_000 + 2 * size < 8 * size


def test_a_second_epoch_makes_no_request(demos, proxy):
    dataset = st.open_dataset(demos[1])
    first, before = collect(dataset, workers=0), proxy[1].total()
    assert collect(dataset, workers=0) == first and proxy[1].total() == before


def test_throttling_and_broken_responses_are_tried_again(demos, proxy):
    proxy[0].extend(["throttle", "throttle", "cut", "hang up", "cut"])
    assert_same(st.open_dataset(demos[1])[0], st.open_dataset(demos[0])[0])
    assert not proxy[0]


@pytest.mark.parametrize("steps", [400, 20])
def test_an_object_that_is_replaced_while_it_is_fetched_is_read_again(
    server, demos, proxy, tmp_path, monkeypatch, steps
):
    monkeypatch.setattr(downloads, "_BLOCK_BYTES", 3000)
    dataset, newer = st.open_dataset(demos[1]), random_episodes([steps], seed=5)
    forget_downloads(dataset)
    data = (write_npz(tmp_path / "newer", newer) / "episode_0.npz").read_bytes()
    proxy[0].append(lambda: server.files.pipe_file(f"{demos[1]}/episode_11.npz", data))
    assert_same(dataset[11], newer[0])


def test_an_object_that_is_replaced_in_a_run_stops_it(server, demos, tmp_path, monkeypatch):
    import streamtrain.models  # noqa: F401, I001 (it sets TensorFlow up)
    import keras

    monkeypatch.setattr(remote, "_FRESH_SECONDS", 0.01)
    data = (demos[0] / "episode_0.npz").read_bytes()
    replace = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: server.files.pipe_file(f"{demos[1]}/episode_3.npz", data)
    )
    settings = {"epochs": 200, "memory": "none", "val_fraction": 0, "workers": 1}
    with pytest.raises(st.StreamtrainError, match=r"episode_3\.npz was replaced or rewritten during the run"):
        st.Trainer(demos[1], run_dir=tmp_path / "run", callbacks=[replace], **settings).fit()


def test_a_listing_has_every_page_and_no_folder_marker(server, demos):
    server.files.pipe({f"{BUCKET}/many/{number}": b"" for number in range(1100)})
    server.files.call_s3("put_object", Bucket=BUCKET, Key="many/", Body=b"")
    assert sorted(int(name) for name, _ in list_folder(f"s3://{BUCKET}/many")) == list(range(1100))


def test_a_library_reads_a_remote_file(server, demos, tmp_path):
    episode = write_hdf5(
        tmp_path / "demos" / "big.h5", {"action": np.random.default_rng(0).random((1_200_000, 2))}
    )
    assert_same(st.open_dataset(server.upload(demos[0], "big") + "/big.h5")[0], episode)


def test_bad_addresses_and_credentials_are_named_and_never_shown(server, demos, use):
    for url, message in {
        f"{demos[1]}x": "does not exist. Did you mean",
        "s3://nowhere/demos": "s3://nowhere/demos does not exist",
        f"s3://{KEY}:{SECRET}@{BUCKET}/demos": "holds credentials",
    }.items():
        with pytest.raises(st.StreamtrainError, match=message) as caught:
            st.open_dataset(url)
        assert SECRET not in str(caught.value)
    use(AWS_SECRET_ACCESS_KEY="a-wrong-secret")
    with pytest.raises(st.StreamtrainError, match=r"no access to s3://.*AWS_PROFILE"):
        st.open_dataset(demos[1])
    with pytest.raises(st.StreamtrainError, match="--mirror keeps a copy"):
        st.Trainer(demos[0], run_dir=f"s3://{BUCKET}/run").fit()


def test_a_server_that_stays_away_blames_no_episode(demos, proxy, monkeypatch):
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0)
    dataset = st.open_dataset(demos[1])
    forget_downloads(dataset)
    proxy[0].extend(["cut"] * 1000)
    with pytest.raises(st.StreamtrainError, match=r"^cannot reach s3://"):
        collect(dataset, workers=0, on_error="skip")


def test_a_run_outlasts_a_restart_of_the_server_and_resumes_on_a_new_machine(server, demos, use, tmp_path):
    settings = {
        "updates": 600,
        "memory": "none",
        "window": 20,
        "batch_size": 2,
        "workers": 1,
        "recipe": "plain",
    }
    settings |= {"units": 8, "dense": 8, "cache": 0}
    use(STREAMTRAIN_CACHE_LIMIT="45KB")
    places = [
        "--run-dir",
        run := tmp_path / "run",
        "--mirror",
        mirror := f"s3://{BUCKET}/runs/{tmp_path.name}",
    ]
    flags = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)]
    assert not run_command(
        "fit", "--episodes-dir", demos[0], *flags, "--run-dir", tmp_path / "local"
    ).returncode
    with start_command("fit", "--episodes-dir", demos[1], *flags, *places) as process:
        wait_until(lambda: read_csv(run / "history.csv"))
        server.stop()
        rows = len(read_csv(run / "history.csv"))
        server.start()
        wait_until(lambda: len(read_csv(run / "history.csv")) > rows + 1 or process.poll() is not None)
        process.send_signal(signal.SIGTERM)
        printed = process.communicate()
    assert process.returncode == 128 + signal.SIGTERM, printed
    with pytest.raises(st.StreamtrainError, match="holds another run"):
        fit_briefly(demos[0], run_dir=tmp_path / "other", mirror=mirror)
    shutil.rmtree(run)
    use(STREAMTRAIN_CACHE_HOME=str(tmp_path / "new machine"), STREAMTRAIN_CACHE_LIMIT="1GB")
    assert not run_command("fit", "--resume", *places).returncode
    assert weights(run) == weights(tmp_path / "local")
    assert RunFolder.open(run).record["dataset"] == RunFolder.open(tmp_path / "local").record["dataset"]
    assert b'"finished"' in server.files.cat_file(f"{mirror}/run.json")
    texts = [*(it.read_bytes() for it in run.rglob("*") if it.is_file()), *map(str.encode, printed)]
    assert not any(it.encode() in text for text in texts for it in (KEY, SECRET))


def test_a_mistyped_repository_is_reported_at_once():
    asked = []

    class Hub(fsspec.AbstractFileSystem):
        """As on the Hugging Face Hub, an address without a repository is invalid."""

        protocol = "hub"

        def info(self, path, **options):
            asked.append(path)
            raise FileNotFoundError(path) if "lab/" in path else ValueError("not a repository")

    fsspec.register_implementation("hub", Hub, clobber=True)
    with pytest.raises(st.StreamtrainError, match=r"^hub://datasets/lab/typo does not exist$"):
        st.open_dataset("hub://datasets/lab/typo")
    assert asked.count("hub://datasets/lab") == 1
