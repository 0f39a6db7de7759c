"""Calls as they happen on a device, and their recordings."""
