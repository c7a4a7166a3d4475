"""How new episodes are made. Each setting is also a flag of `deft synth`."""

from dataclasses import dataclass

from deft.errors import require
from deft.settings import require_ranges, setting

MOST_EPISODES = 100_000


@dataclass(frozen=True)
class Settings:
    episodes: int | None = setting(
        None, "How many clips to make. By default three for each recorded one, or 1000 with --task.", 1, MOST_EPISODES
    )
    seed: int = setting(0, "Decides the scenes.")
    segmenter: str = setting("facebook/sam-vit-base", "The SAM that finds the surfaces to give new textures.")
    restyler: str | None = setting(None, "A video model to restyle with instead: Cosmos Transfer or Wan VACE.")
    animator: str | None = setting(None, "An image-to-video model that makes new motions: Cosmos Predict or Wan.")
    editor: str | None = setting(None, "A FLUX that edits the animator's first frames.")
    steps: int = setting(30, "Of those models' solvers.", 1)
    chat: str | None = setting(
        None, "A vision-language model that judges clips, and writes the animator's instructions."
    )
    endpoint: str | None = setting(None, "Ask for --chat at this OpenAI-compatible address, such as http://host/v1.")
    inverse_model: str = setting("inverse-tiny", "What the inverse dynamics model starts from, as for deft train.")
    inverse_steps: int = setting(2000, "Of training it, in each round.", 1)
    inverse_side: int | None = setting(None, "Of its pictures. By default its own.", 1)
    replays: int = setting(300, "Simulated episodes for each of its rounds. The probe learns from half as many.", 10)
    video_encoder: str | None = setting(None, "A V-JEPA 2 for the probe. By default it sees differences of frames.")

    def __post_init__(self) -> None:
        require_ranges(self)
        require(self.chat or not self.endpoint, "Name the endpoint's model with --chat.")
        require(self.animator or not self.editor, "--editor changes the first frames of an --animator. Name one.")
        require(
            not (self.animator and self.restyler),
            "Give --animator or --restyler. The result of one can feed the other.",
        )
