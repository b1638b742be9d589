FROM python:3.11-slim-bookworm AS base
# libgomp is for LightGBM, which `tldp replay` uses.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
# Kernels are compiled for a generic CPU, so the cache is valid on every host of the image's architecture.
ENV PATH=/opt/tldp/bin:$PATH NUMBA_CPU_NAME=generic NUMBA_CACHE_DIR=/var/cache/tldp


FROM base AS build
WORKDIR /src
COPY requirements.txt .
# The default runtime of polars needs AVX2. The entrypoint selects the compatible one on other processors.
RUN python3 -m venv /opt/tldp && pip install --no-cache-dir --requirement requirements.txt "polars[rtcompat]"
COPY . .
RUN pip install --no-cache-dir --no-deps . && pip check && python deploy/compile_kernels.py


FROM base
RUN useradd --uid 10001 --no-create-home tldp && install -d -o tldp -g root -m 775 /data && mkdir /config
COPY --from=build /opt/tldp /opt/tldp
COPY --from=build /var/cache/tldp /var/cache/tldp
COPY --chmod=755 deploy/entrypoint /usr/local/bin/entrypoint
USER 10001
WORKDIR /data
ENV TLDP_DATABASE_URL=sqlite:////data/tldp.db
VOLUME /data
EXPOSE 8000
# A first start trains every market before it listens. The start period ends at the first successful check.
HEALTHCHECK --interval=10s --timeout=5s --start-period=1h \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["entrypoint"]
CMD ["serve", "/config/tldp.toml", "--host", "0.0.0.0"]
