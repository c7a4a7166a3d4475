"""Image and video models from diffusers. Their safety checks stay on, and a clip that one blocks is rejected."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import cv2
import numpy as np
import torch
from PIL import Image

from deft.assist.local import load_pretrained
from deft.data.dataset import Episode
from deft.errors import BadClip, require
from deft.extras import import_extra

WINDOW = 81  # frames, for Wan
COSMOS_WINDOW = 93
AREA = 480 * 832
CANNY = 100, 200
TRANSFER = "nvidia/Cosmos-Transfer2.5-2B"
REVISIONS = {TRANSFER: "diffusers/general", "nvidia/Cosmos-Predict2.5-2B": "diffusers/base/post-trained"}
LOOKS = {
    "The table is {}.": ("oak", "white plastic", "brushed steel", "dark slate", "covered in cloth"),
    "The room is {}.": ("a kitchen", "a workshop", "an office", "a laboratory"),
    "It is lit by {}.": ("daylight", "warm lamplight", "cool fluorescent light", "dim evening light"),
}
OTHER_THINGS = "The things on the table become other things of the same size."


class Diffuser:
    kinds: ClassVar[tuple[str, ...]]

    def __init__(self, name: str, steps: int) -> None:
        """`name` is a folder or a Hub id."""
        device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
        library, options = import_extra("diffusers", "synth"), {"dtype": dtype, "use_safetensors": True}
        if name == TRANSFER:
            edges = load_pretrained(library.AutoModel, name, revision="diffusers/controlnet/general/edge", **options)
            options["controlnet"] = edges
        self._pipeline = load_pretrained(library.DiffusionPipeline, name, revision=REVISIONS.get(name), **options)
        self.name, self._steps, self._kind = name, steps, type(self._pipeline).__name__
        require(self._kind in self.kinds, f"{name} is a {self._kind}, and should be one of: {', '.join(self.kinds)}.")
        if self._kind.startswith("Wan"):
            self._pipeline.vae.float()  # as its authors advise
        if self._kind.startswith("Cosmos"):  # which would crash on a blocked video, or return a black one
            for check in ("check_text_safety", "check_video_safety"):
                guard = self._pipeline.safety_checker
                setattr(guard, check, functools.partial(_unless_blocked, getattr(guard, check)))
        self._pipeline.to(device).set_progress_bar_config(disable=True)

    def _make(self, prompt: str, like: np.ndarray, random: np.random.Generator, **inputs: Any) -> np.ndarray:
        """uint8 [h, w, 3] or [T, h, w, 3], in the model's size for pictures `like` that one."""
        width, height = _size(like)
        generator = torch.Generator().manual_seed(int(random.integers(2**63)))
        common = {"width": width, "height": height, "num_inference_steps": self._steps, "output_type": "np"}
        made = self._pipeline(prompt=prompt, generator=generator, return_dict=False, **common, **inputs)[0][0]
        if not np.isfinite(made).all():
            raise BadClip(f"{self.name} gave pictures that are not finite.")
        return np.rint(255 * made).astype(np.uint8)


class Editor(Diffuser):
    kinds = "Flux2Pipeline", "FluxControlImg2ImgPipeline"

    def edit(self, picture: np.ndarray, random: np.random.Generator, other_things: bool = False) -> np.ndarray:
        """Another table, room and light, under the picture's edges. With `other_things`, it needs a new instruction."""
        prompt = f"The same robot in the same pose. {_look(random)}" + f" {OTHER_THINGS}" * other_things
        image, edges = map(Image.fromarray, (_enlarged(picture), _edges(picture)))
        is_flux2 = self._kind == "Flux2Pipeline"  # which has no input for edges
        inputs = {"image": [image, edges]} if is_flux2 else {"image": image, "control_image": edges}
        return _shrunk(self._make(prompt, picture, random, **inputs), picture)


class Animator(Diffuser):
    kinds = "Cosmos2VideoToWorldPipeline", "Cosmos2_5_PredictBasePipeline", "WanImageToVideoPipeline"

    def animate(self, picture: np.ndarray, instruction: str, random: np.random.Generator) -> list[np.ndarray]:
        count, first = COSMOS_WINDOW if self._kind.startswith("Cosmos") else WINDOW, Image.fromarray(_enlarged(picture))
        made = self._make(instruction, picture, random, image=first, num_frames=count)
        return [_shrunk(frame, picture) for frame in made]


class VideoRestyler(Diffuser):
    kinds = "Cosmos2_5_TransferPipeline", "WanVACEPipeline"

    def restyle(self, episode: Episode, camera: str, seed: list[int]) -> Iterator[np.ndarray]:
        """Redrawn under each frame's edges. A window begins with the end of the one before, to keep the look."""
        random, frames, last = np.random.default_rng(seed), episode.frames(camera), list[np.ndarray]()
        prompt = f"A robot at a table. {_look(random)} Its task: {episode.instructions[0]}"
        is_wan = self._kind.startswith("Wan")  # Cosmos joins its windows by itself
        while window := list(itertools.islice(frames, WINDOW - len(last) if is_wan else None)):
            edges = list(map(_edges, window))
            inputs = _for_wan(last, edges) if is_wan else _for_cosmos(edges)
            made = self._make(prompt, window[0], random, **inputs)[len(last) : len(last) + len(window)]
            last = [made[-1]]
            yield from (_shrunk(frame, window[0]) for frame in made)


def _for_wan(last: list[np.ndarray], edges: list[np.ndarray]) -> dict[str, Any]:
    given = last + edges + edges[-1:] * ((1 - len(last) - len(edges)) % 4)  # the model takes 4 n + 1
    masks = [Image.new("L", edges[0].shape[1::-1], 255 * (i >= len(last))) for i in range(len(given))]
    return {"video": list(map(Image.fromarray, given)), "mask": masks, "num_frames": len(given)}


def _for_cosmos(edges: Sequence[np.ndarray]) -> dict[str, Any]:
    return {"controls": list(map(Image.fromarray, edges)), "num_frames_per_chunk": COSMOS_WINDOW}


def _unless_blocked(check: Callable[[Any], Any], content: Any) -> Any:
    if (found := check(content)) is None or found is False:
        raise BadClip("Cosmos Guardrail blocked it.")
    return found


def _look(random: np.random.Generator) -> str:
    return " ".join(sentence.format(random.choice(choices)) for sentence, choices in LOOKS.items())


def _size(picture: np.ndarray) -> list[int]:
    shape = np.array(picture.shape[1::-1])
    return (np.rint(shape * (AREA / shape.prod()) ** 0.5 / 16).astype(int) * 16).tolist()


def _enlarged(picture: np.ndarray) -> np.ndarray:
    return cv2.resize(picture, _size(picture))


def _edges(picture: np.ndarray) -> np.ndarray:
    return cv2.Canny(_enlarged(picture), *CANNY)[..., None].repeat(3, 2)


def _shrunk(picture: np.ndarray, like: np.ndarray) -> np.ndarray:
    return cv2.resize(picture, like.shape[1::-1], interpolation=cv2.INTER_AREA)
