"""A robot's frames from a ROS 2 bag. Only standard messages are read, so a bag's own definitions never become code."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from deft.errors import DeftError, require, require_choice
from deft.extras import import_extra
from deft.files import reading
from deft.navigation.frames import Frame
from deft.navigation.odometry import LidarOdometry
from deft.navigation.settings import BagSettings
from deft.robot.depth import in_metres

IMAGE, JPEG = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
PIXELS = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4", "rgb8": "u1", "bgr8": "u1", "rgba8": "u1", "bgra8": "u1"}
TOGETHER, GAP = 0.1, 1.0  # seconds: between a picture and its depth, and between two poses


class Bag:
    def __init__(self, path: Path, settings: BagSettings) -> None:
        self.path, self._settings, stores = path, settings, import_extra("rosbags.typesys", "navigation")
        self._types, self._rosbag = (
            stores.get_typestore(stores.Stores.ROS2_JAZZY),
            import_extra("rosbags.rosbag2", "navigation"),
        )
        self._errors = self._rosbag.ReaderError, import_extra("rosbags.serde", "navigation").SerdeError, cv2.error
        with reading(path, *self._errors), self._rosbag.Reader(path) as reader:
            self._topics = {each.topic: each.msgtype for each in reader.connections if each.msgcount}
        self._odometry = self._topic("odometry", ["nav_msgs/msg/Odometry"])
        self._depth = self._topic("depth", [IMAGE], lambda topic: "depth" in topic.lower())
        self._colour = self._topic("colour", [IMAGE, JPEG], lambda t: "depth" not in t.lower() and t != self._depth)
        require(self._depth and self._colour, f"{path} needs depth and colour. Its topics: {', '.join(self._topics)}.")

    def first_scan(self) -> np.ndarray:  # -> [n, 3] in the odometry's frame
        """The first at which the robot's pose is known."""
        for stamp, message in self._messages(self._lidar):
            if (pose := self._pose(stamp, message.header.frame_id)) is not None:
                return _points(message) @ pose[:3, :3].T + pose[:3, 3]
        raise DeftError(f"No scan of {self.path} is from a time that it has poses for.")

    def frames(self) -> Iterator[Frame]:
        """In the odometry's frame, lowered to the floor."""
        last, colours = -np.inf, itertools.pairwise(itertools.chain(self._messages(self._colour), [(np.inf, None)]))
        pair = next(colours)
        for stamp, message in self._messages(self._depth):
            if stamp - last < self._settings.every or (pose := self._pose(stamp, message.header.frame_id)) is None:
                continue
            while pair[1][0] < stamp:
                pair = next(colours)
            taken, colour = min(pair, key=lambda each: abs(each[0] - stamp))
            if abs(taken - stamp) <= TOGETHER:
                with reading(self.path, *self._errors):
                    raw, picture, last = _image(message), _image(colour), stamp
                    depth = in_metres(raw[..., 0], "m" if raw.dtype.kind == "f" else "mm", str(self._depth))
                yield Frame(picture, depth, self._intrinsics(message.header.frame_id), pose)
        require(
            last > -np.inf, f"The depth, colour and poses of {self.path} are never from one time. Check their clocks."
        )

    @functools.cached_property
    def _lidar(self) -> str:
        topic = self._topic("lidar", ["sensor_msgs/msg/PointCloud2"])
        require(
            topic, f"{self.path} has no PointCloud2, which is needed without odometry, and to align several robots."
        )
        return topic or ""

    @functools.cached_property
    def _track(self) -> tuple[str, np.ndarray, np.ndarray]:
        """The frame that is followed, with its times [T] and poses [T, 4, 4]."""
        poses, lidar, name = {}, LidarOdometry(), ""
        for stamp, message in self._messages(self._odometry or self._lidar):
            if self._odometry:
                name, poses[stamp] = (
                    message.child_frame_id,
                    _matrix(message.pose.pose.position, message.pose.pose.orientation),
                )
            else:
                name, poses[stamp] = message.header.frame_id, lidar.locate(_points(message))
        return name, np.array(sorted(poses)), np.array([poses[stamp] for stamp in sorted(poses)])

    @functools.cached_property
    def _mounts(self) -> dict[str, np.ndarray]:
        """Each frame that is fixed to the followed one, to that one."""
        links = [each for _, message in self._messages("/tf_static") for each in message.transforms]
        mounts = {self._track[0]: np.eye(4)}
        for link in links * len(links):
            parent, child = link.header.frame_id, link.child_frame_id
            if (parent in mounts) != (child in mounts):
                step = _matrix(link.transform.translation, link.transform.rotation)
                mounts |= (
                    {child: mounts[parent] @ step}
                    if parent in mounts
                    else {parent: mounts[child] @ np.linalg.inv(step)}
                )
        return mounts

    @functools.cached_property
    def _lenses(self) -> dict[str, np.ndarray]:
        topics = (topic for topic, kind in self._topics.items() if kind == "sensor_msgs/msg/CameraInfo")
        firsts = (next(self._messages(topic))[1] for topic in topics)
        return {info.header.frame_id: info.k.reshape(3, 3) for info in firsts}

    def _intrinsics(self, frame: str) -> np.ndarray:
        require(frame in self._lenses, f"{self.path} has no CameraInfo for the frame {frame!r}.")
        return self._lenses[frame]

    def _pose(self, stamp: float, frame: str) -> np.ndarray | None:
        name, stamps, poses = self._track
        require(frame in self._mounts, f"The /tf_static of {self.path} does not link {frame!r} to {name!r}.")
        i = max(1, int(stamps.searchsorted(stamp)))
        if len(stamps) < 2 or not stamps[0] <= stamp <= stamps[-1] or stamps[i] - stamps[i - 1] > GAP:
            return None
        share, pose = (stamp - stamps[i - 1]) / (stamps[i] - stamps[i - 1]), np.eye(4)
        pose[:3, :3] = Slerp([0, 1], Rotation.from_matrix(poses[i - 1 : i + 1, :3, :3]))(share).as_matrix()
        pose[:3, 3] = [1 - share, share] @ poses[i - 1 : i + 1, :3, 3] + [0, 0, self._settings.height or 0]
        return pose @ self._mounts[frame]

    def _topic(self, role: str, kinds: Sequence[str], is_likely: Callable[[str], bool] = bool) -> str | None:
        if named := getattr(self._settings, role):
            require_choice(f"topic of {self.path}", named, self._topics)
            require(self._topics[named] in kinds, f"{named} is a {self._topics[named]}, not a {kinds[0]}.")
            return named
        likely = [topic for topic, kind in self._topics.items() if kind in kinds and is_likely(topic)]
        require(len(likely) < 2, f"{self.path} has {' and '.join(likely)}. Choose one with --{role}.")
        return next(iter(likely), None)

    def _messages(self, topic: str | None) -> Iterator[tuple[float, Any]]:
        """Each with the time at which it was sensed."""
        with reading(self.path, *self._errors), self._rosbag.Reader(self.path) as reader:
            chosen = [each for each in reader.connections if each.topic == topic]
            for connection, _, raw in reader.messages(chosen) if chosen else ():
                message = self._types.deserialize_cdr(raw, connection.msgtype)
                stamp = message.header.stamp if hasattr(message, "header") else None
                yield stamp.sec + stamp.nanosec / 1e9 if stamp else 0, message


def _matrix(at: Any, turn: Any) -> np.ndarray:
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_quat([turn.x, turn.y, turn.z, turn.w]).as_matrix(), (at.x, at.y, at.z)
    return pose


def _image(message: Any) -> np.ndarray:  # -> [h, w, 1 or 3]
    if message.__msgtype__ == JPEG:
        return np.asarray(cv2.imdecode(message.data, cv2.IMREAD_COLOR_RGB))
    require_choice("image encoding", message.encoding, PIXELS)
    kind = np.dtype("<>"[bool(message.is_bigendian)] + PIXELS[message.encoding])
    channels = len(message.encoding) - 1 if kind.itemsize == 1 else 1
    strides = message.step, channels * kind.itemsize, kind.itemsize  # rows may be padded
    pixels = np.ndarray((message.height, message.width, channels), kind, message.data, 0, strides)
    return pixels[..., 2::-1] if message.encoding.startswith("bgr") else pixels[..., :3]


def _points(message: Any) -> np.ndarray:  # -> [n, 3]
    fields, order = {each.name: each for each in message.fields}, "<>"[message.is_bigendian]
    with reading("a PointCloud2"):
        kinds = {axis: order + {7: "f4", 8: "f8"}[fields[axis].datatype] for axis in "xyz"}
        shape, strides = (message.height, message.width), (message.row_step, message.point_step)
        return np.stack(
            [np.ndarray(shape, kinds[a], message.data, fields[a].offset, strides).ravel() for a in "xyz"], 1
        )
