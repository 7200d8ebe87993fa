# The next release: the same code, as version 99.
FROM localhost/streamsrv:lab
RUN cd /opt/streamsrv && echo 99-later > BUILD && cd python/lib/python3*/site-packages/streamsrv && \
  sed -i 's/^__version__ = .*/__version__ = "99"/' __init__.py && rm __pycache__/__init__.*
