# The map-frame EKF that agv.launch.py fuse:=true starts. docs/fusion.md explains it.
# The launch file sets the frames from the site file.
# Lists of 15 values are ordered x, y, z, roll, pitch, yaw, their six rates, and the three linear accelerations.
/**/fused_filter:
  ros__parameters:
    world_frame: map
    publish_tf: false  # base_pose publishes map to odom
    two_d_mode: true
    frequency: 30.0
    # Never extrapolate: the output then matches the odometry at its stamp, and stops when the odometry stops.
    predict_to_current_time: false
    sensor_timeout: 1.0e+9
    smooth_lagged_data: true
    history_length: 3.0
    print_diagnostics: true  # without it, the filter never counts its outputs, and always reports an error

    # The odometry, differentiated by base_pose. Do not also fuse odom or nr_tracked_pose, which contain the same motion.
    twist0: fused/twist
    twist0_config: [false, false, false, false, false, false, true, true, false, false, false, true, false, false, false]
    twist0_queue_size: 50

    # The tracker's pose or, without a tracker, the fixes. base_pose weights either for its correlated errors.
    pose0: base_pose
    pose0_config: [true, true, false, false, false, true, false, false, false, false, false, false, false, false, false]
    pose0_differential: false
    pose0_relative: false
    pose0_queue_size: 50
    pose0_rejection_threshold: 4.3  # Mahalanobis distance; accepts 99.99% of consistent 2D fixes

    # The pose is unknown until base_pose sets it.
    initial_estimate_covariance: [1.0e+6, 1.0e+6, 1.0e-6, 1.0e-6, 1.0e-6, 10.0, 1.0, 1.0, 1.0e-6, 1.0e-6, 1.0e-6, 1.0, 1.0e-9, 1.0e-9, 1.0e-9]
    # The odometry's drift is in the twist's covariance, so it grows with the distance driven. This process noise
    # only lets the velocity states follow the twist, even while the tracker's uncertainty widens that covariance.
    process_noise_covariance: [1.0e-6, 1.0e-6, 1.0e-6, 1.0e-6, 1.0e-6, 1.0e-7, 30.0, 30.0, 1.0e-6, 1.0e-6, 1.0e-6, 30.0, 1.0e-9, 1.0e-9, 1.0e-9]
