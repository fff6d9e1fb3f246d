# All parameters with their default values. docs/ros-reference.md describes them.
/**/tracker:
  ros__parameters:
    site: ""
    model: ""
    ue_id: ""
    map_to_odom: false
    remember_pose: false
    transform_tolerance_s: 0.3
    pose_file: ""
    alert_limit_m: 1.0
    max_fix_age_s: 10.0
    amcl_interface: false
