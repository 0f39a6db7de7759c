"""The compiled suite: a vendor's compiler stack."""
