FROM python:3.12-slim

COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[server]" \
    && useradd --system --create-home loopstop \
    && install -d -o loopstop -m 700 /data

USER loopstop
VOLUME /data
EXPOSE 4317 4318
HEALTHCHECK --interval=10s --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:4318/healthz', timeout=3)"]

# On any address but loopback the server needs LOOPSTOP_TOKEN.
ENTRYPOINT ["loopstop"]
CMD ["serve", "--host", "0.0.0.0", "--data", "/data"]
