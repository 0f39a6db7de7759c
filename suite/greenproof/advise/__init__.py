"""`greenproof advise`: which solver to use for one problem, on one device."""
