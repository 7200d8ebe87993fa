"""Wire formats, for clients and servers. Nothing here does I/O or imports the rest of streamsrv.

A decoder holds the state of one direction of one stream. Give its `receive` the bytes in order,
split anywhere, and consume all that it yields. After a `ProtocolError`, do not use it again.
"""
