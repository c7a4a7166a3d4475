import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import deft
from tests.cases import FULL, PLAIN
from tests.factories import write_arm_dataset, write_named_dataset

RECORDINGS = Path(__file__).parents[2] / "shared" / "datasets"

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=[PLAIN, FULL], ids=lambda case: case.name, scope="session")
def case(request):
    return request.param


@pytest.fixture(scope="session")
def recordings():
    if not RECORDINGS.is_dir():
        pytest.skip(f"other people's recordings are not part of the project, and {RECORDINGS} is absent")
    return RECORDINGS


@pytest.fixture(scope="session")
def arm_data(tmp_path_factory):
    return write_arm_dataset(tmp_path_factory.mktemp("data") / "arm")


@pytest.fixture(scope="session")
def arm_run(arm_data, tmp_path_factory):
    """A run that has learned `arm_data`, less two episodes."""
    out = tmp_path_factory.mktemp("runs") / "arm"
    deft.train_policy("rldx-tiny", arm_data, out, steps=200, batch_size=16, holdout=0.1, device="cpu")
    return out


@pytest.fixture(scope="session")
def named_data(tmp_path_factory):
    return write_named_dataset(tmp_path_factory.mktemp("data") / "named")


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    """A chat endpoint on loopback that gives its `replies` in turn."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.asked.append((dict(self.headers), json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            reply = server.replies.pop(0)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", "content": reply}}]}).encode())

        def log_message(self, *args):
            pass

    monkeypatch.setenv("DEFT_CACHE", str(tmp_path / "cache"))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.address = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def ray_address():
    """A cluster of two cores on loopback."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps it on loopback, on Linux too
        from ray.cluster_utils import Cluster

        head = {"num_cpus": 2, "num_gpus": 0, "include_dashboard": False, "object_store_memory": 10**8}
        cluster = Cluster(initialize_head=True, head_node_args=head | {"node_ip_address": "127.0.0.1"})
    yield cluster.address
    cluster.shutdown()


@pytest.fixture(scope="session")
def depth_data(tmp_path_factory):
    """Both of its episodes have a red block."""
    return deft.collect("skills/place", tmp_path_factory.mktemp("data") / "depth", 2, depth=True)
