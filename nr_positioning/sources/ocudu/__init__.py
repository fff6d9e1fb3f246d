"""Received SRS symbols from the resource grid dump and the log of OCUDU 26.12."""
