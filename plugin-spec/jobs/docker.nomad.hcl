# Two containers on Nomad's Docker driver, whose tokens a companion task keeps.

variable "image" {
  default = "busybox:1.37"
}

variable "jwt_ttl" {
  default = "1h"
}

job "containers" {
  group "app" {
    task "keeper" {
      driver = "keeper"

      lifecycle {
        hook    = "prestart"
        sidecar = true
      }

      config {
        serve = ["web", "worker"]
      }

      logs {
        disabled = true
      }

      resources {
        cpu    = 1
        memory = 10
      }
    }

    task "web" {
      driver = "docker"

      identity {
        name = "consul"
        aud  = ["consul.io"]
        ttl  = var.jwt_ttl
        file = true
      }

      # The companion writes the source. Nomad holds the task until its token is there.
      template {
        source        = "local/consul.env.tpl"
        destination   = "secrets/consul.env"
        change_mode   = "signal"
        change_signal = "SIGHUP"
      }

      config {
        image   = var.image
        command = "/bin/sh"
        args    = ["-c", "trap 'echo rereading /secrets/keeper_token' HUP; trap exit TERM; echo started; while :; do sleep 60 & wait; done"]
      }
    }

    task "worker" {
      driver = "docker"

      identity {
        name = "consul"
        aud  = ["consul.io"]
        ttl  = var.jwt_ttl
        file = true
      }

      # With env, the token is in CONSUL_HTTP_TOKEN too, and Nomad allows only a restart.
      template {
        source      = "local/consul.env.tpl"
        destination = "secrets/consul.env"
        env         = true
        change_mode = "restart"
      }

      config {
        image   = var.image
        command = "/bin/sh"
        args    = ["-c", "trap exit TERM; echo started; sleep 86400 & wait"]
      }
    }
  }
}
