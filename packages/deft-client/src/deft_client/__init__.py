"""Run a robot from a Deft server, without PyTorch."""

from deft_client.controller import Controller
from deft_client.link import ServerError

__all__ = ["Controller", "ServerError"]
