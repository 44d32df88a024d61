"""`streamtrain serve` in a real process, with openpi's own client and with ours."""

import pickle
import runpy
import shutil
import signal
import socket
import subprocess
import threading
import urllib.request

import msgpack
import numpy as np
import pytest
import simplejpeg
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets import ClientProtocol, ConnectionClosed, Frame, InvalidStatus, Opcode
from websockets.sync.client import connect
from websockets.uri import parse_uri

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.errors import StreamtrainWarning
from streamtrain.serving.access import check_exposure
from tests.episodes import InMemory, fit_briefly, play, random_episodes
from tests.processes import serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from the way that openpi connects

FRAME = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)
EPISODES = [it | {"camera": np.stack([FRAME] * 30)} for it in random_episodes([30] * 3)]
STEPS = [{"observation": row, "camera": FRAME} for row in EPISODES[0]["observation"]]
TOKEN = "a-token-of-some-length"


def trained(folder, **settings):
    run = fit_briefly(EPISODES, run_dir=folder / "run", chunk=6, execute=3, image_size=16, **settings).run_dir
    st.export(run, "onnx", folder / "export", dataset=InMemory(EPISODES), limits="data")
    return folder / "export"


@pytest.fixture(scope="module")
def memoryless(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("memoryless"), memory="none", inputs=["observation", "camera"])


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("recurrent"), memory="gru", inputs=["observation"])


@pytest.fixture(scope="module")
def server(recurrent):
    with serving(recurrent, "--max-message", "1MiB") as server:
        yield server


def test_openpi_gets_chunks_by_its_own_key_names(memoryless):
    local = st.load_policy(memoryless)
    with serving(
        memoryless, "--observations", "observation=observation/state", "camera=observation/image", "--bgr"
    ) as server:
        assert server.url.startswith("ws://127.0.0.1:")
        client = WebsocketClientPolicy("127.0.0.1", server.port)
        assert client.get_server_metadata()["action_horizon"] == 6
        request = {
            "observation/state": STEPS[0]["observation"],
            "observation/image": FRAME[..., ::-1],
            "prompt": "go",
        }
        np.testing.assert_array_equal(
            client.infer(request)["actions"], local.plan(STEPS[0])["action"], strict=True
        )
        jpeg = simplejpeg.encode_jpeg(FRAME.repeat(2, 0).repeat(2, 1))
        broker = ActionChunkBroker(client, 3)
        found = [broker.infer(request | {"observation/image": jpeg})["actions"] for _ in range(3)]
        np.testing.assert_array_equal(found, local.plan(STEPS[0] | {"camera": jpeg})["action"][:3])


def test_a_policy_that_remembers_gives_openpi_one_step_and_each_connection_is_an_episode(server, recurrent):
    expected = play(st.load_policy(recurrent), EPISODES[0])[:, None]
    first, second = (WebsocketClientPolicy("127.0.0.1", server.port) for _ in range(2))
    for step, wanted in zip(STEPS, expected, strict=True):
        np.testing.assert_array_equal(first.infer(step)["actions"], wanted, strict=True)
        second.infer({"observation": -step["observation"]})
    broker = ActionChunkBroker(WebsocketClientPolicy("127.0.0.1", server.port), 3)
    np.testing.assert_array_equal(broker.infer(STEPS[0])["actions"], expected[0, 0])
    with pytest.raises(IndexError):  # rather than a memory that misses two steps in three
        broker.infer(STEPS[1])


def test_our_client_acts_as_the_local_policy_does(server, recurrent):
    local = st.load_policy(recurrent)
    with runpy.run_path(str(recurrent / "runner.py"))["connect"](server.url) as in_runner:
        np.testing.assert_array_equal(play(in_runner, EPISODES[1]), play(local, EPISODES[1]))
    with st.connect(server.url) as remote:
        assert (
            remote.signature == local.signature
            and remote.signature.inputs[0].low
            and repr(remote) == repr(local)
        )
        for policy in (local, remote):
            policy(STEPS[5])
            policy.reset()
            policy.observe(STEPS[0])
        with pytest.raises(st.StreamtrainError, match=r"has shape \(2,\)"):
            remote({"observation": [1, 2]})
        np.testing.assert_array_equal(
            remote.plan(STEPS[1])["action"], local.plan(STEPS[1])["action"], strict=True
        )
        with pytest.warns(StreamtrainWarning, match="far outside"):
            assert remote({"observation": [0, 0, 500], "header": object()})["action"].flags.writeable


def array(**entries):
    return {b"__ndarray__": True, b"data": bytes(12), b"dtype": "<f4", b"shape": [3]} | {
        name.encode(): value for name, value in entries.items()
    }


BAD_MESSAGES = {
    "must be binary": "hello",
    "cannot read the message": pickle.dumps(STEPS[0]),
    "not msgpack|incomplete": b"",
    "must be a map": msgpack.packb([1, 2]),
    "lacks 'observation'": msgpack.packb({"state": [1, 2, 3]}),
    "must hold numbers, not object": msgpack.packb({"observation": array(dtype="O")}),
    "does not fit its shape": msgpack.packb({"observation": array(shape=[10**9, 10**9])}),
    "needs its data": msgpack.packb({"observation": array(dtype=[["a", "O"]])}),
    "data type": msgpack.packb({"observation": array(dtype="nonsense")}),
    "a dtype such as": msgpack.packb({"observation": array(dtype=",")}),
    "a key is too long": msgpack.packb({"k" * 500_000: dict.fromkeys(map(str, range(50_000)))}),
    "NaN": msgpack.packb({"observation": [1, 2, float("nan")]}),
    "more than 200,000 items": msgpack.packb({"observation": [[[]] * 1000] * 500}),
    "cannot read": b"\x81\xa1a" * 100_000 + b"\x00",
    "nested too deeply": b"\x81\xa1a" * 1000 + b"\x00",
    "reserved": msgpack.packb({"streamtrain": {"call": "exit"}}),
    "`seed`": msgpack.packb({"streamtrain": {"call": "reset", "seed": "x"}}),
    "takes a dict": msgpack.packb({"streamtrain": {"call": "step"}}),
}


def test_a_bad_message_gets_an_error_and_harms_nobody(server, recurrent):
    expected, bystander = play(st.load_policy(recurrent), EPISODES[0]), st.connect(server.url)
    with bystander, connect(server.url) as client:
        client.recv()
        for step, (message, data) in enumerate(BAD_MESSAGES.items()):
            client.send(data)
            with pytest.raises(RuntimeError, match=message):
                raise RuntimeError(client.recv())
            np.testing.assert_array_equal(bystander(STEPS[step])["action"], expected[step])
        with pytest.raises(ConnectionClosed, match="message too big"):
            client.send(bytes(2 << 20))
            client.recv()
        with socket.create_connection(("127.0.0.1", server.port)) as stranger:
            stranger.sendall(b"\x16\x03 this is not HTTP\r\n\r\n")
            np.testing.assert_array_equal(bystander(STEPS[step + 1])["action"], expected[step + 1])


def test_health_is_open_and_web_pages_are_refused(server):
    assert (
        urllib.request.build_opener(urllib.request.ProxyHandler({}))
        .open(f"http://127.0.0.1:{server.port}/healthz")
        .read()
        == b"OK\n"
    )
    for origin in ("https://example.com", f"http://127.0.0.1:{server.port}", "null"):
        with pytest.raises(InvalidStatus, match="403"):
            connect(server.url, origin=origin)


def test_a_token_a_limit_on_connections_and_idle_time(recurrent, tmp_path):
    (tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n", "utf-8")
    with serving(
        recurrent, "--token-file", tmp_path / "token", "--max-connections", 1, "--idle-timeout", "2s"
    ) as server:
        for token in (None, TOKEN[:-1], "é"):
            with pytest.raises(st.StreamtrainError, match="the token is missing or wrong"):
                st.connect(server.url, token=token)
        client = WebsocketClientPolicy("127.0.0.1", server.port, TOKEN)
        first = client.infer(STEPS[0])["actions"][0]
        with pytest.raises(st.StreamtrainError, match="all the connections that it allows"):
            st.connect(server.url, token=TOKEN)
        next(line for line in server.stderr if "idle for 2 s" in line)
        with st.connect(server.url, token=TOKEN + "\n") as remote:
            next(line for line in server.stderr if "idle for 2 s" in line)
            with pytest.raises(st.StreamtrainError, match=r"idle for 2 s.*Call reset\(\)"):
                remote(STEPS[0])
            remote.reset()
            np.testing.assert_array_equal(remote(STEPS[0])["action"], first)


@pytest.mark.long
def test_a_client_that_never_reads_loses_its_place(recurrent):
    with serving(recurrent, "--max-connections", 1, "--idle-timeout", "2s") as server:
        threading.Thread(target=server.stderr.read, daemon=True).start()
        with socket.socket() as deaf:
            deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            deaf.connect(("127.0.0.1", server.port))
            protocol = ClientProtocol(parse_uri(server.url))
            protocol.send_request(protocol.connect())
            deaf.sendall(b"".join(protocol.data_to_send()))
            assert b" 101 " in deaf.recv(50)
            message = Frame(Opcode.BINARY, msgpack.packb({"k" * 2000: 0})).serialize(mask=True)
            with pytest.raises(ConnectionError):
                while True:
                    deaf.sendall(message)
            with st.connect(server.url) as remote:
                assert remote(STEPS[0])["action"].shape == (2,)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls(recurrent, tmp_path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=robot"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    with serving(recurrent, "--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem") as server:
        for url, message in (
            (server.url, "certificate verify failed"),
            (server.url.replace("wss", "ws"), "cannot connect"),
        ):
            with pytest.raises(st.StreamtrainError, match=message):
                st.connect(url)
        with st.connect(server.url, ca_file=tmp_path / "cert.pem") as remote:
            np.testing.assert_array_equal(
                play(remote, EPISODES[0]), play(st.load_policy(recurrent), EPISODES[0])
            )


def test_sigterm_ends_it_cleanly_with_clients_connected(recurrent):
    with (
        serving(recurrent) as server,
        st.connect(server.url) as remote,
        socket.create_connection(("127.0.0.1", server.port)),
    ):
        remote(STEPS[0])
        server.terminate()
        assert server.wait(20) == 0 and "Traceback" not in server.stderr.read()
        with pytest.raises(st.StreamtrainError, match="going away"):
            remote(STEPS[1])


@pytest.mark.filterwarnings("ignore:holding the robot")
def test_a_frozen_server_is_a_timeout_and_the_controller_holds(recurrent):
    with serving(recurrent) as server, st.connect(server.url, timeout=1) as remote:
        server.send_signal(signal.SIGSTOP)
        with pytest.raises(st.StreamtrainError, match="no answer within 1 s"):
            remote(STEPS[0] | {"more than the socket's buffers": np.zeros(25 << 20, np.uint8)})
        server.send_signal(signal.SIGCONT)
        with pytest.raises(st.StreamtrainError, match="is closed"):  # and not the late reply
            remote(STEPS[0])
        with st.Controller(remote, hold="last") as controller:
            first = controller(STEPS[0])["action"]
            np.testing.assert_array_equal(first, st.load_policy(recurrent).plan(STEPS[0])["action"][0])
            server.send_signal(signal.SIGSTOP)
            wait_until(lambda: controller(STEPS[1]) and controller.error)
            held = [controller(step)["action"].tolist() for step in STEPS]
            assert held == held[:1] * len(STEPS) and "no answer" in controller.holding
            server.send_signal(signal.SIGCONT)
            controller.reset()
            np.testing.assert_array_equal(controller(STEPS[0])["action"], first)


@pytest.mark.long
def test_a_run_folder_is_served_too(memoryless):
    flags = ("--limits", "data", "--single-step", "--crop", "center")
    with serving(memoryless.parent / "run", *flags, program=("-m", "streamtrain")) as server:
        client, wide = (
            WebsocketClientPolicy("127.0.0.1", server.port),
            np.pad(FRAME, [(0, 0), (4, 4), (0, 0)]),
        )
        found = np.concatenate([client.infer(step | {"camera": wide})["actions"] for step in STEPS])
    np.testing.assert_allclose(found, play(st.load_policy(memoryless), EPISODES[0]), atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--host 0.0.0.0", "needs --token-file"),
        ("--host=", "needs --token-file"),
        ("--token-file missing", "cannot read --token-file"),
        ("--token-file empty", "must hold one line"),
        ("--tls-key empty", "needs --tls-cert"),
        ("--tls-cert empty", "cannot load a certificate"),
        ("--port 70000", "from 0 to 65535"),
        ("--port {busy}", "cannot listen on 127.0.0.1"),
        ("--max-message 0", "must be above 0"),
        ("--idle-timeout soon", "a duration such as"),
        ("--observations obs=state", "unknown input 'obs'"),
        ("--action arm", "--action: unknown field 'arm'"),
        ("--bgr wrist", "unknown camera 'wrist'"),
        ("--limits data", "only for a run folder"),
    ],
)
def test_bad_flags_are_named(recurrent, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert main(["serve", str(recurrent), *flags.format(busy=busy.getsockname()[1]).split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("token", "waived"), [(TOKEN, False), (None, True)])
def test_another_address_is_allowed_with_a_token_or_the_flag(token, waived):
    with pytest.warns(StreamtrainWarning, match="without --tls-cert"):
        check_exposure("0.0.0.0", token, waived, None)
