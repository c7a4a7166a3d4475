import cv2
import numpy as np
import pytest
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore
from scipy.spatial.transform import Rotation

import deft
from deft.cli import main
from deft.navigation import LidarOdometry, align
from deft.navigation.odometry import planar
from deft.sim.homes.layout import distance
from tests.navigation.flats import flat

STORE = get_typestore(Stores.ROS2_JAZZY)
MOVES = [(0.1, 0.08)] * 12


def make(kind, *fields):
    return STORE.types[kind.replace("/", "_msgs/msg/") if kind[0] != "b" else kind](*fields)


def record(path, home, robot, has_odometry=True, is_plain=True):
    """As a ROS 2 robot would, in its own start's frame."""

    def header(step, frame):
        return make(
            "std/Header", make("builtin_interfaces/msg/Time", 1_700_000_000 + step // 4, step % 4 * 250_000_000), frame
        )

    def parts(pose, kind):
        return make(kind, *pose[:3, 3]), make("geometry/Quaternion", *Rotation.from_matrix(pose[:3, :3]).as_quat())

    def image(step, pixels, encoding, is_big=0):
        rows = np.pad(pixels.reshape(len(pixels), -1).view(np.uint8), ((0, 0), (0, 8)))
        return make(
            "sensor/Image", header(step, "optical"), *pixels.shape[:2], encoding, is_big, rows.shape[1], rows.ravel()
        )

    origin, topics, still = np.linalg.inv(planar(*home.poses[robot])), {}, make("geometry/Vector3", 0.0, 0.0, 0.0)
    with Writer(path, version=9, storage_plugin=StoragePlugin.MCAP) as writer:
        for step, move in enumerate(MOVES):
            (picture, view), pose = home.look(robot, 160), planar(*home.poses[robot])
            scan = np.pad(home.scan(robot), ((0, 0), (0, 1))).astype("<f4")
            fields = [make("sensor/PointField", axis, 4 * i, 7, 1) for i, axis in enumerate("xyz")]
            cloud = 1, len(scan), fields, False, 16, scan.nbytes, scan.view(np.uint8).ravel(), True
            lens = 120, 160, "plumb_bob", np.zeros(5), view.intrinsics.ravel(), np.zeros(9), np.zeros(12), 0, 0
            messages = {
                "/lidar": make("sensor/PointCloud2", header(step, "base"), *cloud),
                "/info": make(
                    "sensor/CameraInfo",
                    header(step, "optical"),
                    *lens,
                    make("sensor/RegionOfInterest", 0, 0, 0, 0, False),
                ),
                "/depth": image(step, (1000 * view.depth).astype("<u2"), "16UC1")
                if is_plain
                else image(step, view.depth.astype(">f4"), "32FC1", 1),
                "/colour": image(step, picture[..., ::-1].copy(), "bgr8")
                if is_plain
                else make(
                    "sensor/CompressedImage",
                    header(step, "optical"),
                    "png",
                    cv2.imencode(".png", picture[..., ::-1])[1],
                ),
            }
            if has_odometry:
                where = make(
                    "geometry/PoseWithCovariance",
                    make("geometry/Pose", *parts(origin @ pose, "geometry/Point")),
                    np.zeros(36),
                )
                speed = make("geometry/TwistWithCovariance", make("geometry/Twist", still, still), np.zeros(36))
                messages["/odom"] = make("nav/Odometry", header(step, "odom"), "base", where, speed)
            if not step:
                mount = make("geometry/Transform", *parts(np.linalg.inv(pose) @ view.extrinsics, "geometry/Vector3"))
                messages["/tf_static"] = make(
                    "tf2/TFMessage", [make("geometry/TransformStamped", header(0, "base"), "optical", mount)]
                )
            for topic, message in messages.items():
                if topic not in topics:
                    topics[topic] = writer.add_connection(topic, message.__msgtype__, typestore=STORE)
                writer.write(topics[topic], step + 1, STORE.serialize_cdr(message, message.__msgtype__))
            home.move(robot, *move)
    return path


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    root = tmp_path_factory.mktemp("bags")
    with flat((1, 0.8, 0.1), (1.2, 2.2, -0.2)) as home:
        return record(root / "a", home, 0), record(root / "b", home, 1, has_odometry=False, is_plain=False), home


def test_lidar_gives_the_way_and_the_other_robots_start():
    with flat((1, 0.8, 0.1), (1.2, 2.2, -0.2)) as home:
        origin, odometry = np.linalg.inv(planar(*home.poses[0])), LidarOdometry()
        np.testing.assert_allclose(align(home.scan(1), home.scan(0)), origin @ planar(*home.poses[1]), atol=0.05)
        for move in MOVES:
            found, truth = odometry.locate(home.scan(0)), origin @ planar(*home.poses[0])
            home.move(0, *move)
        np.testing.assert_allclose(found, truth, atol=0.06)
        with pytest.raises(deft.DeftError, match="side by side"):
            align(0.5 * home.scan(1), home.scan(0))


def test_two_bags_make_one_map_of_the_true_walls(bags, tmp_path):
    first, second, home = bags
    assert main(["navigate", "map", str(next(first.glob("*.mcap"))), str(second), "--out", str(tmp_path / "map")]) == 0
    found = np.load(tmp_path / "map/map.npz")
    points = found["origin"] + (np.argwhere(found["obstacles"])[:, ::-1] + 0.5) * found["cell"]
    start = planar(1, 0.8, 0.1)
    points = points @ start[:2, :2].T + start[:2, 3]
    points = points[np.linalg.norm(points - (1.2, 2.2), axis=1) > 0.3]  # where the second robot waited
    points = points[np.linalg.norm(points - home.poses[0, :2], axis=1) > 0.3]
    gaps = distance(points[:, None], home.layout.solids).min(1)
    assert len(gaps) > 200
    assert np.quantile(gaps, 0.98) < 0.07
    red, _, blue = np.median(found["top_view"][found["explored"] & found["top_view"].any(-1)], 0)
    assert red > blue  # the floor is brown


def test_unusable_bags_are_refused_and_leave_nothing(bags, tmp_path):
    whole = next(bags[0].glob("*.mcap")).read_bytes()
    (tmp_path / "cut.mcap").write_bytes(whole[: len(whole) // 2])
    for path, options, message in (
        (tmp_path / "cut.mcap", {}, "cut.mcap"),
        (tmp_path / "none", {}, "none"),
        (bags[0], {"depth": "/d"}, "/depth"),
        (bags[0], {"depth": "/lidar"}, "PointCloud2"),
        (bags[0], {"height": 2}, "above the floor"),
    ):
        with pytest.raises(deft.DeftError, match=message):
            deft.map_bags([path], tmp_path / "map", **options)
    assert not (tmp_path / "map").exists()
