"""From a seed to a program."""

from . import endings
from .habits import HABITS, INPUT_HABITS, redirection
from .program import Program

ON_PIPES = [
    endings.plain_exit,
    endings.abrupt_exit,
    endings.work_with_streams_closed,
    endings.late_child,
    endings.late_child,
    endings.slow_filter,
    endings.child_reads_input,
    endings.input_after_redirection,
    endings.exit_with_input_unread,
    endings.client_leaves_child,
    endings.client_leaves_command,
    endings.client_leaves_nohup,
    endings.client_leaves_upload,
]
ON_A_TERMINAL = [
    endings.plain_exit,
    endings.abrupt_exit,
    endings.child_keeps_terminal,
    endings.client_leaves_command,
]
# Seeds take these in turn, so that even a few programs have every ending on both transports.
KINDS = [(ending, False) for ending in ON_PIPES] + [(ending, True) for ending in ON_A_TERMINAL]
# These need the streams as they were at the start: not redirected, and with stdin unread.
NEED_FRESH_STREAMS = {
    endings.child_reads_input,
    endings.input_after_redirection,
    endings.exit_with_input_unread,
    endings.child_keeps_terminal,
    endings.client_leaves_child,
    endings.client_leaves_command,
    endings.client_leaves_nohup,
    endings.client_leaves_upload,
}


def generate(seed, kind="runc"):
    turn, number = divmod(seed, len(KINDS))
    ending, terminal = KINDS[number]
    p = Program(seed, "websocket" if turn % 2 else "spdy", in_gvisor=kind == "gvisor")
    if terminal:
        p.use_terminal()
    habits = p.random.choices(HABITS, k=p.random.randint(1, 6))
    if ending in NEED_FRESH_STREAMS:
        habits = [habit for habit in habits if habit is not redirection]
    elif p.pick(True, False):
        habits.append(p.pick(*INPUT_HABITS))
    p.random.shuffle(habits)
    p.habits = [*habits, ending]
    for habit in p.habits:
        habit(p)
    return p


def programs(count, first_seed=0, kind="runc"):
    return [generate(first_seed + number, kind) for number in range(count)]
