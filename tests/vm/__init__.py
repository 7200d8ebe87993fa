"""Checks that run inside the virtual machine of `make vm-test`.

No file here is named `test_*.py`, so `make test` collects none of them.
"""
