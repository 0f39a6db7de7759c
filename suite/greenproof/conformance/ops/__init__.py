"""The checks of the ops suite."""
