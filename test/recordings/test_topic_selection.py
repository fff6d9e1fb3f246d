"""Selection of the odometry and the reference among the pose sources of a bag."""

import numpy as np
import pytest
import user_bags as bags

from nr_positioning.core.errors import Refusal
from nr_positioning.core.se2 import compose_poses, invert_pose
from nr_positioning.core.site import Gnb, Robot, Site
from nr_positioning.core.tf.feedback_detection import DERIVED_MARKER_FRAME
from nr_positioning.recordings import msg
from nr_positioning.recordings.replay_topics import select_replay_topics
from nr_positioning.recordings.rosbag import serialization
from nr_positioning.recordings.rosbag.bag_reader import BagReader
from nr_positioning.recordings.selection import SourceSelection

STAMP_NS = np.array(bags.generate_stamps(40))
SLOW_STAMPS_NS = bags.generate_stamps(41)[::5]
ODOM_IN_MAP = np.array([3, -2, 2.5])


def compute_odometry_poses(stamp_ns):
    return compose_poses(invert_pose(ODOM_IN_MAP), bags.compute_circle_poses(stamp_ns))


def compute_biased_poses(stamp_ns):
    return bags.compute_circle_poses(stamp_ns) + 0.1


def create_biased_entries(topic, frame="map", msgtype=msg.POSE, **options):
    """Return poses that `assert_true_reference` would not accept."""
    return bags.create_pose_entries(topic, frame, msgtype, pose_function=compute_biased_poses, **options)


def create_package_entries(topic, frame="map", pose_function=bags.compute_circle_poses):
    """Return poses with the covariance signature of this package's nodes."""
    return bags.create_pose_entries(
        topic, frame, msg.POSE_WITH_COVARIANCE, pose_function=pose_function, has_package_signature=True
    )


def create_marker_entries(topic):
    """Return the recorder's marker that `topic` is derived from fixes."""
    data = serialization.serialize_string(topic)
    return [bags.BagEntry("/nr_positioning/fed_topic", msg.STRING, bags.START_NS, data)]


def assert_true_reference(recording):
    expected_m = bags.compute_circle_poses(STAMP_NS)[:, :2]
    np.testing.assert_allclose(recording.compute_true_positions(STAMP_NS), expected_m, atol=1e-9)


MOCAP = bags.create_pose_entries("/mocap", "map")
ODOMETRY = bags.create_pose_entries("/odom", "odom", msg.ODOMETRY, pose_function=compute_odometry_poses)
ZERO_ODOMETRY = bags.create_pose_entries("/odom", "odom", msg.ODOMETRY, pose_function=lambda _: np.zeros(3))
ODOMETRY_TF = bags.create_tf_entries("odom", "base_link", compute_odometry_poses)
AMCL_TF = bags.create_tf_entries("map", "odom", lambda _: ODOM_IN_MAP, SLOW_STAMPS_NS) + ODOMETRY_TF


def test_zero_odometry_is_replaced_by_tf(open_bag, caplog):
    recording = open_bag(ZERO_ODOMETRY, AMCL_TF)

    np.testing.assert_allclose(recording.odometry.pose, compute_odometry_poses(STAMP_NS), atol=1e-9)
    assert not caplog.text


def test_zero_odometry_is_used_for_a_stationary_robot(open_bag, caplog):
    recording = open_bag(ZERO_ODOMETRY, bags.create_pose_entries("/mocap", "map", pose_function=lambda _: np.ones(3)))

    assert len(recording.odometry.pose) == 40
    assert not caplog.text


def test_zero_odometry_is_discarded_for_a_moving_robot(open_bag, caplog):
    assert open_bag(ZERO_ODOMETRY, MOCAP).odometry is None
    assert "all zeros" in caplog.text


@pytest.mark.parametrize("msgtype", [msg.POSE, msg.POSE_WITH_COVARIANCE, msg.ODOMETRY])
def test_topics_are_selected_by_type_and_frame(open_bag, msgtype):
    recording = open_bag(
        ODOMETRY,
        bags.create_pose_entries("/r1/pose", "map", msgtype),
        bags.create_pose_entries("/goal_pose", "map"),
        bags.create_pose_entries("/dock", "map", stamps_ns=bags.generate_stamps(1)),
    )

    assert_true_reference(recording)
    np.testing.assert_allclose(recording.odometry.pose, compute_odometry_poses(STAMP_NS), atol=1e-9)


def test_tf_chain_passes_through_a_common_ancestor(open_bag):
    base_in_footprint = np.array([0.2, 0.1, 1.0])
    map_in_earth = np.array([7, 8, -1.0])

    def compute_footprint_poses(stamp_ns):
        return compose_poses(compute_odometry_poses(stamp_ns), invert_pose(base_in_footprint))

    recording = open_bag(
        bags.create_static_tf_entries("earth", "map", map_in_earth),
        bags.create_tf_entries("earth", "r1/odom", lambda _: compose_poses(map_in_earth, ODOM_IN_MAP), SLOW_STAMPS_NS),
        bags.create_tf_entries("r1/odom", "r1/footprint", compute_footprint_poses),
        bags.create_static_tf_entries("r1/footprint", "r1/base_link", base_in_footprint),
    )

    assert_true_reference(recording)
    np.testing.assert_allclose(recording.odometry.pose[:, :2], compute_odometry_poses(STAMP_NS)[:, :2], atol=1e-9)


@pytest.mark.parametrize("source_type", ["topic", "tf"])
def test_gaps_are_not_interpolated(open_bag, source_type):
    stamps_ns = bags.generate_stamps(10) + bags.generate_stamps(10, start_index=30)
    if source_type == "topic":
        entries = bags.create_pose_entries("/mocap", "map", stamps_ns=stamps_ns)
    else:
        entries = bags.create_tf_entries("map", "odom", lambda _: ODOM_IN_MAP, stamps_ns) + ODOMETRY_TF

    true_positions_m = open_bag(entries).compute_true_positions(STAMP_NS)

    assert STAMP_NS[np.isfinite(true_positions_m[:, 0])].tolist() == stamps_ns


def test_ambiguous_reference_must_be_named(open_bag):
    entries = MOCAP + create_biased_entries("/amcl_pose")

    assert_true_reference(open_bag(entries, reference="mocap"))
    with pytest.raises(Refusal, match=r"`reference`.*/amcl_pose.*/mocap"):
        open_bag(entries)
    with pytest.raises(Refusal, match=r"no such poses.*/mocap"):
        open_bag(entries, reference="/typo")


def test_ambiguous_odometry_is_rejected(open_bag):
    with pytest.raises(Refusal, match=r"`odometry`.*/odom.*/wheels"):
        open_bag(ODOMETRY, bags.create_pose_entries("/wheels", "odom", msg.ODOMETRY))


def test_topics_of_other_fleet_robots_are_ignored(open_bag):
    recording = open_bag(
        bags.create_pose_entries("/a/mocap", "map"),
        create_biased_entries("/b/mocap"),
        bags.create_pose_entries("/b/odom", "b/odom", msg.ODOMETRY),
        site=Site(bags.SITE.gnbs, fleet={"agv": Robot(namespace="/a"), "tug": Robot(namespace="b")}),
    )

    assert_true_reference(recording)
    assert recording.odometry is None


REJECTED_REFERENCES = {
    "package_fix_pose": ("/pose", create_package_entries("/pose", "gnb")),
    "package_base_pose": ("/r1/base_pose", create_package_entries("/r1/base_pose")),
    "remapped_package_pose": ("/remapped", create_package_entries("/remapped")),
    "package_ekf": (
        "/fused/odometry",
        create_biased_entries("/fused/odometry", msgtype=msg.ODOMETRY) + create_package_entries("/pose", "gnb"),
    ),
    "marked_topic": ("/ekf", bags.create_pose_entries("/ekf", "map", msg.ODOMETRY) + create_marker_entries("/ekf")),
    "relayed_pose": ("/relay", bags.create_pose_entries("/relay", "map") + create_package_entries("/tracked_pose")),
    "tf_with_marker_frame": ("/tf", AMCL_TF + bags.create_static_tf_entries("odom", DERIVED_MARKER_FRAME)),
    "tf_equal_to_package_pose": ("/tf", AMCL_TF + create_package_entries("/tracked_pose")),
    "zeros": ("/mocap", bags.create_pose_entries("/mocap", "map", pose_function=lambda _: np.zeros(3))),
    "odometry_joined_to_map": ("/odom", ODOMETRY + bags.create_static_tf_entries("map", "odom")),
    "odom_topic_in_world": ("/odom", bags.create_pose_entries("/odom", "world", msg.ODOMETRY)),
    "odometry_without_frame": ("/wheels", bags.create_pose_entries("/wheels", "", msg.ODOMETRY)),
}


@pytest.mark.parametrize(("topic", "entries"), REJECTED_REFERENCES.values(), ids=REJECTED_REFERENCES)
def test_derived_poses_and_raw_odometry_are_never_the_reference(open_bag, topic, entries):
    assert open_bag(entries).reference is None
    with pytest.raises(Refusal, match="cannot be the reference"):
        open_bag(entries, reference=topic)


UNCONFIRMED_REFERENCES = {
    "tf_during_fusion": ("/tf", AMCL_TF + create_package_entries("/base_pose", "map", compute_biased_poses)),
    "marked_tf": ("/tf", AMCL_TF + create_marker_entries("/tf")),
    "ekf_in_another_namespace": (
        "/lidar/fused/odometry",
        bags.create_pose_entries("/lidar/fused/odometry", "map", msg.ODOMETRY)
        + create_package_entries("/pose", "gnb", compute_biased_poses),
    ),
    "ekf_without_package_topics": ("/fused/odometry", bags.create_pose_entries("/fused/odometry", "map", msg.ODOMETRY)),
    "tf_with_only_odometry": ("/tf", bags.create_static_tf_entries("map", "odom", ODOM_IN_MAP) + ODOMETRY_TF),
    "filter_output": ("/odometry/filtered", bags.create_pose_entries("/odometry/filtered", "map", msg.ODOMETRY)),
}


@pytest.mark.parametrize(("topic", "entries"), UNCONFIRMED_REFERENCES.values(), ids=UNCONFIRMED_REFERENCES)
def test_possibly_dependent_reference_must_be_named(open_bag, caplog, topic, entries):
    assert open_bag(entries).reference is None
    assert f"`reference={topic!r}`" in caplog.text
    assert_true_reference(open_bag(entries, reference=topic))


def test_reference_in_another_frame_needs_a_static_transform(open_bag):
    mocap = bags.create_pose_entries("/mocap", "world", pose_function=compute_odometry_poses)

    assert_true_reference(open_bag(mocap, bags.create_static_tf_entries("map", "world", ODOM_IN_MAP)))
    with pytest.raises(Refusal, match=r"frames\.map: world"):
        open_bag(mocap)


@pytest.mark.parametrize("gnb_in_map", [None, (1, 2, 3)], ids=["unknown_gnb_pose", "moved_gnb"])
def test_reference_in_gnb_frame_is_independent_of_gnb_pose(open_bag, gnb_in_map):
    recording = open_bag(
        bags.create_pose_entries("/mocap", "gnb"),
        bags.create_static_tf_entries("map", "gnb"),
        site=Site({"gnb": Gnb(3, pose_in_map=gnb_in_map)}),
    )
    assert_true_reference(recording)


@pytest.mark.parametrize("msgtype", [msg.POSE, msg.POSE_WITH_COVARIANCE])
@pytest.mark.parametrize("topic", ["/tracked_pose", "/base_pose", "/pose"])
def test_topic_name_alone_does_not_mark_a_pose_as_derived(open_bag, topic, msgtype):
    entries = bags.create_pose_entries(topic, "map", msgtype) + AMCL_TF

    assert_true_reference(open_bag(entries, create_package_entries("/nr_pose", "gnb", compute_biased_poses)))
    assert_true_reference(open_bag(entries, reference="/tf"))


def test_tf_is_preferred_to_a_sparse_topic(open_bag):
    sparse_entries = create_biased_entries("/pose", stamps_ns=bags.generate_stamps(40)[::15])
    assert_true_reference(open_bag(sparse_entries, AMCL_TF))


def test_unanchored_odometry_is_the_reference_only_if_named(open_bag):
    lidar = bags.create_pose_entries("/Odometry", "camera_init", msg.ODOMETRY)
    site = Site({"gnb": Gnb(3)})

    for recording in (open_bag(lidar, site=site), open_bag(lidar, ODOMETRY, site=site, odometry="/Odometry")):
        assert recording.reference is None
        assert recording.odometry.frame == "camera_init"
    assert open_bag(lidar, site=site, reference="/Odometry").reference.frame == "camera_init"


@pytest.mark.parametrize("role", ["odometry", "reference"])
def test_named_topic_of_another_type_is_rejected_with_its_type(open_bag, role):
    point = serialization.serialize_point(bags.START_NS, np.ones(3), "map")

    with pytest.raises(Refusal, match=r"its type is geometry_msgs/msg/PointStamped, but must be one of .*PoseStamped"):
        open_bag([bags.BagEntry("/uwb", msg.POINT, bags.START_NS, point)], **{role: "/uwb"})


def test_topic_with_two_publishers_is_rejected(open_bag):
    driver = bags.create_pose_entries("/odom", "odom", msg.ODOMETRY)
    ekf = create_biased_entries("/odom", "odom", msg.ODOMETRY, stamps_ns=(STAMP_NS + 50_000_000).tolist())

    with pytest.raises(Refusal, match="the odometry /odom alternates between two paths"):
        open_bag(driver, ekf)


def test_replay_selects_csi_topic_by_ue_or_gnb(tmp_path):
    tug = bags.create_csi_entries(2, "/tug/csi", "tug", "west")
    lift = bags.create_csi_entries(2, "/lift/csi", "lift", "south")
    bag = BagReader(bags.write_bag(tmp_path / "bag", tug, lift))

    assert select_replay_topics(bag, Site(), SourceSelection(ue_id="lift")).played == {"csi": "/lift/csi"}
    assert select_replay_topics(bag, Site(), SourceSelection(gnb="west")).played == {"csi": "/tug/csi"}
    with pytest.raises(Refusal, match="several CSI topics"):
        select_replay_topics(bag, Site(), SourceSelection())
