# A batch job that may outlast its token. With an endpoint it is never restarted, and its last call works.
# The task's role needs key:write on the prefix "reports/".

job "report" {
  type = "batch"

  group "report" {
    task "report" {
      driver = "keeper"

      identity {
        name = "consul"
        aud  = ["consul.io"]
        ttl  = "1h"
        file = true
      }

      config {
        command = "/bin/sh"
        args    = ["-c", "echo working; sleep 75; consul kv put reports/last done"]

        consul {
          endpoint = "socket"
        }
      }
    }
  }
}
