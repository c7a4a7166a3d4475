"""diffusers' own pipeline classes around tiny random components, saved as the Hub would hold them."""

import diffusers
import torch
import transformers

from tests.factories import edit_json, write_tokenizer

T5 = {"vocab_size": 64, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
TEXT = {"vocab_size": 64, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
SMALL = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 1}
COSMOS = {"num_attention_heads": 2, "attention_head_dim": 16, "text_embed_dim": 8, "adaln_lora_dim": 4}
COSMOS |= {"max_size": (4, 32, 32), "extra_pos_embed_type": None}
VAE = {"block_out_channels": (4,) * 4, "layers_per_block": 1, "norm_num_groups": 1, "latent_channels": 2}
TEMPLATE = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"


class Guard(torch.nn.Module):
    """Stands in for Cosmos Guardrail, whose weights are gated."""

    blocks = None
    device, dtype = torch.device("cpu"), torch.float32

    def check_text_safety(self, text):
        return self.blocks != "text"

    def check_video_safety(self, frames):
        return None if self.blocks == "video" else frames


def write_pipeline(folder, kind):
    torch.manual_seed(0)
    folder.mkdir()
    options = {"pad_token": "<pad>", "model_max_length": 16, "chat_template": TEMPLATE}
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=write_tokenizer(folder, 64), **options)
    parts = {"tokenizer": words, "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}
    parts["vae"] = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    parts |= next(make for prefix, make in MAKERS.items() if kind.startswith(prefix))(kind, words)
    pipeline = getattr(diffusers, kind)(**parts)
    if "safety_checker" in parts:
        pipeline.register_modules(safety_checker=None)
    pipeline.save_pretrained(folder)
    edit_json(folder / "model_index.json", lambda content: content.pop("_name_or_path", None))
    return str(folder)


def wan(kind, words):
    sizes = SMALL | {"text_dim": 8, "ffn_dim": 8}
    return {
        "text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(**T5)),
        "transformer": diffusers.WanVACETransformer3DModel(**sizes, vace_layers=[0])
        if "VACE" in kind
        else diffusers.WanTransformer3DModel(**sizes, in_channels=36),
    }


def cosmos(kind, words):
    every = 1 if "Transfer" in kind else None
    transformer = diffusers.CosmosTransformer3DModel(17, **COSMOS, num_layers=1, controlnet_block_every_n=every)
    parts = {"transformer": transformer, "safety_checker": Guard()}
    if "2_5" not in kind:
        return parts | {"text_encoder": transformers.T5EncoderModel(transformers.T5Config(**T5))}
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2]}
    text = TEXT | {"num_hidden_layers": 1, "num_key_value_heads": 1, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 8}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    parts["text_encoder"] = transformers.Qwen2_5_VLForConditionalGeneration(config)
    parts["scheduler"] = diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction")
    return parts | ({"controlnet": diffusers.CosmosControlNetModel(1, model_channels=32, **COSMOS)} if every else {})


def flux2(kind, words):
    text = TEXT | {"num_hidden_layers": 30, "num_key_value_heads": 1, "head_dim": 8, "model_type": "mistral"}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision)
    sizes = {"num_single_layers": 1, "joint_attention_dim": 24, "axes_dims_rope": (4, 4, 2, 2), "in_channels": 8}
    return {
        "text_encoder": transformers.Mistral3ForConditionalGeneration(config),
        "vae": diffusers.AutoencoderKLFlux2(**VAE),
        "transformer": diffusers.Flux2Transformer2DModel(**SMALL, **sizes),
    }


def flux(kind, words):
    sizes = {"num_single_layers": 1, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 4)}
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return {
        "text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**TEXT, num_hidden_layers=1)),
        "text_encoder_2": transformers.T5EncoderModel(transformers.T5Config(**T5)),
        "tokenizer_2": words,
        "vae": diffusers.AutoencoderKL(**VAE, **blocks, shift_factor=0.0),
        "transformer": diffusers.FluxTransformer2DModel(**SMALL, **sizes, in_channels=16, out_channels=8),
    }


MAKERS = {"Wan": wan, "Cosmos": cosmos, "Flux2": flux2, "Flux": flux}
