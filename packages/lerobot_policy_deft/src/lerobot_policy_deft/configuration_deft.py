from dataclasses import dataclass

from lerobot.configs.policies import PreTrainedConfig

ONLY_ACTS = "Train with `deft train`. This plug-in only acts."


@PreTrainedConfig.register_subclass("deft")
@dataclass
class DeftConfig(PreTrainedConfig):
    address: str = "ws://127.0.0.1:8000"

    @property
    def observation_delta_indices(self) -> None:
        return None

    action_delta_indices = reward_delta_indices = observation_delta_indices

    def get_optimizer_preset(self) -> None:
        raise TypeError(ONLY_ACTS)

    get_scheduler_preset = get_optimizer_preset

    def validate_features(self) -> None:
        """The server checks every observation."""
