# An Envoy sidecar with a token of its own, on a client that has no Consul token. It needs Nomad 1.11.1,
# Envoy on the node, and the binding rule in docs/services.md.

job "api" {
  group "api" {
    network {
      mode = "bridge"
    }

    service {
      name = "api"
      port = "8080"

      # Nomad registers the service and its proxy with this identity. The relay needs it to last.
      identity {
        aud = ["consul.io"]
        ttl = "8760h"
      }

      connect {
        sidecar_service {}

        sidecar_task {
          driver = "keeper"

          identity {
            name = "consul"
            aud  = ["consul.io"]
            ttl  = "1h"
            file = true
          }

          config {
            command = "/usr/local/bin/envoy"
            args    = ["-c", "${NOMAD_SECRETS_DIR}/envoy_bootstrap.json", "--disable-hot-restart"]
          }
        }
      }
    }

    task "api" {
      driver = "keeper"

      config {
        command = "python3"
        args    = ["-m", "http.server", "--directory", "local", "--bind", "127.0.0.1", "8080"]
      }
    }
  }
}
