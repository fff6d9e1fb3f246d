# All parameters with their default values. docs/ros-reference.md describes them.
/**/positioning:
  ros__parameters:
    site: ""
    model: ""
    method: transformer
    ue_id: ""
    fleet: false
    gnb: ""
    require_calibration: true
    max_age_s: 0.5
    csi_timeout_s: 2.0
    calibration_file: ""
