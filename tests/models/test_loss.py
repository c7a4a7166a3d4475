from dataclasses import replace

import numpy as np
import torch
from torch.testing import assert_close

import deft
from deft.data.steps import Steps
from deft.data.windows import gather_once
from deft.models.rldx.loss import draw, losses, predict
from tests.factories import train
from tests.train.test_recipes import model_of


def batch_of(model, data, rows):
    steps = Steps(deft.open_dataset(data).episodes)
    return model.batch(gather_once(steps, model.config.window, model.config.images, np.array(rows)))


def test_encoding_repeated_windows_once_changes_neither_loss_nor_gradient(arm_data, tmp_path):
    model = model_of(train(arm_data, tmp_path / "run", modules=["memory"], steps=1))
    batch, draws = batch_of(model, arm_data, [0, 5, 38]), draw(model.config, 6, np.random.default_rng(0))
    assert len(batch.distinct[0]) == 1 + 2 + 3  # steps {0}, {0, 5} and {0, 2, 18}
    found = []
    for each in (batch, batch._replace(distinct=None)):
        loss = losses(model.network, each, draws).total
        found.append((loss, torch.autograd.grad(loss.sum(), model.network.backbone.tower.patches.weight)))
    assert_close(*found)


def test_a_network_that_predicts_the_data_is_scored_on_it_and_its_samples_end_there(arm_run, arm_data):
    model = model_of(arm_run)
    answer, last = torch.tensor([0.3, -0.2, 0.0, 0.9]), model.network.action.robots[0].velocity.down
    last.weight.data, last.bias.data = torch.zeros_like(last.weight), answer
    batch, draws = batch_of(model, arm_data, [0, 3]), draw(model.config, 2, np.random.default_rng(0))
    assert model.config.flow == replace(model.config.flow, predicts="data")
    assert_close(losses(model.network, batch, draws).total.sum(), (batch.action - answer).square().mean())
    assert_close(predict(model.network, batch, draws.noise), answer.expand(2, 8, 4))
