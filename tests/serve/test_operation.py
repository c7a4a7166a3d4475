"""Keys, limits, bad clients and shutdown. Every server here is the test's own, on loopback."""

import io
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import msgpack
import numpy as np
import pytest
from PIL import Image
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import deft
from deft.runtime.wire import pack_openpi, pack_rldx, pack_vla_eval, unpack
from tests.cases import PLAIN, assert_close
from tests.factories import arm_observation, train
from tests.serve.fuzz import fuzz
from tests.serve.test_protocols import batched, joined, nested, openpi, rldx


def get(server, path, **headers):
    connection = HTTPConnection(server.host, server.http_port)
    connection.request("GET", path, headers=headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_another_address_needs_a_key(monkeypatch):
    monkeypatch.delenv("DEFT_KEY", raising=False)
    with pytest.raises(deft.DeftError, match="DEFT_KEY"):
        deft.Server(PLAIN.policy, host="0.0.0.0", port=0)


def test_the_key_is_checked_and_web_pages_are_refused():
    with deft.Server(PLAIN.policy, port=0, key="sesame") as server:
        for options, status in (({}, 401), ({"origin": "http://localhost:3000"}, 403)):
            with pytest.raises(InvalidStatus, match=str(status)):
                connect(f"{server.address}/?key={'sesame' if options else 'barley'}", **options)
        with openpi(server, api_key="sesame") as client:
            client.infer(nested(PLAIN.observation(0, 0)))
        assert (get(server, "/healthz"), get(server, "/metrics")[0]) == ((200, "OK\n"), 401)
        assert "deft_act_seconds_count 1.0" in get(server, "/metrics", Authorization="Bearer sesame")[1]
        with pytest.raises(deft.DeftError, match="Cannot listen"):
            deft.Server(PLAIN.policy, port=server.port)
    with deft.Server(PLAIN.policy, "rldx", port=0, key="sesame") as server, rldx(server) as client:
        assert "Unauthorized" in client("ping")["error"]
        assert (client("ping", "sesame")["status"], get(server, "/healthz")[0]) == ("ok", 200)


def test_concurrent_clients_share_batches_and_get_their_own_replies():
    def drive(row):
        with openpi(server) as client:
            for call in (0, 1, 0, 1):
                with pytest.raises(RuntimeError, match="NaN"):
                    client.infer(nested(PLAIN.observation(call, row), state=np.full(8, np.nan)))
                reply = client.infer(nested(PLAIN.observation(call, row), noise=PLAIN.noise(call, row)))
                assert_close(reply["actions"], joined(PLAIN.actions(call, row)))

    with deft.Server(PLAIN.policy, port=0) as server, ThreadPoolExecutor(8) as pool:
        list(pool.map(drive, [0, 1] * 4))
        metrics = dict(line.split() for line in get(server, "/metrics")[1].splitlines() if line.startswith("deft"))
    assert float(metrics["deft_batch_size_count"]) < float(metrics["deft_batch_size_sum"]) == 32


def test_idle_sessions_expire_and_their_number_is_limited(monkeypatch):
    monkeypatch.setattr("deft.serve.service.MAX_SESSIONS", 2)
    with deft.Server(PLAIN.policy, "rldx", port=0) as server, rldx(server) as first, rldx(server) as second:
        first("get_action", observation=batched(PLAIN, 0))
        assert "full" in second("get_action", observation=batched(PLAIN, 0))["error"]
        monkeypatch.setattr(server._service, "_idle_seconds", 0)
        server._service.expire()
        assert "gripper_close" in second("get_action", observation=batched(PLAIN, 0))[0]
    with deft.Server(PLAIN.policy, port=0, idle_seconds=0.05) as server, connect(server.address) as silent:
        silent.recv()
        with pytest.raises(ConnectionClosed, match="idle"):
            silent.recv(30)


def test_messages_cannot_claim_more_than_they_hold_or_carry_objects():
    Image.new("RGB", (5000, 5000)).save(picture := io.BytesIO(), "PNG")
    for message, cause in (
        (msgpack.packb({"x": {"__image__": True, "format": "png", "data": picture.getvalue()}}), "64 MB"),
        (msgpack.packb({"x": {"__ndarray__": True, "data": b"", "dtype": "u1", "shape": [10**12]}}), "do not fill"),
        (pack_rldx({"x": np.array([{}])}), "not object"),
        (msgpack.packb({"x": [[[]] * 4000] * 4}), "lists and maps"),
        (b"\x91" * 5000, "malformed"),
    ):
        with pytest.raises(deft.DeftError, match=cause):
            unpack(message)
    columns = np.arange(6).reshape(2, 3).T
    for pack in (pack_openpi, pack_rldx, pack_vla_eval):
        np.testing.assert_array_equal(unpack(pack({"x": columns}))["x"], columns)


@pytest.mark.parametrize("protocol", ["openpi", "vla-eval", "rldx"])
def test_malformed_messages_are_the_clients_fault_and_disturb_nobody(arm_run, protocol):
    with deft.Server(arm_run, protocol, port=0) as server:
        assert fuzz(server, 400) > 200
        assert 'fault="server"' not in get(server, "/metrics")[1]


def test_limits_hold_in_process_and_served(arm_data, tmp_path):
    (tmp_path / "robot.toml").write_text(
        '[action.joints]\nend = 3\nrelative_to = "joints"\nhigh = [9, -0.03, 9]\nmax_step = 0.01\n'
        "[action.speed]\nstart = 3\ndelta = true\nmax_step = 0.1\n"
    )
    checkpoint = train(arm_data, tmp_path / "run", robot=tmp_path / "robot.toml")
    with deft.Server(checkpoint, port=0) as server, openpi(server) as client:
        actions = client.infer(nested(arm_observation()))["actions"]
    assert np.abs(np.diff(actions[:, :3], axis=0, prepend=0)).max() <= 0.01 + 1e-6
    assert_close(actions[:, 2], 0.01 * np.arange(1, 9))  # toward 0.25, the only value demonstrated
    assert (actions[2:, 1] <= -0.03 + 1e-6).all()
    assert np.abs(actions[:, 3]).max() == pytest.approx(0.1)


def test_the_command_shuts_down_cleanly(arm_run):
    command = [sys.executable, "-m", "deft", "serve", arm_run, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        address = next(line for line in process.stdout if line.startswith("Serving")).split()[3].rstrip(",")
        with connect(address) as client:
            client.recv()
            process.send_signal(signal.SIGTERM)
            with pytest.raises(ConnectionClosed, match="1001"):
                client.recv(30)
        assert (process.wait(30), process.stderr.read()) == (0, "")
