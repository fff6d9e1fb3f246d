# All parameters with their default values. docs/ros-reference.md describes them.
/**/ocudu_bridge:
  ros__parameters:
    # These parameters are required and have no default. The values are examples.
    # dump_path: /run/ocudu/rx_symbols.bin
    # log_path: /run/ocudu/gnb.log
    # carrier_hz: 2565000000.0
    # subcarrier_spacing_hz: 30000.0
    # resource_blocks: 273
    # antennas: 4
    # antenna_spacing_m: 0.0584
    cell_id: -1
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
