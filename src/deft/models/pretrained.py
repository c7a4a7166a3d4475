"""A pretrained Qwen3-VL, SmolVLM or PaliGemma, as the backbone of a new policy."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor

from deft.files import read_json, reading
from deft.models.family import Family
from deft.models.stored import Stored
from deft.nn import hub
from deft.nn.tokens import read_tokenizer
from deft.nn.vlm import Template, VLMConfig
from deft.nn.weights import TensorFiles

KINDS = ("qwen3_vl", "smolvlm", "paligemma")


class StoredVLM(Stored):
    provides = r"backbone\.(tower|decoder|words|head)"

    def __init__(
        self, folder: Path, hub_id: str | None, family: Family[Any], build: Callable[[VLMConfig], Any]
    ) -> None:
        """`build` makes the policy's config."""
        self.folder, self.files, settings = folder, TensorFiles(folder), read_json(folder / "config.json")
        self.tokenizer, special = read_tokenizer(folder / "tokenizer.json")
        self.family, self._names = family, _names(settings["model_type"], self.files)
        self.vlm = hub_id if settings["model_type"] == "qwen3_vl" else None
        with reading(f"the config of {folder}"):
            hub.require_unit_pixels(read_json(folder / "preprocessor_config.json"), folder)
            self._whole = _describe(settings, self.tokenizer, special, "lm_head.weight" not in self.files)
            self._config = build(self._whole)
        kept = getattr(self._config, "vlm", self._config).decoder.depth
        upper = "|".join(map(str, range(kept, self._whole.decoder.depth)))
        self.unused = rf"lm_head|_model\.layers\.({upper})\."

    def config(self, robot: str | None) -> Any:
        return self._config

    def read(self, name: str, robot: str | None) -> Tensor:
        return hub.read_backbone(self.files, name, self._names, self._whole)


def _names(kind: str, files: TensorFiles) -> hub.Table:
    if kind == "paligemma":
        return hub.backbone("", hub.paligemma_tower(files), "language_model.model.", "language_model.lm_head.weight")
    if kind == "qwen3_vl":
        return hub.backbone("model.visual.", hub.QWEN_TOWER, "model.language_model.", "lm_head.weight")
    return hub.backbone("model.", hub.SMOL_TOWER, "model.text_model.", "lm_head.weight")


def _describe(settings: hub.Json, tokenizer: Tokenizer, special: dict[str, int], is_tied: bool) -> VLMConfig:
    def ids(*parts: str) -> tuple[int, ...]:
        return tuple(i for part in parts for i in ([special[part]] if part in special else tokenizer.encode(part).ids))

    kind, vision, text = (settings[key] for key in ("model_type", "vision_config", "text_config"))
    decoder, size = hub.text_decoder(text, text["num_hidden_layers"], kind), text["vocab_size"]
    if kind == "paligemma":
        template = Template(before_prompt=ids("<bos>"), after_prompt=ids("\n"), end=special["<eos>"], lead="")
        return hub.paligemma(hub.siglip_tower(vision, 1, "paligemma"), decoder, size, template)
    if kind == "qwen3_vl":
        closing = ids("<|im_end|>", "\n", "<|im_start|>", "assistant\n")
        markers = ids("<|im_start|>", "user\n"), ids("<|vision_start|>"), ids("<|vision_end|>")
        template, tower = Template(*markers, (), closing, special["<|im_end|>"], ""), hub.qwen_tower(vision)
    else:
        around, closing = ids("<fake_token_around_image>"), ids("<end_of_utterance>", "\nAssistant:")
        markers = ids("<|im_start|>", "User:"), around + ids("<global-img>"), around
        template = Template(*markers, (), closing, special["<end_of_utterance>"])
        tower = hub.siglip_tower(vision, settings["scale_factor"])
    return VLMConfig(tower, decoder, size, template, tied=is_tied)
