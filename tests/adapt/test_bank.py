from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import deft
from deft.adapt.adapter import RANK, blend
from deft.adapt.bank import Bank
from deft.assist.text import embed_sentences
from deft.models.families import family_of, find_preset
from deft.nn import lora
from tests.factories import hub_model


def adapter(rank, outputs=6):
    return {"x.lora_a": torch.randn(rank, 8), "x.lora_b": torch.randn(outputs, rank)}


def product(found):
    return found["x.lora_b"] @ found["x.lora_a"]


def toward(degrees):
    return torch.tensor([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]).float()


@pytest.mark.parametrize("outputs", [2, 6])
def test_adapters_are_blended_as_products(outputs):
    one, two = adapter(1, outputs), adapter(3, outputs)
    blended = blend([one, two], [0.25, 0.75], adapter(4, outputs))
    torch.testing.assert_close(product(blended), 0.25 * product(one) + 0.75 * product(two))
    assert blended["x.lora_a"].shape == (4, 8)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("preset", ["rldx-1", "pi05-3b", "oft-7b"])
def test_an_entry_is_under_a_hundredth_of_a_released_model(preset):
    network = family_of(config := find_preset(preset)).blank(config).requires_grad_(False)
    with torch.device("meta"):
        lora.attach(network, lora.BLOCKS, RANK, 1)
    assert (
        0
        < sum(p.numel() for p in network.parameters() if p.requires_grad)
        < 0.01 * sum(map(torch.numel, network.parameters()))
    )


def test_the_three_nearest_are_recalled(tmp_path):
    bank = Bank(tmp_path, "base", "encoder")
    for degrees in (0, 20, 60, 180):
        bank.keep(str(degrees), f"at {degrees}", 1, toward(degrees), adapter(2))
    found = [recalled for recalled, _ in bank.recall(toward(15))]
    assert [each.instruction for each in found] == ["at 20", "at 0", "at 60"]
    assert [each.share for each in found] == pytest.approx(F.softmax(torch.tensor([9.962, 9.659, 7.071]), 0), abs=1e-3)
    assert Bank(tmp_path, "another base", "encoder").recall(toward(15)) == []
    with pytest.raises(deft.DeftError, match="was indexed by encoder"):
        Bank(tmp_path, "base", "another encoder").recall(toward(15))


def test_writers_at_once_keep_it_whole_and_the_weaker_twin_goes(tmp_path, monkeypatch):
    monkeypatch.setattr("deft.adapt.bank.CAPACITY", 3)

    def keep(number):
        bank, place = Bank(tmp_path, "base", "encoder"), 120 * (number % 3)
        bank.keep(str(number), str(number), number / 100, toward(place + number / 10), adapter(2))
        return bank.recall(toward(0))

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(keep, range(24)))
    assert sorted(path.name for path in tmp_path.glob("base/*.safetensors")) == [
        f"{n}.safetensors" for n in (21, 22, 23)
    ]


def test_a_real_encoder_finds_the_related_task():
    texts = "open the drawer", "pull the cabinet open", "pour the tea"
    new, related, other = (
        embed_sentences(str(hub_model("sentence-transformers/all-MiniLM-L6-v2")), [text]) for text in texts
    )
    assert new @ related > 0.5 > new @ other
