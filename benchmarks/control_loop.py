"""A joint at 50 Hz, behind 100 ms of added, jittering delay. Given a scratch folder, it draws docs/control-loop.png.

The demonstrations wander at random, so two plans from one state disagree, as they do wherever a task allows choices.
"""

import asyncio
import contextlib
import random
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from deft_client import Controller
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d

import deft
from deft.data.writer import Recording, write_dataset
from deft.robot.robot import ActionGroup, Group, Robot
from deft.runtime.remote import RemoteSession

FPS, STEPS, HORIZON = 50, 1500, 32


def train(folder: Path) -> Path:
    if not (folder / "data").exists():
        paths = 8 * gaussian_filter1d(np.random.default_rng(0).normal(size=(300, 301, 1)), 25, axis=1, mode="wrap")
        robot = Robot("joint", (), (Group("angle", 1),), (ActionGroup("angle", 1),), fps=FPS)
        write_dataset(
            folder / "data", robot, (Recording("wander", {}, {"angle": x[:-1]}, {"angle": x[1:]}) for x in paths)
        )
    return deft.train_policy(
        "rldx-tiny", folder / "data", folder / "run", steps=1500, horizon=HORIZON, trained_delay=12, trim_idle=False
    )


@contextlib.contextmanager
def delayed_server(checkpoint: Path, rtc: str) -> Iterator[str]:
    async def pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(1 << 16):
            await asyncio.sleep(random.uniform(0.04, 0.06))
            writer.write(data)
        writer.close()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    command = [sys.executable, "-m", "deft", "serve", checkpoint, "--port", "0", "--rtc", rtc]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(next(line for line in server.stdout if line.startswith("Serving")).split()[-1].rstrip("."))
            loop = asyncio.new_event_loop()
            proxy = loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", 0))
            threading.Thread(target=loop.run_forever, daemon=True).start()
            yield f"ws://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        finally:
            server.terminate()


def observation(log: list[tuple[float, float, int]]) -> dict[str, object]:
    return {"state": {"angle": [log[-1][1] if log else 0.0]}, "instruction": "wander"}


def synchronous(address: str) -> np.ndarray:  # -> [steps, 3] as time, angle and which plan
    session, log = RemoteSession(address), []
    for plan in range(STEPS // (HORIZON // 2)):
        for angle in session.act(observation(log))["angle"][: HORIZON // 2, 0]:
            log.append((time.monotonic(), float(angle), plan))
            time.sleep(1 / FPS)
    session.close()
    return np.array(log)


def overlapped(address: str, smooth: bool) -> np.ndarray:
    log = []
    with Controller(address, smooth=smooth) as controller:

        def command(action: dict[str, np.ndarray]) -> None:
            log.append((time.monotonic(), float(action["angle"][0]), controller.plans))

        controller.run(lambda: observation(log), command, FPS, STEPS)
    return np.array(log)


if __name__ == "__main__":
    checkpoint = train(Path(sys.argv[1]))
    with delayed_server(checkpoint, "guided") as address:
        runs = {"synchronous": synchronous(address), "overlapped, unsmoothed": overlapped(address, False)}
        runs["guided chunking"] = overlapped(address, True)
    with delayed_server(checkpoint, "trained") as address:
        runs["trained chunking"] = overlapped(address, True)
    figure = Figure((9, 6), layout="constrained")
    for axes, (name, log) in zip(figure.subplots(len(runs), sharex=True), runs.items(), strict=True):
        waits, moves, is_new = np.diff(log, axis=0).T
        across, within = np.abs(moves[is_new > 0]), np.abs(moves[is_new == 0])
        print(f"{name}: {int((np.round(waits * FPS) - 1).clip(0).sum())} missed ticks;", end=" ")
        print(f"mean and largest step: {across.mean():.4f} {across.max():.4f} at {len(across)} boundaries,", end=" ")
        print(f"{within.mean():.4f} {within.max():.4f} within chunks")
        ticks = log[0, 0] + np.arange(6 * FPS) / FPS
        held = log[log[:, 0].searchsorted(ticks + 0.5 / FPS) - 1, 1]
        axes.plot(ticks[1:] - ticks[0], FPS * np.diff(held), color="#2563a8", linewidth=1)
        axes.set_ylim(-5, 5)
        axes.set_title(name, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("seconds", fontsize=10)
    figure.supylabel("commanded speed, rad/s", fontsize=10)
    figure.savefig("docs/control-loop.png", dpi=90)
