"""Seeded damage to valid messages, for a server of the test arm."""

import copy
import random
from contextlib import ExitStack

import numpy as np
import zmq
from websockets.sync.client import connect

from deft.runtime.wire import pack_openpi, pack_rldx, pack_vla_eval, unpack
from tests.factories import arm_observation

JUNK = [None, -1, 3, 2**63, 1.5, float("nan"), True, "", "x", b"\xff", [], [[]], [1, "a"], {}, {"a": {}}, {b"k": 1}]
JUNK += [
    np.zeros(shape, kind)
    for shape in ((), (0,), (2,), (1, 0, 3), (1, 1, 3), (3, 2, 2), (1, 1, 2, 2, 3))
    for kind in "?Bf"
]


def valid(protocol):
    observation, noise = arm_observation(), np.zeros((8, 4), np.float32)
    if protocol == "rldx":
        rows = {
            kind: {name: x[None, None] for name, x in observation[key].items()}
            for kind, key in (("video", "images"), ("state", "state"))
        }
        options = {
            "noise": noise,
            "session_ids": ["a"],
            "reset_memory": [True],
            "rtc_prefix_len": 1,
            "action_prefix": noise[:1],
        }
        return {
            "endpoint": "get_action",
            "data": {"observation": rows | {"language": {"task": [["go"]]}}, "options": options},
        }
    message = observation | {
        "prompt": "go",
        "noise": noise,
        "step": 0,
        "reset": True,
        "delay": 0,
        "executed": 1,
        "observe": False,
    }
    return message if protocol == "openpi" else {"type": "observation", "payload": message, "seq": 1, "timestamp": 0.0}


def damaged(message, pack, chance):
    if chance.random() < 0.3:
        raw = bytearray(pack(message))
        for _ in range(3):
            raw[chance.choice([*range(60), *range(-300, 0)])] = chance.randrange(256)
        return bytes(raw[: chance.choice([len(raw), chance.randrange(1, len(raw))])])
    node = message = copy.deepcopy(message)
    while isinstance(node[key := chance.choice(list(node))], dict) and chance.random() < 0.8:
        node = node[key]
    node[key] = chance.choice(JUNK)
    return pack(message)


def fuzz(server, count):
    """Returns how many were refused. Clients vanish mid-request now and then, while a good one must see no change."""
    protocol, chance, refused = server.protocol, random.Random(0), 0
    pack = {"openpi": pack_openpi, "vla-eval": pack_vla_eval, "rldx": pack_rldx}[protocol]

    def client(stack):
        if protocol == "rldx":
            socket = stack.enter_context(zmq.Context.instance().socket(zmq.REQ))
            socket.rcvtimeo, socket.linger = 30_000, 100
            socket.connect(server.address)
            return socket.send, socket.recv
        connection = stack.enter_context(connect(server.address))
        if protocol == "openpi":
            connection.recv()
        return connection.send, lambda: connection.recv(30)

    def actions():
        if protocol == "vla-eval":
            send_good(pack(valid(protocol) | {"type": "episode_start"}))
        send_good(pack(valid(protocol)))
        reply = unpack(b"\x81\xa1x" + receive_good())["x"]
        return reply[0]["joints"] if protocol == "rldx" else reply.get("payload", reply)["actions"]

    with ExitStack() as stack:
        (send, receive), (send_good, receive_good) = client(stack), client(stack)
        expected = actions()
        for i in range(count):
            send(damaged(valid(protocol), pack, chance))
            reply = receive()
            refused += isinstance(reply, str) or b"\xa5error" in reply[:30]
            if i % 50 == 0:
                with ExitStack() as brief:
                    client(brief)[0](pack(valid(protocol)))
                np.testing.assert_allclose(actions(), expected, atol=1e-4)
    return refused
