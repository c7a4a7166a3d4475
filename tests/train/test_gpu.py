import numpy as np
import pytest
import torch

import deft
from tests.factories import arm_observation

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_a_policy_learns_and_is_fine_tuned_in_bfloat16(arm_data, tmp_path):
    """The fine-tunes run their frozen layers through the kernels."""
    first = deft.train_policy("rldx-tiny", arm_data, tmp_path / "first", steps=200, batch_size=16, holdout=0.1)
    tuned = deft.train_policy(first, arm_data, tmp_path / "tuned", recipe="finetune", steps=5, tuned_layers=1)
    adapted = deft.train_policy(tuned, arm_data, tmp_path / "adapted", recipe="lora", steps=5)
    policy = deft.load(adapted)
    assert (policy.device.type, policy.dtype) == ("cuda", "bfloat16")
    for instruction, speed in (("turn left", 1), ("turn right", -1)):
        chunk = policy.session(0).act(arm_observation(instruction=instruction))
        np.testing.assert_allclose(chunk["speed"], speed, atol=0.3)
