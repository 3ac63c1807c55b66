# Two processes, each with its own token. One is signalled when it gets a new one, and one is restarted.

variable "jwt_ttl" {
  default = "1h"
}

job "processes" {
  group "app" {
    task "web" {
      driver = "keeper"

      identity {
        name = "consul"
        aud  = ["consul.io"]
        ttl  = var.jwt_ttl
        file = true
      }

      config {
        command = "/bin/sh"
        args    = ["-c", "trap 'echo rereading $CONSUL_HTTP_TOKEN_FILE' HUP; echo started; while :; do sleep 60 & wait; done"]

        consul {
          change_mode   = "signal"
          change_signal = "SIGHUP"

          file {
            destination = "secrets/traefik.env"
            data        = "TRAEFIK_PROVIDERS_CONSUL_TOKEN={{token}}"
          }
        }
      }
    }

    # With no consul block, the token is in CONSUL_HTTP_TOKEN too, and a new one restarts the process.
    task "worker" {
      driver = "keeper"

      identity {
        name = "consul"
        aud  = ["consul.io"]
        ttl  = var.jwt_ttl
        file = true
      }

      config {
        command = "/bin/sh"
        args    = ["-c", "echo started; exec sleep 86400"]
      }
    }
  }
}
