# The server with one model, accelerated. Unbuilt: only its commands have been run, outside Docker.
# In a clone: docker build -f examples/Dockerfile -t ct2stream .

# The full image has g++. The slim one, of the same Debian, has the C++ runtime that its wheel needs.
FROM python:3.12-bookworm AS build
COPY pyproject.toml hatch_build.py README.md LICENSE /src/
COPY ct2stream /src/ct2stream
RUN pip wheel --no-deps --wheel-dir /wheels /src

FROM python:3.12-slim-bookworm
COPY --from=build /wheels /wheels
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)[server]"

ARG MODEL=ibm-granite/granite-4.0-350m
RUN HF_HOME=/tmp/hub ct2stream convert "$MODEL" --output /model && rm -r /tmp/hub

USER nobody
# An install succeeds without the accelerator, so check. Remove this to build for ARM, which has none.
RUN python -c "import ct2stream, sys; sys.exit(not ct2stream.load_sync('/model').accelerated)"

EXPOSE 8000
# It listens on every interface, so it does not start without a key.
CMD : "${CT2STREAM_API_KEY:?give the container a key, with docker run -e CT2STREAM_API_KEY}" && \
    exec ct2stream serve /model --name chat --host 0.0.0.0
