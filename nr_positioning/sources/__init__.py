"""CSI from 5G stacks, live or from their files: OpenAirInterface, NVIDIA Aerial and OCUDU."""
