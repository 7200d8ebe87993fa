"""Executables that make a list of system calls, for a sandbox whose image has no program to do so.

Each is the same short loop and a table. A row of the table is a call's number and five arguments.
The loop makes one call after the other, and exits with the errno of the first that fails.
"""

import io
import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from streamsrv.common.errors import Unsupported
from streamsrv.server.unix.syscalls import memory_file

# A call's name and its arguments. Bytes are passed by their address, and have a NUL after them.
Call = tuple[str, *tuple[int | bytes, ...]]


class _Machine(NamedTuple):
    """What differs between the architectures that gVisor runs on."""

    elf_number: int
    loop: Sequence[str]  # machine code, which the table follows directly
    column: int  # of `_NUMBERS`


_NUMBERS = {  # on x86_64, and on aarch64
    "close": (3, 57),
    "exit_group": (231, 94),
    "faccessat": (269, 48),
    "kill": (62, 129),
    "mkdirat": (258, 34),
    "openat": (257, 56),
    "renameat": (264, 38),
    "sendfile": (40, 71),
    "setsockopt": (54, 208),
    "shutdown": (48, 210),
    "symlinkat": (266, 36),
    "write": (1, 64),
}
_MACHINES = {
    "x86_64": _Machine(
        62,
        [
            "48 8d 25 1a 00 00 00",  # lea rsp, [table]
            "58 5f 5e 5a 41 5a 41 58",  # next: pop rax, rdi, rsi, rdx, r10, r8
            "0f 05",  # syscall
            "48 85 c0 79 f1",  # test rax, rax; jns next
            "f7 d8 89 c7",  # neg eax; mov edi, eax
            "b8 e7 00 00 00 0f 05",  # mov eax, exit_group; syscall
        ],
        column=0,
    ),
    "aarch64": _Machine(
        183,
        [
            "29 01 00 10",  # adr x9, table
            "28 01 c1 a8",  # next: ldp x8, x0, [x9], 16
            "21 09 c1 a8",  # ldp x1, x2, [x9], 16
            "23 11 c1 a8",  # ldp x3, x4, [x9], 16
            "01 00 00 d4",  # svc 0
            "80 ff ff b6",  # tbz x0, 63, next
            "e0 03 00 cb",  # neg x0, x0
            "c8 0b 80 d2 01 00 00 d4",  # mov x8, exit_group; svc 0
        ],
        column=1,
    ),
}
_ROW = struct.Struct("<6q")
# See elf(5). The file is one segment, which is loaded at _ADDRESS.
_FILE_HEADER, _SEGMENT_HEADER = struct.Struct("<16sHHIQQQIHHH6x"), struct.Struct("<II6Q")
_MAGIC = b"\x7fELF\x02\x01\x01"  # of 64 bits, little-endian
_ET_EXEC, _PT_LOAD, _READ_AND_EXECUTE = 2, 1, 5
_ADDRESS, _ALIGNMENT = 0x40_0000, 0x1_0000


def open_program(calls: Sequence[Call]) -> io.FileIO:
    """The program as a file in memory. It is open only for reading, so a sandbox cannot fill it."""
    with memory_file() as file:
        file.write(build_program(calls))
        return io.FileIO(f"/proc/self/fd/{file.fileno()}")


def build_program(calls: Sequence[Call], architecture: str = os.uname().machine) -> bytes:
    """It exits with 0 if every call succeeds."""
    if not (machine := _MACHINES.get(architecture)):
        raise Unsupported(f"a sandbox cannot be entered on {architecture}")
    loop, calls = bytes.fromhex("".join(machine.loop)), [*calls, ("exit_group", 0)]
    entry = _ADDRESS + _FILE_HEADER.size + _SEGMENT_HEADER.size
    data_address = entry + len(loop) + len(calls) * _ROW.size
    table, data = bytearray(), bytearray()
    for name, *arguments in calls:
        row = [_NUMBERS[name][machine.column], 0, 0, 0, 0, 0]
        for place, argument in enumerate(arguments, 1):
            if isinstance(argument, bytes):
                row[place] = data_address + len(data)
                data += argument + b"\0"
            else:
                row[place] = argument
        table += _ROW.pack(*row)
    size, sizes = data_address + len(data) - _ADDRESS, (_FILE_HEADER.size, _SEGMENT_HEADER.size)
    head = _FILE_HEADER.pack(
        _MAGIC, _ET_EXEC, machine.elf_number, 1, entry, _FILE_HEADER.size, 0, 0, *sizes, 1
    )
    segment = _SEGMENT_HEADER.pack(
        _PT_LOAD, _READ_AND_EXECUTE, 0, _ADDRESS, _ADDRESS, size, size, _ALIGNMENT
    )
    return b"".join([head, segment, loop, table, data])
