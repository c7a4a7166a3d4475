"""Co-NavGPT2: a team of robots finds an object."""

from typing import TYPE_CHECKING

from deft.extras import lazy_names

if TYPE_CHECKING:
    from deft.navigation.finder import find_masks
    from deft.navigation.frames import Body, Frame, Motion
    from deft.navigation.odometry import LidarOdometry, align
    from deft.navigation.team import Team

__all__ = ["Body", "Frame", "LidarOdometry", "Motion", "Team", "align", "find_masks"]
__getattr__ = lazy_names(
    __name__,
    {
        "finder": ("find_masks",),
        "frames": ("Body", "Frame", "Motion"),
        "odometry": ("LidarOdometry", "align"),
        "team": ("Team",),
    },
)
