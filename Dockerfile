# Bytewax has no wheels beyond Python 3.12.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY requirements.txt ./
RUN python3 -m venv /opt/afterword && /opt/afterword/bin/pip install --no-deps --requirement requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY dataflow dataflow
RUN /opt/afterword/bin/pip install --no-deps . && /opt/afterword/bin/pip check

FROM ${BASE}
COPY --from=build /opt/afterword /opt/afterword
RUN useradd --uid 10001 --user-group --no-create-home afterword \
    && install --directory --owner 10001 --group 10001 /var/lib/afterword
# A numeric user id, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
# The only directory that the service writes to. Mount a volume here.
WORKDIR /var/lib/afterword
ENV PATH=/opt/afterword/bin:$PATH \
    AFTERWORD_STATE_DIR=/var/lib/afterword/state \
    AFTERWORD_HTTP_ADDRESS=0.0.0.0:9464
EXPOSE 9464
# Exec form, so that SIGTERM reaches the service and not a shell.
ENTRYPOINT ["afterword"]
CMD ["run"]
