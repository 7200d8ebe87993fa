import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamsrv.protocols import portforward
from streamsrv.protocols.errors import ProtocolError
from streamsrv.protocols.portforward import StreamRole

PORTS = st.integers(1, 0xFFFF)


@given(st.builds(StreamRole, st.sampled_from(["data", "error"]), PORTS, st.integers(0, 9).map(str)))
def test_a_role_survives(role):
    assert portforward.parse_role(1, role.headers()) == role


def test_without_a_request_id_neighbouring_streams_pair_up():
    error = portforward.parse_role(5, {"streamtype": "error", "port": "80"})
    data = portforward.parse_role(7, {"streamtype": "data", "port": "80"})
    assert error.request_id == data.request_id == "5"


@given(st.lists(st.lists(PORTS, min_size=1, max_size=5), min_size=1, max_size=5))
def test_ports_may_be_repeated_or_joined(groups):
    values = [",".join(map(str, group)) for group in groups]
    assert portforward.parse_ports("port", values) == [port for group in groups for port in group]


@pytest.mark.parametrize(
    "values", [[], [""], ["0"], ["65536"], ["-1"], ["80,"], ["²"], ["9" * 5000], ["1"] * 129]
)
def test_bad_ports_are_rejected(values):
    with pytest.raises(ProtocolError, match="port"):
        portforward.parse_ports("port", values)


def test_the_port_prefix_is_little_endian():
    assert portforward.port_prefix(8080) == b"\x90\x1f"
