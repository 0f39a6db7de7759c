import pytest


@pytest.fixture
def scaled(faulty):
    return lambda name, factor: faulty(**{name: lambda y: y * factor})
