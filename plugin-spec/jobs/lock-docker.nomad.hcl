# Two containers in bridge mode, of which `consul lock` lets one work at a time. They need no address of the host
# and no certificate. The task's role needs key:write on the prefix "locks/", session:write and agent:read.

variable "image" {
  default = "hashicorp/consul:1.22"
}

job "lock-docker" {
  group "workers" {
    count = 2

    network {
      mode = "bridge"
    }

    task "keeper" {
      driver = "keeper"

      lifecycle {
        hook    = "prestart"
        sidecar = true
      }

      config {
        serve = ["worker"]

        # Inside the group's network, where Consul's clients look by default.
        consul {
          endpoint = "127.0.0.1:8500"
        }
      }

      logs {
        disabled = true
      }

      resources {
        cpu    = 1
        memory = 10
      }
    }

    task "worker" {
      driver = "docker"

      identity {
        name = "consul"
        aud  = ["consul.io"]
        ttl  = "1h"
        file = true
      }

      # It holds the endpoint's key, which never changes, so it never restarts the task.
      template {
        source      = "local/consul.env.tpl"
        destination = "secrets/consul.env"
        env         = true
      }

      config {
        image      = var.image
        entrypoint = ["consul"]
        args       = ["lock", "locks/${NOMAD_JOB_NAME}", "echo leading; exec sleep 86400"]
      }
    }
  }
}
