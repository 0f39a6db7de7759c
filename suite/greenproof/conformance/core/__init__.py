"""The checks of the core suite."""
