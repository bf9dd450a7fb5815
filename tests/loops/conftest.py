import pytest

from cobnut._compiler.inspection.verifier import verifying


@pytest.fixture(autouse=True)
def verified_passes():
    with verifying():
        yield
