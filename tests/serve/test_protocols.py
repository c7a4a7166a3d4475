"""The real openpi and vla-eval clients, and a client written from RLDX-1's description of its wire format."""

import asyncio
import io
from contextlib import contextmanager

import msgpack
import numpy as np
import pytest
import zmq
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.image_tools import resize_with_pad
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from vla_eval.connection import Connection

import deft
from deft.robot.robot import ActionGroup, Camera, Group, Robot
from deft.runtime.keys import translate
from tests.cases import FULL, PLAIN, assert_close
from tests.factories import arm_observation
from tests.runtime.robots import Robot as Driver


def joined(chunk):
    return np.concatenate(list(chunk.values()), -1)


def nested(observation, **more):
    return (
        {key: x for key, x in observation.items() if key != "instruction"}
        | {"prompt": observation["instruction"]}
        | more
    )


@contextmanager
def openpi(server, **options):
    client = WebsocketClientPolicy(server.host, server.port, **options)
    with client._ws:
        yield client


@contextmanager
def rldx(server):
    def encode(array):
        np.save(file := io.BytesIO(), array)
        return {"__ndarray_class__": True, "as_npy": file.getvalue()}

    def decode(entry):
        return np.load(io.BytesIO(entry["as_npy"])) if "__ndarray_class__" in entry else entry

    def call(endpoint, api_token=None, **data):
        socket.send(msgpack.packb({"endpoint": endpoint, "data": data, "api_token": api_token}, default=encode))
        return msgpack.unpackb(socket.recv(), object_hook=decode)

    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.rcvtimeo, socket.linger = 30_000, 0
        socket.connect(server.address)
        yield call


def batched(case, call):
    return {
        "video": case.section("video.", (slice(None), slice(call, call + 4))),
        "state": case.section("state.", call),
        "physics": case.section("physics.", call),
        "language": {case.facts["language_key"]: [[text] for text in case.facts["instructions"]]},
    }


def batched_noise(case, call):
    return {name: np.stack([case.noise(call, row)[name] for row in range(2)]) for name in case.noise(0, 0)}


def test_openpi_gives_the_golden_actions_flat_or_nested(case):
    with deft.Server(case.policy, port=0) as server, openpi(server) as first, openpi(server) as second:
        assert first.get_server_metadata()["robot"]["name"] == case.tag
        for call in range(case.facts["steps"]):
            for row, client in enumerate((first, second)):
                message = nested(
                    case.observation(call, row), noise=case.noise(call, row), reset=bool(case.resets(call, row))
                )
                for kind in ("images", "state", "physics") if row else ():
                    message |= {f"{kind}.{name}": x for name, x in message.pop(kind).items()}
                assert_close(client.infer(message)["actions"], joined(case.actions(call, row)))


def test_a_stock_client_works_with_one_frame_and_is_told_about_more(arm_run):
    message = nested(arm_observation(), noise=np.zeros((8, 4)))
    expected = joined(deft.load(arm_run).session().act(arm_observation(), noise={"action": np.zeros((8, 4))}))
    with deft.Server(arm_run, port=0) as server, openpi(server) as client:
        broker = ActionChunkBroker(client, 3)
        assert_close([broker.infer(message)["actions"] for _ in range(4)], expected[[0, 1, 2, 0]])
    for case, advice in ((PLAIN, "Give step="), (FULL, "Send `step`")):
        with (
            deft.Server(case.policy, port=0) as server,
            openpi(server) as client,
            pytest.raises(RuntimeError, match=advice),
        ):
            client.infer(nested(Driver(case.policy, 0).sense()[0]))


def test_openpi_by_steps(case):
    driver = Driver(case.policy, 0)
    with deft.Server(case.policy, port=0) as server, openpi(server) as client:
        for _ in range(21):
            (observation, step), noise = driver.sense(), driver.noise()
            reply = client.infer(nested(observation, step=step, observe=step % 10 > 0, noise=noise))
    assert_close(reply["actions"], joined(driver.expected(noise)))


def test_liberos_keys_go_by_name_and_its_gripper_is_signed():
    observation, state = PLAIN.observation(0, 0), PLAIN.observation(0, 0)["state"]
    message = {"observation/image": observation["images"]["front_view"], "prompt": observation["instruction"].encode()}
    message |= {"observation/wrist_image": observation["images"]["wrist_view"] / 255, "noise": PLAIN.noise(0, 0)}
    message["observation/state"] = np.concatenate([state["eef_pos"], state["eef_rot"], state["gripper"]], dtype=float)
    with deft.Server(PLAIN.policy, port=0) as server, openpi(server) as client:
        actions, expected = client.infer(message)["actions"], joined(PLAIN.actions(0, 0))
    assert_close(actions, np.column_stack([expected[:, :6], np.where(expected[:, 6] > 0.5, 1, -1)]))


def test_droids_and_alohas_keys():
    scene = np.broadcast_to(np.linspace(40, 240, 320, dtype=np.uint8)[:, None], (180, 320, 3))
    small, act = resize_with_pad(scene, 224, 224), (ActionGroup("action", 8),)
    droid = Robot(
        "droid", (Camera("wrist", (180, 320)), Camera("primary")), (Group("gripper", 1), Group("joints", 7)), act
    )
    message = {"observation/exterior_image_1_left": small, "observation/wrist_image_left": small, "prompt": "go"}
    message |= {"observation/joint_position": np.arange(7), "observation/gripper_position": 0.5}
    found = translate(message, droid).observation
    np.testing.assert_equal(found["state"], {"joints": np.arange(7), "gripper": [0.5]})
    assert_close(found["images"]["wrist"].astype(int), scene, 2)

    aloha = Robot("aloha", (Camera("cam_high"),), (Group("left", 7), Group("right", 7)), act)
    images = dict.fromkeys(("cam_low", "cam_high"), small.transpose(2, 0, 1))
    found = translate({"images": images, "state": np.arange(14.0), "prompt": "go"}, aloha).observation
    np.testing.assert_equal((found["images"], found["state"]["right"]), ({"cam_high": small}, np.arange(7, 14)))


def test_vla_eval_gets_one_row_a_step_and_a_fresh_history_each_episode(case):
    async def episodes(address):
        async with Connection(address) as connection:
            for seed in range(2):
                driver = Driver(case.policy, seed)
                await connection.start_episode({"task": {"name": "x"}})
                with pytest.raises(RuntimeError, match="Wrong cameras"):
                    await connection.act({"images": {}})
                for _ in range(7):
                    (observation, step), noise = driver.sense(), driver.noise()
                    expected = joined(driver.expected(noise)) if step % 3 == 0 else expected[1:]  # noqa: F821
                    message = observation | {"task_description": observation["instruction"], "noise": noise}
                    assert_close((await connection.act(message))["actions"], expected[0])
                await connection.end_episode({})

    with deft.Server(case.policy, "vla-eval", port=0, replan=3) as server:
        asyncio.run(episodes(server.address))


def test_rldx_gives_the_golden_actions_and_keeps_clients_apart(case):
    with deft.Server(case.policy, "rldx", port=0) as server, rldx(server) as client, rldx(server) as other:
        config = client("get_modality_config")["video"]["as_json"]
        assert (config["delta_indices"], config["modality_keys"]) == ([-6, -4, -2, 0], case.facts["views"])
        for call in range(case.facts["steps"]):
            options = {"session_ids": ["a", "b"], "reset_memory": [bool(case.resets(call, row)) for row in range(2)]}
            actions, _ = client(
                "get_action", observation=batched(case, call), options=options | {"noise": batched_noise(case, call)}
            )
            assert_close(joined(actions), [joined(case.actions(call, row)) for row in range(2)])
            assert other("reset", options={"session_ids": ["a"]}) == other("reset") == {"cleared_sessions": []}
            assert "cannot stop" in other("kill")["error"]
        assert client("reset") == {"cleared_sessions": ["a", "b"]}


def test_rldxs_flat_forms():
    given, options = batched(PLAIN, 0), {"noise": batched_noise(PLAIN, 0)}
    text, expected = (
        {PLAIN.facts["language_key"]: PLAIN.facts["instructions"]},
        PLAIN.section("action.", 0, PLAIN.outputs),
    )
    flat = {f"{kind}.{name}": x for kind in ("video", "state") for name, x in given[kind].items()}
    pose = np.concatenate([given["state"]["eef_pos"], given["state"]["eef_rot"]], -1)
    libero = {f"state.{axis}": pose[..., i : i + 1] for i, axis in enumerate(("x", "y", "z", "roll", "pitch", "yaw"))}
    libero |= {
        "state.gripper": flat["state.gripper"],
        "video.image": flat["video.front_view"],
        "video.wrist_image": flat["video.wrist_view"],
    }
    with deft.Server(PLAIN.policy, "rldx", port=0) as server, rldx(server) as client:
        plain, special = (client("get_action", observation=keys | text, options=options)[0] for keys in (flat, libero))
    assert_close(plain["action.eef_rot_delta"], expected["eef_rot_delta"])
    assert_close(special["action.pitch"], expected["eef_rot_delta"][..., 1:2])
    assert_close(special["action.gripper"], 1 - expected["gripper_close"])


def test_rldxs_action_prefix_is_kept():
    prefix = np.stack([joined(FULL.actions(0, row))[:2] for row in range(2)])
    with deft.Server(FULL.policy, "rldx", port=0) as server, rldx(server) as client:
        actions, _ = client("get_action", observation=batched(FULL, 0), options={"action_prefix": prefix})
    assert_close(joined(actions)[:, :2], prefix)
