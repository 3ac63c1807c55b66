# A container that needs the token itself, on a client with the relay. A new token restarts it, and nothing else
# does. It needs Nomad 1.9.7 if other tasks of its group log in too.

job "token" {
  constraint {
    attribute = "${attr.driver.keeper.relay}"
    value     = "true"
  }

  group "app" {
    task "worker" {
      driver = "docker"

      consul {}

      template {
        data        = "CONSUL_HTTP_TOKEN={{ key \"_keeper/token\" }}"
        destination = "secrets/consul.env"
        env         = true
        splay       = "0s"

        # Without this, Nomad waits 5 s before it renders a change.
        wait {
          min = "1ms"
          max = "10ms"
        }
      }

      config {
        image   = "busybox:1.37"
        command = "/bin/sh"
        args    = ["-c", "trap exit TERM; echo started; sleep 86400 & wait"]
      }
    }
  }
}
