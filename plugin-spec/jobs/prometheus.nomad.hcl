# Prometheus scrapes the services of Consul's catalog that have the tag "metrics".
# The task's role needs service:read, node:read and agent:read on all names.

job "prometheus" {
  group "monitor" {
    network {
      port "http" {}
      port "consul" {}
    }

    task "prometheus" {
      driver = "keeper"

      identity {
        name = "consul"
        aud  = ["consul.io"]
        ttl  = "1h"
        file = true
      }

      config {
        command = "prometheus"
        args = [
          "--config.file=/secrets/prometheus.yml",
          "--storage.tsdb.path=/alloc/data",
          "--web.listen-address=${NOMAD_ADDR_http}",
        ]

        consul {
          # The group is in the host's network, so Nomad picks a port that is free there.
          endpoint = "127.0.0.1:${NOMAD_PORT_consul}"

          file {
            destination = "secrets/prometheus.yml"
            data        = <<-YAML
              scrape_configs:
                - job_name: consul
                  scrape_interval: 5s
                  consul_sd_configs:
                    - server: "127.0.0.1:${NOMAD_PORT_consul}"
                      token: "{{token}}"
                      tags: [metrics]
                      refresh_interval: 2s
                  relabel_configs:
                    - source_labels: [__meta_consul_service]
                      target_label: job
            YAML
          }
        }
      }

      resources {
        memory = 512
      }
    }
  }
}
