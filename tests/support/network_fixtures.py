import pytest

from support import network_namespace


@pytest.fixture(scope="module")
def network_prefix():
    """The command prefix that runs a program in a network namespace with only a loopback interface."""
    if not network_namespace.is_available():
        pytest.skip("network namespaces are absent")
    with network_namespace.open_network_namespace() as command_prefix:
        yield command_prefix
