"""All that needs the live device again: replays, shrinking, reproducers and blame."""
