# A release whose workers cannot start.
FROM localhost/streamsrv:lab
RUN cd /opt/streamsrv && echo 100-broken > BUILD && cd python/lib/python3*/site-packages/streamsrv/server/http && \
  echo 'raise ImportError("broken on purpose")' > server.py && rm __pycache__/server.*
