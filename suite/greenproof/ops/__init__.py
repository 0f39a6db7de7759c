"""One call of an op: its limit, its judge, its reproducer, and watching calls as they happen."""
