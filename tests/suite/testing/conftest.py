import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def failure():
    """Gives the message of a check that must fail."""

    def message(check, *arguments, **options):
        with pytest.raises(AssertionError) as caught:
            check(*arguments, **options)
        return str(caught.value)

    return message
