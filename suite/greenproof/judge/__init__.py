"""judge(recording, policy): a pure function, which needs no device."""

from greenproof.judge.judgement import (
    NO_SAMPLES,
    OVERFLOWS,
    UNSETTLED,
    VACUOUS,
    Coverage,
    Judgement,
)
from greenproof.judge.judging import judge
from greenproof.judge.policy import CORE, DEFAULT, KEEPS_SUBNORMALS, POLICIES, Policy

__all__ = [
    "CORE",
    "DEFAULT",
    "KEEPS_SUBNORMALS",
    "NO_SAMPLES",
    "OVERFLOWS",
    "POLICIES",
    "UNSETTLED",
    "VACUOUS",
    "Coverage",
    "Judgement",
    "Policy",
    "judge",
]
