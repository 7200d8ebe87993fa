# Untested: no image has been built from this file. From the repository's root:
#   docker build -f deploy/Dockerfile -t streamsrv .
FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY certs certs
COPY protocols protocols
COPY streamsrv streamsrv
RUN python -m venv /opt/streamsrv && /opt/streamsrv/bin/pip install --no-cache-dir .

FROM python:3.13-slim
COPY --from=build /opt/streamsrv /opt/streamsrv
ENV PATH=/opt/streamsrv/bin:$PATH
ENTRYPOINT ["streamsrv"]
