FROM python:3.11.14-slim-bookworm

COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[server]" \
    && useradd --uid 10001 --user-group --create-home loopstop \
    && install -d -o loopstop -g loopstop -m 700 /data

# By number, so that Kubernetes can tell that it is not root.
USER 10001
VOLUME /data
EXPOSE 4317 4318
HEALTHCHECK --interval=5s --start-period=90s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:4318/healthz', timeout=3)"]

# On any address but loopback the server needs LOOPSTOP_TOKEN.
ENTRYPOINT ["loopstop"]
CMD ["serve", "--host", "0.0.0.0", "--data", "/data"]
