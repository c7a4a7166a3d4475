"""A LeRobot policy that is a Deft server. LeRobot dictates the names of these modules and classes."""

from lerobot_policy_deft.configuration_deft import DeftConfig

__all__ = ["DeftConfig"]
