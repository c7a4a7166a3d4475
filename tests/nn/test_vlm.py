"""Reading and cached writing against `transformers`, for each kind of backbone."""

import json

import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer, PaliGemmaConfig, PaliGemmaForConditionalGeneration

from deft.models.families import SMOL
from deft.nn.tokens import pad_ids
from deft.nn.tower import cut_patches
from deft.nn.weights import fill
from deft.nn.writing import free_text, slots, write
from deft.runtime.checkpoint import open_checkpoint
from tests.factories import hub_model, randomize, write_qwen, write_tokenizer


def call(function, *args):
    return function(*args)


def vlm_of(folder):
    stored = open_checkpoint(f"rt2:{folder}", or_vlm=True)
    network = stored.family.blank(stored.config(None))
    fill(network, lambda name: stored.read(name, None), folder, torch.device("cpu"))
    stored.require_all_used()
    return network.backbone, stored.tokenizer


def pictures(count, side):
    coarse = torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    return (255 * torch.nn.functional.interpolate(coarse, side, mode="bilinear")).byte().permute(0, 2, 3, 1)


def compare(vlm, theirs, images, words, ids, inputs, count=6):
    """Ours reads `words` in a batch beside a longer prompt. Theirs reads all of `ids`."""
    template = vlm.config.template
    options = {"do_sample": False, "max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    made = theirs.generate(
        input_ids=torch.tensor([ids]), **inputs, **options, eos_token_id=template.end, pad_token_id=0
    )
    expected = made.sequences[0, len(ids) :].tolist()
    seen = vlm.look([image.expand(2, 1, -1, -1, -1) for image in images])
    prompts = pad_ids([[*template.before_prompt, *row, *template.after_prompt] for row in (words, words * 2)])
    assert write(call, vlm, seen, prompts, free_text(vlm.config.vocabulary, template.end), count)[0] == expected
    logits = vlm.logits(vlm.read(seen, prompts, torch.tensor([expected] * 2)).hidden)[0]
    torch.testing.assert_close(logits, torch.cat(made.logits), atol=5e-4, rtol=1e-4)
    return seen, prompts


@torch.no_grad()
def test_paligemma(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = sizes | {"model_type": "gemma", "vocab_size": 301, "num_key_value_heads": 1, "head_dim": 16}
    vision = sizes | {"model_type": "siglip_vision_model", "image_size": 28, "patch_size": 14, "vision_use_head": False}
    config = PaliGemmaConfig(
        vision_config=vision, text_config=text, image_token_index=300, projection_dim=32, hidden_size=32
    )
    (theirs := randomize(PaliGemmaForConditionalGeneration(config))).save_pretrained(tmp_path)
    newline = write_tokenizer(tmp_path, 300).token_to_id("\n")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    vlm, images, ids = vlm_of(tmp_path)[0], pictures(2, 28), [*[300] * 8, 2, 50, 60, 70, newline]
    inputs = {"pixel_values": images.permute(0, 3, 1, 2) / 127.5 - 1, "token_type_ids": torch.zeros(1, len(ids)).long()}
    seen, prompts = compare(vlm, theirs, images, [50, 60, 70], ids, inputs)

    choices = [9, 200, 31, 77, 120]
    for row, prompt in zip(
        write(call, vlm, seen, prompts, slots(choices, [1, 5, 2]), 10, [7, 8]), range(2), strict=True
    ):
        logits = vlm.logits(vlm.read(seen, prompts, torch.tensor([[7, 8, *row]] * 2)).hidden)[prompt, 2:, choices]
        assert row == [choices[scores[:allowed].argmax()] for scores, allowed in zip(logits, [1, 5, 2], strict=True)]


@torch.no_grad()
def test_qwen3_vl(tmp_path):
    theirs, (vlm, tokenizer) = write_qwen(tmp_path, 4), vlm_of(tmp_path)
    images, config, template = pictures(2, 64), theirs.config, vlm.config.template
    picture = [config.vision_start_token_id, *[config.image_token_id] * 4, config.vision_end_token_id]
    ids = [*template.first, *picture * 2, *(words := tokenizer.encode("where is it").ids), *template.after_prompt]
    patches = cut_patches(images, 16, 2).view(-1, 1, 16, 16, 3).expand(-1, 2, -1, -1, -1).permute(0, 4, 1, 2, 3)
    inputs = {"pixel_values": patches.flatten(1) / 127.5 - 1, "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    compare(
        vlm,
        theirs,
        images,
        words,
        ids,
        inputs | {"mm_token_type_ids": (torch.tensor([ids]) == config.image_token_id).long()},
    )


@torch.no_grad()
def test_smolvlm2_with_its_real_weights():
    folder = hub_model(SMOL)
    (vlm, tokenizer), images, question = vlm_of(folder), pictures(1, 128), "What colours are there?"
    picture = f"<fake_token_around_image><global-img>{'<image>' * 4}<fake_token_around_image>"
    ids = AutoTokenizer.from_pretrained(folder)(
        f"<|im_start|>User:{picture}{question}<end_of_utterance>\nAssistant:"
    ).input_ids
    theirs, pixels = (
        AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32),
        images.permute(0, 3, 1, 2),
    )
    compare(vlm, theirs, images, tokenizer.encode(question).ids, ids, {"pixel_values": pixels[None] / 127.5 - 1})
