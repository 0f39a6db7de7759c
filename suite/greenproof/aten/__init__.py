"""The `ops` suite: a table of ATen ops, and the axes along which each of them is tried."""
