# Two replicas on one PostgreSQL, behind one port. docs/deploy.md describes how to set the keys and roll out a change.
name: tldp

x-replica: &replica
  build: .
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s
  depends_on:
    postgres: { condition: service_healthy }
  environment:
    TLDP_API_KEY: ${TLDP_API_KEY:?set it to a long random key for checkouts}
    TLDP_ADMIN_KEY: ${TLDP_ADMIN_KEY:?set it to another long random key}
    TLDP_READ_KEY: ${TLDP_READ_KEY:-}
    TLDP_DATABASE_URL: postgresql://tldp@postgres/tldp
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?set it to a long random password}
  volumes:
    - ${TLDP_CONFIG_FOLDER:-./deploy/config}:/config:ro

services:
  replica-1: *replica
  replica-2: *replica

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: tldp
      POSTGRES_PASSWORD: *password
    volumes:
      - store:/var/lib/postgresql/data
    healthcheck:
      # Check over TCP: the temporary server that initializes a new volume listens on a Unix socket only.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tldp]
      interval: 2s
      retries: 60

  balancer:
    image: haproxy:3.2-alpine
    restart: unless-stopped
    depends_on:
      replica-1: { condition: service_healthy }
      replica-2: { condition: service_healthy }
    ports:
      # Keys are sent unencrypted, so the default binds to loopback, for local clients or a TLS proxy.
      - ${TLDP_LISTEN:-127.0.0.1:8000}:8000
    volumes:
      - ./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro

volumes:
  store:
