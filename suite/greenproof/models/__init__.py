"""The `models` suite: programs on the real libraries, and the float64 oracle of each."""
