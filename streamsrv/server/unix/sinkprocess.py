"""The sink: it reads pipes and drops the data. They arrive on its stdin, which is a Unix socket.

`sink.py` runs this file as a script. It imports next to nothing, so that it stays small.
"""

import os
import select
import socket

_READ_SIZE = 64 * 1024


def main() -> None:
    source, poll, pipes = socket.socket(fileno=0), select.epoll(), set[int]()
    poll.register(source, select.EPOLLIN)
    is_receiving = True
    while is_receiving or pipes:
        for ready, _ in poll.poll():
            if ready == source.fileno():
                message, received, _, _ = socket.recv_fds(source, 1, 1)
                for pipe in received:
                    pipes.add(pipe)
                    poll.register(pipe, select.EPOLLIN)
                if not message:
                    is_receiving = False
                    poll.unregister(source)
            elif _is_at_end(ready):
                pipes.remove(ready)
                poll.unregister(ready)
                os.close(ready)
        if not pipes:
            # A pipe that is on its way still arrives. For a later one, a new sink is started.
            source.shutdown(socket.SHUT_RD)


def _is_at_end(pipe: int) -> bool:
    try:
        return not os.read(pipe, _READ_SIZE)
    except BlockingIOError:  # a process in the container has opened the pipe too, and read first
        return False


if __name__ == "__main__" and not os.fork():
    os.nice(19)  # a process that floods its pipe gets only the time that nobody else wants
    main()
