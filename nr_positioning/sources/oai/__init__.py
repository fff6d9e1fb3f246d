"""SRS channel estimates from OpenAirInterface's T tracer, live or from its `record` files."""
