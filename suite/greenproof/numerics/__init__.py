"""Limits, measurements, and torch's precision settings."""
