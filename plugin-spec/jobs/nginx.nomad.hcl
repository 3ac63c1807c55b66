# nginx in Docker, in front of the service "web". Nomad renders its configuration, so the relay is all that it needs.
# The task's role needs service:read and node:read, which the role from `setup` has.

variable "image" {
  default = "nginx:1.29"
}

job "nginx" {
  group "nginx" {
    network {
      port "http" {}
    }

    task "nginx" {
      driver = "docker"

      # Nomad's block. It makes Nomad log in for the template.
      consul {}

      template {
        destination   = "local/nginx.conf"
        change_mode   = "signal"
        change_signal = "SIGHUP"

        data = <<-CONF
          daemon off;
          events {}
          http {
            upstream web {
              {{- range service "web" }}
              server {{ .Address }}:{{ .Port }};
              {{- else }}
              server 127.0.0.1:65535 down;
              {{- end }}
            }
            server {
              listen {{ env "NOMAD_PORT_http" }};
              location / {
                proxy_pass http://web;
              }
            }
          }
        CONF
      }

      config {
        image        = var.image
        network_mode = "host"
        entrypoint   = ["nginx", "-c", "/local/nginx.conf"]
      }
    }
  }
}
