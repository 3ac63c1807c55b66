# A Consul service that moves to each new token. The task's role needs service:write on "web".

job "service" {
  group "app" {
    network {
      port "http" {}
    }

    task "web" {
      driver = "keeper"

      identity {
        name = "consul"
        aud  = ["consul.io"]
        ttl  = "1h"
        file = true
      }

      config {
        command = "python3"
        args    = ["-m", "http.server", "--directory", "local", "${NOMAD_PORT_http}"]

        consul {
          change_mode      = "noop"
          deregister_delay = "2s"

          service {
            name = "web"
            port = "http"
            tags = ["public"]

            check {
              type     = "http"
              path     = "/"
              interval = "5s"
            }
          }
        }
      }

      # Deployments, canaries and check_restart see only Nomad's own checks. This one needs no token.
      service {
        provider = "nomad"
        name     = "web"
        port     = "http"

        check {
          type     = "http"
          path     = "/"
          interval = "5s"
          timeout  = "2s"
        }
      }
    }
  }
}
