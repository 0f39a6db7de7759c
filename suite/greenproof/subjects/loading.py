"""Finds the subject that `--subject` names."""

from functools import cache

from greenfit.devices.vendor import describe
from greenproof.device.under_test import import_plug_in
from greenproof.subjects import Subject
from greenproof.subjects.reference import Greenfit
from greenproof.support.errors import CommandError


def _igl() -> Subject:
    try:
        from greenproof.subjects.igl import Igl
    except (ImportError, AttributeError, SyntaxError) as error:
        raise CommandError(
            f"the subject igl does not load ({describe(error)}). It needs Python 3.13 and "
            "intrinsic-green-learning 0.14.1, which `nox -s conformance-igl` installs."
        ) from None
    return Igl()


@cache
def load_subject(name: str) -> Subject:
    if name == "greenfit":
        return Greenfit()
    if name == "igl":
        return _igl()
    module, _, attribute = name.partition(":")
    found = getattr(import_plug_in(module), attribute, None) if attribute else None
    if found is None:
        raise CommandError(
            f"unknown subject {name!r}. Choose greenfit or igl, or give module:attribute."
        )
    try:
        subject = found() if isinstance(found, type) else found
    except Exception as error:
        raise CommandError(f"the subject {name!r} cannot be built ({describe(error)}).") from None
    if not isinstance(subject, Subject):
        raise CommandError(f"{name!r} is no subject: it needs name, kernel, solve and learner.")
    return subject
