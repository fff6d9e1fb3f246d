# A Nav2 map of the simulator's large warehouse. Its racks are 2.2 m high.
image: large_warehouse.png
mode: trinary
resolution: 0.05
origin: [-1.0, -1.0, 0.0]
negate: 0
occupied_thresh: 0.65
free_thresh: 0.196
