"""Files as the server has stored them. Each name ends in its format's version.

Never change one. For a new version of a format, add a file and keep the old ones.
"""

from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
