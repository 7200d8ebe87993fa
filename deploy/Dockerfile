# The image of the chart: a bundle, on any base with glibc 2.28 and a shell. From the repository's root:
#   make bundle
#   docker build -f deploy/Dockerfile -t streamsrv dist
ARG BASE=docker.io/library/debian:trixie-slim

FROM $BASE AS unpacked
ADD streamsrv-*-linux-*.tar.gz /unpacked/
RUN mv /unpacked/streamsrv-* /bundle

FROM $BASE
COPY --from=unpacked /bundle /opt/streamsrv
ENV PATH=/opt/streamsrv/bin:/usr/bin:/bin
ENTRYPOINT ["streamsrv"]
