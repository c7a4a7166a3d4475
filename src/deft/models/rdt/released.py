"""RDT as its authors store it. Its encoders are not inside: they come from the Hub, or from subfolders."""

import functools
from pathlib import Path

from torch import Tensor

from deft.errors import require
from deft.files import locate, read_json, reading
from deft.models.rdt.diffusion import SCHEDULE
from deft.models.rdt.family import BACKGROUND, RDT
from deft.models.rdt.network import RDTConfig
from deft.models.rdt.slots import SLOTS
from deft.models.stored import Stored
from deft.nn import hub
from deft.nn.tokens import fit_tokenizer
from deft.nn.weights import TensorFiles
from deft.robot.images import SquareRule

T5, SIGLIP = "google/t5-v1_1-xxl", "google/siglip-so400m-patch14-384"
SEQUENCE, FEED = hub.leaves(up="0", down="2"), hub.leaves(up="fc1", down="fc2")
LAYER: hub.Table = [
    *hub.leaves(qkv="attn.qkv", out="attn.proj", q_norm="attn.q_norm.weight", k_norm="attn.k_norm.weight"),
    *hub.leaves(cross_q="cross_attn.q", cross_out="cross_attn.proj", cross_norm="cross_attn.q_norm.weight"),
    (r"mlp\.", "ffn.", FEED),
]
NAMES: hub.Table = [
    *hub.leaves(positions="model.x_pos_embed", slots="state_adaptor", norm="model.final_layer.norm_final"),
    *hub.leaves(language_positions="model.lang_cond_pos_embed", picture_positions="model.img_cond_pos_embed"),
    (r"language\.", "lang_adaptor.", SEQUENCE),
    (r"pictures\.", "img_adaptor.", SEQUENCE),
    (r"step\.", "model.t_embedder.mlp.", SEQUENCE),
    (r"frequency\.", "model.freq_embedder.mlp.", SEQUENCE),
    (r"head\.", "model.final_layer.ffn_final.", FEED),
    (r"keys\.(\d+)\.", r"model.blocks.\1.cross_attn.", hub.leaves(k_norm="k_norm.weight")),
    (r"layers\.(\d+)\.", r"model.blocks.\1.", LAYER),
]


class StoredRDT(Stored):
    family = RDT

    def __init__(self, folder: Path, settings: hub.Json) -> None:
        is_pickled = not (folder / "model.safetensors").exists()
        self.folder, self._settings, self.files = folder, settings, TensorFiles(folder, not is_pickled)
        self.tokenizer = fit_tokenizer([], 256)  # only to hold instructions to the limits; T5 has its own
        if is_pickled:
            self.files.add_pickled(folder / "pytorch_model.bin")

    def config(self, robot: str | None) -> RDTConfig:
        settings, text = self._settings, self.folder / "text_encoder"
        with reading(f"the config of {self.folder}"):
            hub.expect(settings, action_dim=SLOTS, state_token_dim=SLOTS, state_adaptor="mlp3x_gelu")
            hub.expect(settings, lang_adaptor="mlp2x_gelu", img_adaptor="mlp2x_gelu")
            hub.expect(settings["noise_scheduler"], **SCHEDULE)
            vision = read_json(self._encoder / "config.json")
            vision = vision.get("vision_config", vision)
            tower, (frames, cameras, patches) = (
                hub.siglip_tower(vision, 1, "normed"),
                settings["img_pos_embed_config"][0][1],
            )
            fits = (tower.width, tower.position_grid**2) == (settings["img_token_dim"], abs(patches))
            require(fits, f"{self.folder} was trained with another image encoder than {self._encoder}.")
            return RDTConfig(
                tower,
                SquareRule(vision["image_size"], BACKGROUND, "cubic"),
                width=settings["rdt"]["hidden_size"],
                depth=settings["rdt"]["depth"],
                heads=settings["rdt"]["num_heads"],
                horizon=settings["pred_horizon"],
                frames=frames,
                cameras=cameras,
                text_encoder=str(text.resolve()) if text.is_dir() else T5,
                text_width=settings["lang_token_dim"],
                text_length=settings["max_lang_cond_len"],
                steps=settings["noise_scheduler"]["num_inference_timesteps"],
            )

    def read(self, name: str, robot: str | None) -> Tensor:
        if name.startswith("backbone.tower."):
            parts = hub.translate(name, [(r"backbone\.tower\.", hub.siglip_prefix(self._encoder_files), hub.SIGLIP)])
            return hub.to_ours(name, list(map(self._encoder_files.read, parts)), None)
        tensor = self.files.read(hub.translate(name.removeprefix("denoiser."), NAMES)[0])
        return tensor[0] if name.endswith("positions") else tensor

    def require_all_used(self) -> None:
        super().require_all_used()
        self._encoder_files.require_all_used(but=r"^(text_model|logit_)|(^|\.)head\.")

    @functools.cached_property
    def _encoder(self) -> Path:
        beside = self.folder / "vision_encoder"
        return beside if beside.is_dir() else locate(SIGLIP, "model", ("config.json", "model.safetensors"))

    @functools.cached_property
    def _encoder_files(self) -> TensorFiles:
        return TensorFiles(self._encoder)
