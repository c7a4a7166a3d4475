"""How a model is trained. A recipe is a TOML file of these settings, and each is also a flag of `deft train`."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from deft.errors import require, require_choice
from deft.files import parse, read_toml
from deft.settings import POSITIVE, SHARE, UP_TO_ONE, require_ranges, setting

RECIPES = ("small", "finetune", "lora", "midtrain", "pretrain", "pi05-pretrain", "pi05-posttrain", "rdt", "3d")
MAY_CHANGE = ("micro_batch", "activation_checkpointing", "cache_gb", "log")  # when a run resumes
MODEL_SETTINGS = (  # each family takes some of these
    *("modules", "horizon", "picture_side", "frames", "trained_delay", "physics_weight", "flow_weight", "insulate"),
    *("action_tokens", "head", "norm", "state_dropout", "memory_dropout", "physics_dropout", "condition_dropout"),
    *("view_side", "workspace", "scene_shift", "scene_turn", "without", "thing", "detector", "segmenter"),
)


@dataclass(frozen=True)
class Recipe:
    steps: int = setting(10_000, "How many steps to train.", **POSITIVE)
    minutes: float | None = setting(None, "How long to train, in place of steps.", **POSITIVE)
    seed: int = setting(0, "Decides the first weights, the order of samples and the held-out episodes.")
    batch_size: int = setting(32, "Samples a step, over all devices.", **POSITIVE)
    micro_batch: int = setting(8, "The most samples that a device takes at once; the rest accumulate.", **POSITIVE)
    draws: int = setting(1, "Noise draws that share one pass of the backbone.", **POSITIVE)

    optimizer: Literal["adamw", "muon"] = setting("adamw", "Muon leaves what is not a hidden matrix to AdamW.")
    learning_rate: float = setting(1e-4, "At its peak.", **POSITIVE)
    schedule: Literal["cosine", "constant", "trapezoid"] = setting("cosine", "What follows the warm-up.")
    warm_up: float = setting(0.05, "The share of the run over which the rate rises.", **SHARE)
    weight_decay: float = setting(1e-5, "Decoupled, as in AdamW.")
    ema: float = setting(0.0, "Save a moving average of the weights with this decay, such as 0.999.", **SHARE)
    precision: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Of the arithmetic. Trained weights are float32."
    )
    activation_checkpointing: bool = setting(False, "Recompute each block in the backward pass, to save memory.")

    modules: tuple[str, ...] = setting(
        (), "To add to the model. RLDX: motion, memory, physics. pi: fast, subtasks, boxes. RT-2: subtasks, state."
    )
    horizon: int | None = setting(None, "Actions in a chunk, if not the model's own number.", **POSITIVE)
    picture_side: int | None = setting(None, "Shrink pictures to the area of a square of this side.", **POSITIVE)
    frames: int | None = setting(None, "Frames that the model sees, if not its own number.", **POSITIVE)
    physics_weight: float | None = setting(None, "Of the loss on the physical signal's future; 0 predicts none.")
    trained_delay: int | None = setting(None, "Train Real-Time Chunking for delays up to this.")
    flow_weight: float | None = setting(
        None, "Of pi's flow loss, where 0 leaves out the action expert; or of PPI's point flow."
    )
    insulate: bool = setting(False, "Keep the gradient of pi's action expert out of the backbone.")
    action_tokens: Literal["rare", "integers"] | None = setting(None, "Which tokens stand for RT-2's bins.")
    head: Literal["serial", "tokens", "l1"] | None = setting(
        None, "RT-2's decoding: serial, or OpenVLA-OFT's two parallel kinds."
    )
    norm: Literal["variance", "rms"] | None = setting(None, "RDT's norm: that of timm 1.0.3, or a true RMS norm.")
    workspace: tuple[float, ...] = setting(
        (), "A 3D policy's least x, y and z, then the most, in metres. By default 6 cm around all targets."
    )
    view_side: int | None = setting(None, "Of BridgeVLA's rendered views, in pixels.", **POSITIVE)
    without: tuple[Literal["keyposes", "flow"], ...] = setting((), "Stages to leave out of PPI.")
    thing: str | None = setting(None, "What the hands move, in words that PPI's detector can find it by.")
    detector: str | None = setting(None, "PPI's: an OWL-ViT, an OWLv2 or a Grounding DINO.")
    segmenter: str | None = setting(None, "PPI's SAM.")
    tuned_layers: int = setting(
        -1, "Of a trained backbone, tune only this many top decoder layers; -1 for all of it.", -1
    )
    lora_rank: int = setting(0, "Tune the decoder and the action model through adapters of this rank.")
    lora_alpha: float = setting(32.0, "Adapters are scaled by this over their rank.", **POSITIVE)
    new_only: float = setting(
        0.05, "The share of the run in which only weights added to a trained model learn.", **SHARE
    )
    state_dropout: float | None = setting(None, "How often the state is hidden.", **SHARE)
    memory_dropout: float | None = setting(None, "How often memory is hidden.", **SHARE)
    physics_dropout: float | None = setting(None, "How often the physical signal's history is hidden.", **SHARE)
    condition_dropout: float | None = setting(None, "How often each of RDT's conditions is hidden.", **SHARE)
    general_share: float = setting(0.0, "The share of samples that train a start for robots yet to come.", **SHARE)

    weights: tuple[float, ...] = setting((), "One for each dataset. By default its frames to the power 0.43.")
    questions: str | None = setting(
        None, "A JSON Lines file of pictures, questions and answers, to learn beside the robot."
    )
    detections: str | None = setting(None, "For BridgeVLA, in place of questions: a COCO file of boxes.")
    question_share: float = setting(
        0.5, "Their share of all samples, on top of the batch size. At 1 they are the batch.", **UP_TO_ONE
    )
    holdout: float = setting(0.1, "The share of episodes kept back to score the policy.", **SHARE)
    trim_idle: bool = setting(True, "Skip the pause before an episode's first motion.")
    skip_bad: bool = setting(False, "Go on without the episodes in which the data check finds errors.")
    cache_gb: float = setting(50.0, "The most disk for resized frames. Larger data is decoded as it is used.")

    shift: float = setting(0.03, "The most that a picture moves, as a share of its shorter side.", **SHARE)
    rotation: float = setting(0.0, "The most that a picture turns, in degrees.")
    scene_shift: float | None = setting(
        None, "The most that BridgeVLA's cloud moves, as a share of the workspace.", **SHARE
    )
    scene_turn: float | None = setting(None, "The most that it turns, in degrees.")
    brightness: float = setting(0.0, "The most that it changes, as a share.", **SHARE)
    contrast: float = setting(0.0, "The most that it changes, as a share.", **SHARE)
    saturation: float = setting(0.0, "The most that it changes, as a share.", **SHARE)
    hue: float = setting(0.0, "The most that it changes, as a share of a turn.", **SHARE)
    state_noise: float = setting(0.0, "The deviation of noise on the scaled state.")
    paraphrases: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Other wordings of an instruction, each used as often as the recorded one."""

    log: tuple[Literal["tensorboard", "wandb"], ...] = setting((), "Where else to send the curves.")

    def __post_init__(self) -> None:
        require_ranges(self)
        require(self.questions or self.detections or self.question_share < 1, "A question_share of 1 needs questions.")
        require(not (self.questions and self.detections), "Give questions or detections, not both.")
        require(all(0 < weight < math.inf for weight in self.weights), f"Weights must be positive, got {self.weights}.")

    def model_settings(self) -> dict[str, Any]:
        """Those that are set."""
        return {
            name: value
            for name in MODEL_SETTINGS
            if (value := getattr(self, name)) not in (None, ()) and value is not False
        }

    def rate(self, done: float) -> float:
        decay = {"constant": 1, "cosine": (1 + math.cos(math.pi * done)) / 2, "trapezoid": min(1, 2 * (1 - done))}
        return self.learning_rate * min(1, (done + 1e-3) / max(self.warm_up, 1e-3)) * decay[self.schedule]


def ask(recipe: str | Path | None, overrides: dict[str, Any]) -> dict[str, Any]:
    """The settings that a user chose: a recipe's, then the overrides that are not None."""
    overrides = {key: value for key, value in overrides.items() if value is not None}
    require(not {"steps", "minutes"} <= set(overrides), "Give steps or minutes, not both.")
    asked = read_recipe(recipe) if recipe else {}
    if "steps" in overrides:
        asked.pop("minutes", None)
    for key in overrides:
        require_choice("setting", key, [spec.name for spec in fields(Recipe)])
    checked = parse(Recipe, {key: value for key, value in (asked | overrides).items() if key != "base"}, "The settings")
    return {key: value if key == "base" else getattr(checked, key) for key, value in (asked | overrides).items()}


def resolve(asked: dict[str, Any], default: str) -> Recipe:
    """What was asked, on top of the recipe that it names as its base, or else of the `default` one."""
    settings = read_recipe(asked.get("base", default), whole=True) | asked
    return parse(Recipe, {key: value for key, value in settings.items() if key != "base"}, "The settings")


def read_recipe(recipe: str | Path, whole: bool = False) -> dict[str, Any]:
    if recipe in RECIPES and not whole:
        return {"base": recipe}
    if recipe not in RECIPES and not Path(recipe).suffix and not Path(recipe).exists():
        require_choice("recipe", recipe, [*RECIPES, "or a TOML file"])
    content = read_toml(Path(__file__).parent / "recipes" / f"{recipe}.toml" if recipe in RECIPES else Path(recipe))
    if "base" in content:
        require_choice(f"base in {recipe}:", content["base"], RECIPES)
    parse(Recipe, {key: value for key, value in content.items() if key != "base"}, recipe)
    return read_recipe(content["base"], whole) | content if whole and "base" in content else content
