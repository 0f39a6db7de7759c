"""The ops suite's table of every op, and the cases that try each."""
