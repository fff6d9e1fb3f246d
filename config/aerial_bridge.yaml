# All parameters with their default values. docs/ros-reference.md describes them.
/**/aerial_bridge:
  ros__parameters:
    # These parameters are required and have no default. The values are examples.
    # carrier_hz: 2565000000.0
    # subcarrier_spacing_hz: 30000.0
    # resource_blocks: 273
    # antennas: 4
    # antenna_spacing_m: 0.0584
    host: "127.0.0.1"
    port: 5555
    indication_port: 5556
    command_port: 5557
    cell_id: -1
    tai_offset_s: 37.0
    rows: 1
    row_spacing_m: 0.0
    polarisations: 1
    antenna_order: ""
    ue_port: 0
    timing: unknown
    site: ""
    gnb: ""
    max_clock_error_s: 0.05
    binding_timeout_s: 2.0
    single_ue: ""
    auto_bind: true
    model: ""
    method: transformer
