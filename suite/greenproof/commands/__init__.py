"""The commands, a file per group. Each imports torch only when it runs, and only if it must."""
