# Two replicas, of which `consul lock` lets one work at a time.
# The task's role needs key:write on the prefix "locks/", session:write and agent:read.

job "lock" {
  group "workers" {
    count = 2

    task "worker" {
      driver = "keeper"

      identity {
        name = "consul"
        aud  = ["consul.io"]
        ttl  = "1h"
        file = true
      }

      config {
        command = "consul"
        args    = ["lock", "locks/${NOMAD_JOB_NAME}", "echo leading; exec sleep 86400"]

        consul {
          endpoint = "socket"
        }
      }
    }
  }
}
