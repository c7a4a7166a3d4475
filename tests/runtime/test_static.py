"""What a CUDA graph needs of a network, checked without a GPU; and the graphs themselves, where there is one."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.cases import assert_close, assert_same_chunk
from tests.runtime.robots import Robot
from tests.runtime.stand_in import NoHostTensors, as_if_on_a_gpu


@pytest.mark.parametrize("delay", [0, 2])
@torch.no_grad()
def test_no_stage_reads_a_value_or_touches_the_host(case, delay):
    """Meta tensors have no values, so a branch on data or a synchronisation would raise."""
    policy = case.load()
    job = policy.session(rtc="guided").prepare(case.observation(0, 0), delay=delay).job
    context, images, query = tree_map_only(torch.Tensor, lambda x: x.to("meta"), job.tensors)
    network = policy.model.network.to("meta")

    def stages():
        ahead = network.backbone.advance(network.backbone.read(context.prompt), [x[:, :3] for x in images])
        return network(context, images, query), network(ahead, [x[:, 3:] for x in images], query)

    stages()  # makes the plans, as the warm-up before a capture does
    with NoHostTensors():
        assert [answer.flows[0].shape for answer in stages()] == [(1, 8, 16)] * 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.07)])
def test_graphs_give_the_golden_actions(case, dtype, tolerance):
    policy = case.load(device="cuda", dtype=dtype)
    session, guided = policy.session(), policy.session(rtc="guided", reanchor=False)
    for call in range(2):
        chunk = session.act(case.observation(call, 0), noise=case.noise(call, 0))
        assert_close(chunk.scaled["action"], case.outputs["actions_normalized"][call, 0], tolerance)
        chunk = guided.act(case.observation(call, 0), delay=2, executed=3, noise=case.noise(call, 0))
    assert_close(chunk.scaled["action"], case.outputs["rtc.guided"][0], 5 * tolerance)

    window, looping = case.observation(0, 0), policy.session()
    for step, frame in ((0, 0), (2, 1), (4, 2), (6, 3)):
        newest = window | {"images": {name: frames[frame] for name, frames in window["images"].items()}}
        looping.observe(newest, step, act_at=6)
    if not policy.model.config.memory:
        assert_same_chunk(looping.act(newest, 6, noise=case.noise(0, 0)), case.actions(0, 0), 2 * tolerance)


def test_the_graph_path_with_a_stand_in_for_cuda(case, monkeypatch):
    eager, recorded = case.policy, as_if_on_a_gpu(monkeypatch)
    policy = case.load()
    robots = [Robot(policy, 0), Robot(policy, 1)]
    robots[0].run(1)
    at_start = len(recorded)
    robots[1].instruction = "a longer instruction"
    for steps in (5, 5, 5, 21):
        for robot in robots:
            robot.run(steps, against=eager)
    assert len(recorded) == at_start, "the robot would have waited for a recording"
