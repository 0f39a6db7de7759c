"""Timings: which solver a device should use, and whether a commit has slowed anything down."""
