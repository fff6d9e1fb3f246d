"""What the bridge nodes of all gNBs share: the cell's parameters, RNTI binding, publishing and diagnostics."""
