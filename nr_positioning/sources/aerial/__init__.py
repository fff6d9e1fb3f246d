"""Received SRS symbols from NVIDIA Aerial, live from its E3 agent or from its trace files."""
