"""A pretrained Qwen3-VL or SmolVLM as the start of an RLDX: its tower, and the lower half of its decoder."""

from pathlib import Path

from torch import Tensor

from deft.errors import DeftError
from deft.files import read_json, reading
from deft.models.rldx.config import ActionConfig, PromptConfig, RLDXConfig
from deft.models.rldx.stored import Stored
from deft.nn import hub
from deft.nn.tokens import read_tokenizer
from deft.nn.weights import TensorFiles
from deft.robot.images import ImageRule
from deft.robot.scaling import Scaling

KINDS = ("qwen3_vl", "smolvlm")


def _names(tower: str, table: hub.Table, text: str) -> hub.Table:
    words = hub.leaves(backbone__words=text + "embed_tokens.weight")
    return [*words, (r"backbone\.tower\.", tower, table), (r"backbone\.decoder\.", text, hub.DECODER)]


QWEN = _names("model.visual.", hub.QWEN_TOWER, "model.language_model.")
SMOL = _names("model.", hub.SMOL_TOWER, "model.text_model.")


class StoredVLM(Stored):
    def __init__(self, folder: Path, hub_id: str | None = None) -> None:
        self.folder, self.files, settings = folder, TensorFiles(folder), read_json(folder / "config.json")
        self.tokenizer, special = read_tokenizer(folder / "tokenizer.json")
        self._is_qwen = settings["model_type"] == "qwen3_vl"
        self.vlm = hub_id if self._is_qwen else None
        with reading(f"the config of {folder}"):
            hub.require_unit_pixels(read_json(folder / "preprocessor_config.json"), folder)
            self._config = _qwen(settings, special) if self._is_qwen else _smol(settings, special)
        upper = "|".join(map(str, range(self._config.decoder.depth, settings["text_config"]["num_hidden_layers"])))
        self.unused = rf"lm_head|_model\.layers\.({upper})\."

    def config(self, robot: str | None) -> RLDXConfig:
        return self._config

    def scaling(self, robot: str) -> Scaling:
        raise DeftError(f"{self.folder} is a vision-language model, and knows no robot.")

    def read(self, name: str, robot: str | None) -> Tensor:
        tower, parts = self._config.tower, hub.translate(name, QWEN if self._is_qwen else SMOL)
        rotated = tower.width // tower.heads * self._is_qwen if ".tower." in name else self._config.decoder.head_width
        return hub.to_ours(name, [self.files.read(part) for part in parts], rotated)


def qwen_prompt(vocabulary: int, special: dict[str, int]) -> PromptConfig:
    turn, image = ("<|im_start|>", "<|im_end|>"), ("<|vision_start|>", "<|vision_end|>")
    return PromptConfig(vocabulary, (special[turn[0]], special[turn[1]]), (special[image[0]], special[image[1]]))


def _qwen(settings: hub.Json, special: dict[str, int]) -> RLDXConfig:
    text, tower = settings["text_config"], hub.qwen_tower(settings["vision_config"])
    decoder = hub.text_decoder(text, max(text["num_hidden_layers"] // 2, 1), is_qwen=True)
    return RLDXConfig(tower, decoder, qwen_prompt(text["vocab_size"], special), action=_action(decoder.width))


def _smol(settings: hub.Json, special: dict[str, int]) -> RLDXConfig:
    """One frame at the size that it was pretrained on, which is as costly as four of Qwen's."""
    text, tower = settings["text_config"], hub.siglip_tower(settings["vision_config"], settings["scale_factor"])
    decoder = hub.text_decoder(text, max(text["num_hidden_layers"] // 2, 1), is_qwen=False)
    turn = special["<|im_start|>"], special["<end_of_utterance>"]
    image = special["<global-img>"], special["<fake_token_around_image>"]
    prompt = PromptConfig(text["vocab_size"], turn, image, header="User: ")
    images = ImageRule((tower.position_grid * tower.patch) ** 2, tower.merge * tower.patch, min_area=0)
    return RLDXConfig(tower, decoder, prompt, images, _action(decoder.width), cognition_tokens=16, frames=1)


def _action(width: int) -> ActionConfig:
    """The released action model for a decoder 4096 wide, and in proportion for others."""
    heads = min(24, max(6, 24 * width // 4096))
    return ActionConfig(heads, output_width=1024 * heads // 24, robot_width=1024 * heads // 24)
