# The services for a small cluster: PostgreSQL, Temporal with its UI, and a server. Agents run on the nodes.
#
#   POSTGRES_PASSWORD=... RANKSNAP_TOKEN=... RANKSNAP_STORE=s3://bucket/prefix docker compose up
#
# Also set RANKSNAP_RECOVERY_KEY, so that the store can stand in for a lost database: see docs/recovery.md.
#
# Ports are on loopback unless ADDRESS names another. This Temporal is the development server, which asks
# for no credentials: whoever reaches it is root on every node. See docs/security.md.
name: ranksnap
services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_DB: ranksnap
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose one of letters and digits}
    volumes: [postgres:/var/lib/postgresql/data]
  temporal:
    image: temporalio/temporal
    restart: unless-stopped
    command: [server, start-dev, --ip=0.0.0.0, --db-filename=/home/temporal/temporal.db]
    ports: ["${ADDRESS:-127.0.0.1}:7233:7233", "${ADDRESS:-127.0.0.1}:8233:8233"]
    volumes: [temporal:/home/temporal]
  server:
    image: ranksnap:0.1.0
    build: {context: .., dockerfile: infra/image/Containerfile}
    restart: unless-stopped
    command: [server, "--listen=0.0.0.0:7480"]
    depends_on: [postgres, temporal]
    environment:
      RANKSNAP_DATABASE: postgresql://postgres:${POSTGRES_PASSWORD}@postgres/ranksnap
      RANKSNAP_TEMPORAL: temporal:7233
      RANKSNAP_TEMPORAL_UI: http://${ADDRESS:-127.0.0.1}:8233
      RANKSNAP_TOKEN: ${RANKSNAP_TOKEN:?choose the first admin token}
      RANKSNAP_STORE: ${RANKSNAP_STORE:?name the store that the agents use}
      RANKSNAP_RECOVERY_KEY:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_REGION:
      AWS_ENDPOINT_URL:
    ports: ["${ADDRESS:-127.0.0.1}:7480:7480"]
volumes:
  postgres:
  temporal:
