"""Opening the device under test, describing it, and `greenproof doctor`."""
