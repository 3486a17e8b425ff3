# docker compose up                  then open http://localhost:8080
# POLICY=pruned docker compose up    any policy of examples/containers.toml, beside the undefended control
name: fedsim

x-node: &node
  image: fedsim-node
  pull_policy: never
  networks: [private]
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-health: &health
  interval: 3s
  timeout: 5s
  retries: 3
  start_period: 30m

x-client: &client
  <<: *node
  command: fedsim serve supernode --site /mnt/site --insecure --superlink server:8000 --port 9094
  depends_on:
    dealer: { condition: service_completed_successfully }
    server: { condition: service_healthy }
  healthcheck:
    <<: *health
    test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 9094))"]

services:
  # Gives each client its own digits, and ends.
  dealer:
    <<: *node
    image: fedsim-auditor
    build: { context: ., target: auditor }
    pull_policy: build
    command: fedsim sites examples/containers.toml --out /mnt/sites
    volumes:
      - client-0:/mnt/sites/client-0
      - client-1:/mnt/sites/client-1
      - client-2:/mnt/sites/client-2

  # The SuperLink, with the curious ServerApp. It trains and attacks, and has no data.
  server:
    <<: *node
    build: { context: ., target: node }
    pull_policy: build
    command: fedsim serve superlink --insecure --host 0.0.0.0 --port 8000
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8000))"]

  client-0:
    <<: *client
    volumes: ["client-0:/mnt/site:ro"]
  client-1:
    <<: *client
    volumes: ["client-1:/mnt/site:ro"]
  client-2:
    <<: *client
    volumes: ["client-2:/mnt/site:ro"]

  # Starts the trials, scores the server's guesses against the digits, and serves the report alone.
  auditor:
    <<: *node
    image: fedsim-auditor
    environment:
      POLICY: ${POLICY:-client-noise}
      ROUNDS: ${ROUNDS:-20}
    command:
      - sh
      - -ec
      - |
        out=$$(mktemp -d)
        fedsim run examples/containers.toml --runtime deployment --address server:8000 \
          --policy "$$POLICY" --set "federation.rounds=$$ROUNDS" --out "$$out/run"
        mkdir "$$out/page"
        cp "$$out/run/report.html" "$$out/page/index.html"
        echo "The report is at http://localhost:8080"
        exec python -m http.server 8080 --directory "$$out/page"
    depends_on:
      client-0: { condition: service_healthy }
      client-1: { condition: service_healthy }
      client-2: { condition: service_healthy }
    networks: [private, report]
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8080))"]

networks:
  private: { internal: true }
  report: # Docker publishes no port from an internal network

volumes:
  client-0:
  client-1:
  client-2:
