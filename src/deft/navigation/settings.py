"""How a simulated search is run, and a bag is read. Each setting is also a flag of `deft navigate`."""

from dataclasses import dataclass
from typing import Literal

from deft.errors import require
from deft.settings import SHARE, require_ranges, setting


@dataclass(frozen=True)
class Settings:
    target: str | None = setting(None, "chair, bed, plant, toilet, tv or couch. By default each in turn.")
    robots: int = setting(2, "They start side by side. By default 2.", 1, 9)
    seed: int = setting(0, "Decides the homes.")
    steps: int = setting(500, "The most that a search may take.", 1, 100_001)
    assigner: Literal["cost-utility", "nearest"] = setting("cost-utility", "Who gets which frontier, without --chat.")
    chat: str | None = setting(None, "A vision-language model that assigns frontiers.")
    endpoint: str | None = setting(None, "Ask for --chat at this OpenAI-compatible address, such as http://host/v1.")
    step_seconds: float = setting(0.5, "How long a step takes while that model thinks.", 0, 60)
    detector: str | None = setting(None, "Such as google/owlvit-base-patch32. By default the simulator gives labels.")
    segmenter: str = setting("facebook/sam-vit-base", "The SAM that turns the detector's boxes into masks.")
    miss: float = setting(0.2, "The chance that the simulator's labels miss a target in a picture.", **SHARE)
    false_alarm: float = setting(0.05, "The chance that they take each other thing in it for one.", **SHARE)
    drift: float = setting(
        0.0, "The deviation of odometry at each step, as a share of a stride and of a turn.", **SHARE
    )
    lidar: bool = setting(False, "Take poses from KISS-ICP, and the robots' places at the start from their scans.")
    drop_out: int | None = setting(None, "The step at which the first robot fails, and stays where it is.")
    width: int = setting(640, "Of the cameras' pictures.", 64, 1025)

    def __post_init__(self) -> None:
        require_ranges(self)
        require(self.chat or not self.endpoint, "Name the endpoint's model with --chat.")
        require(self.drop_out is None or self.robots > 1, "--drop-out needs a second robot.")


@dataclass(frozen=True)
class BagSettings:
    height: float | None = setting(
        None, "Of the odometry's origin, or else the lidar, above the floor. By default 0.", 0, 3
    )
    depth: str | None = setting(
        None, "The topic of depth that is aligned to colour. Name a topic if several could be it."
    )
    colour: str | None = setting(None, "The topic of colour.")
    odometry: str | None = setting(None, "The topic of poses. Without one, they come from the lidar.")
    lidar: str | None = setting(None, "The topic of scans.")
    every: float = setting(0.2, "Seconds between the frames that are mapped.")

    def __post_init__(self) -> None:
        require_ranges(self)
