"""How to write a test here.

- Wait for a condition, with `wait_until` or a blocking read. Assume no size of a socket buffer, and
  no order between stdout and stderr.
- Test a timeout on the mock clock. Wait in real time only for a real client's timer or the
  kernel's, or to show that a flag reaches its timer.
- Repeat a race hundreds of times. `streams/rounds.py` runs an exec without starting kubectl.
- Add a new kind of session to `streams/test_leaks.py`, which fails if each leaves anything behind.
- A server is several processes. Use its `memory`, `descriptors`, `children` and `workers`, and
  `wait_for_log`. A module that alters it must end with `support/patched.py`.
- A test in `streams/` takes a `target`, and runs on each deployment that its `@on(...)` lists.
  Those servers are shared: call `target.configure()` before you read metrics or stop one.
- Never change a fixture in `formats/`. Add one for a new version.
- Mark a test `slow` if it waits a minute, so that it starts early; `disruptive` if it stops a part
  of the lab; and `sampled` or `full_size` to leave two thirds or all of it to `make test-all`.
"""
