"""Checks of encodings and of implementations: the contract, parity with the reference, and what each supports."""
