"""The server on loopback: what it adds to a call, 32 clients for some minutes, and a fuzzer.

Run from the project's root: python -m benchmarks.serving [MINUTES]
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from openpi_client.websocket_client_policy import WebsocketClientPolicy

import deft
from deft.evaluate.bench import JOINTS, random_policy
from deft.models.rldx.presets import PRESETS
from tests.factories import train, write_arm_dataset
from tests.serve.fuzz import fuzz

CLIENTS = 32


def policy() -> deft.Policy:
    return random_policy(PRESETS["rldx-tiny"], [(224, 224)] * 2, device="cpu")


def serve(pipe: Any) -> None:
    """Reports how long each call spent in the session, which is what an in-process call costs."""
    served, spent = policy(), []
    with deft.Server(served, port=0) as server:
        run = server._service._run

        def timed(jobs: Any) -> None:
            began = time.perf_counter()
            run(jobs)
            spent.extend([time.perf_counter() - began] * (len(spent) < 2000))

        server._service._run = timed
        pipe.send(server.port)
        while pipe.recv():
            pipe.send(spent)


def call(seed: int) -> tuple[dict[str, Any], np.ndarray]:
    random = np.random.default_rng(seed)
    images = {f"camera{i}": random.integers(256, size=(224, 224, 3), dtype=np.uint8) for i in range(2)}
    return {"images": images, "state": {"joints": random.uniform(-1, 1, JOINTS)}}, random.normal(size=(8, JOINTS))


def overhead(port: int, pipe: Any) -> None:
    (observation, _), client, session, times = call(0), WebsocketClientPolicy("127.0.0.1", port), policy().session(), []
    for _ in range(600):
        began = time.perf_counter()
        client.infer(observation | {"prompt": "go"})
        middle = time.perf_counter()
        time.sleep(0.02)  # or one process's idle threads would spin on the other's cores
        again = time.perf_counter()
        session.act(observation | {"instruction": "go"})
        times.append((middle - began, time.perf_counter() - again))
        time.sleep(0.02)
    pipe.send(True)
    served, local, inside = 1000 * np.array([*zip(*times, strict=True), pipe.recv()])[:, 100:]
    print(f"Median ms: served {np.median(served):.2f}, in process {np.median(local):.2f}", end=", ")
    print(f"outside the session {np.median(served - inside):.2f}", flush=True)


def soak(port: int, server: psutil.Process, minutes: float) -> None:
    session, calls = policy().session(), [call(seed) for seed in range(4 * CLIENTS)]
    answers = [session.act(seen | {"instruction": "go"}, noise={"action": noise})["joints"] for seen, noise in calls]
    end = time.monotonic() + 60 * minutes

    def drive(number: int) -> tuple[int, int]:
        client, count, wrong = WebsocketClientPolicy("127.0.0.1", port), 0, 0
        while time.monotonic() < end:
            i = 4 * number + count % 4
            actions = client.infer(calls[i][0] | {"prompt": "go", "noise": calls[i][1]})["actions"]
            count, wrong = count + 1, wrong + (np.abs(actions - answers[i]).max() > 1e-4)
        return count, wrong

    with ThreadPoolExecutor(CLIENTS) as pool:
        results, megabytes = pool.map(drive, range(CLIENTS)), []
        for _ in range(10):
            time.sleep(6 * minutes)
            megabytes.append(round(server.memory_info().rss / 1e6))
        print("Replies, and wrong ones:", np.sum(list(results), 0), "Server's MB:", megabytes, flush=True)


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=[theirs], daemon=True)
    process.start()
    port = ours.recv()
    overhead(port, ours)
    if minutes := float(sys.argv[1] if sys.argv[1:] else 10):
        soak(port, psutil.Process(process.pid), minutes)
        with tempfile.TemporaryDirectory() as folder:
            arm = deft.load(train(write_arm_dataset(Path(folder, "data")), Path(folder, "run")))
            for protocol in ("openpi", "vla-eval", "rldx"):
                with deft.Server(arm, protocol, port=0) as server:
                    refused, count = fuzz(server, 10_000), server._service.metrics.get_sample_value
                    print(
                        protocol,
                        "refused",
                        refused,
                        "; own faults",
                        count("deft_errors_total", {"fault": "server"}) or 0,
                    )
    ours.send(False)
