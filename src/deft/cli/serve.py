import contextlib
import os
import signal
import time

import deft


def main(
    checkpoint: str,
    /,
    robot: str | None = None,
    protocol: str = "openpi",
    host: str = "127.0.0.1",
    port: int | None = None,
    replan: int | None = None,
    idle_seconds: float = 600,
    rtc: str | None = None,
    record: str | None = None,
    record_fps: float | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> None:
    """Serve a policy to the clients that you already have.

    Args:
        checkpoint: A checkpoint, a run's folder or a Hub id.
        robot: Which robot, if the checkpoint knows several.
        protocol: openpi, rldx or vla-eval.
        host: Any address but loopback needs a key in the environment variable DEFT_KEY.
        port: By default 8000, or 5555 for rldx.
        replan: For vla-eval, the steps between plans. By default half a chunk.
        idle_seconds: A session that is silent for this long is forgotten.
        rtc: guided or trained. By default trained, if the policy was.
        record: A new folder in which to keep the served episodes as a dataset.
        record_fps: Their rate, if the checkpoint does not know it.
        device: By default the GPU, if there is one.
        dtype: float32, bfloat16 or fp8.
    """
    from deft.serve.server import check_address

    check_address(protocol, host, port, os.environ.get("DEFT_KEY"))  # before the wait for the weights
    policy = deft.load(checkpoint, robot=robot, device=device, dtype=dtype)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        deft.Server(policy, protocol, host, port, None, replan, idle_seconds, rtc, record, record_fps) as server,
        contextlib.suppress(KeyboardInterrupt),
    ):
        print(policy.robot)
        print(
            f"Serving {protocol} at {server.address}, with health and metrics on port {server.http_port}.", flush=True
        )
        while True:
            time.sleep(60)
