"""A run as one archive that another party can check, with no device and no torch."""

from greenproof.submission.packing import pack
from greenproof.submission.verification import Verification, accepted, publishable, verify

__all__ = ["Verification", "accepted", "pack", "publishable", "verify"]
