"""The checks of the models suite."""
