"""Channel estimation from received sounding reference signal (SRS) symbols, by 3GPP TS 38.211, 6.4.1.4."""
