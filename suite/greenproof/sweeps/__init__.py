"""The table of ops, and the cases that are drawn for them."""
