# Traefik routes to the services of Consul's catalog that have the tag "traefik.enable=true".
# The task's role needs service:read and node:read on all names.

job "traefik" {
  group "proxy" {
    network {
      port "http" {}
    }

    task "traefik" {
      driver = "keeper"

      identity {
        name = "consul"
        aud  = ["consul.io"]
        ttl  = "1h"
        file = true
      }

      config {
        command = "traefik"
        args = [
          "--entrypoints.web.address=${NOMAD_ADDR_http}",
          "--providers.consulcatalog.exposedbydefault=false",
          "--providers.consulcatalog.watch=true",
          "--global.checknewversion=false",
          "--global.sendanonymoususage=false",
        ]

        # Traefik finds the socket and its key in CONSUL_HTTP_ADDR and CONSUL_HTTP_TOKEN.
        consul {
          endpoint = "socket"
        }
      }

      resources {
        memory = 512
      }
    }
  }
}
