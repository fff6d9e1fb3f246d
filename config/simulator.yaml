# All parameters with their default values. docs/ros-reference.md describes them.
/**/simulator:
  ros__parameters:
    site: ""
    duration_s: 3600.0
    rate_hz: 10.0
    seed: 0
    site_seed: 0
    hall: room
    dense: false
    timing: one_way
    gnb: gnb
    ue_id: agv
    carrier_hz: 2565000000.0
    antennas: 4
    rows: 1
    polarisations: 1
    tilt_deg: 0.0
    roll_deg: 0.0
    tones: 1632
    tone_spacing_hz: 60000.0
    min_snr_db: 0.0
    max_snr_db: 25.0
    antenna_x_m: 0.0
    antenna_y_m: 0.0
    delay_offset_ns: 0.0
    clock_offset_s: 0.0
    restart_at_s: -1.0
    restart_seed: 0
    trouble: none
    trouble_at_s: 0.0
    park_at_s: -1.0
    carry_at_s: -1.0
    odometry_reset_at_s: -1.0
    handover: false
    truth: true
    await_subscribers: 0
