from functools import partial

import pytest

from .harness import TRANSPORTS, open_node


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture
def node_with(tmp_path):
    """Opens a node with the given settings."""
    return partial(open_node, tmp_path)
