"""Checks that run inside the virtual machine of `make vm-test`.

No file here is named `test_*.py`, so `make test` collects none of them.

The node is Debian 13 with systemd, cgroup v2 and AppArmor, and boots three times. After each check,
every container must still have its ID and pid, and the node must never have been NotReady. A run
stops at the first failure, and leaves the journal in `build/vm/`.

QEMU emulates one CPU, with no network. The guest's clock counts instructions, so a busy host slows
the test down but trips none of the server's timeouts.
"""
