"""Pins, scopes, sweeps, and the one place that frees."""
