"""The core suite's table of the workload's ops, and the cases that try each."""
