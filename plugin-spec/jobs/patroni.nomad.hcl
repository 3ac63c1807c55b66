# Two PostgreSQL servers, of which Patroni makes one the primary and registers both as the service "db".
# The task's role needs key:write on the prefix "service/db/", service:write on "db", and session:write.
# The data lasts only as long as the allocation: give a real database a volume, and a password of its own.

variable "password" {
  default = "example"
}

job "patroni" {
  group "db" {
    count = 2

    network {
      port "postgres" {}
      port "api" {}
      port "consul" {}
    }

    task "patroni" {
      driver = "keeper"

      identity {
        name = "consul"
        aud  = ["consul.io"]
        ttl  = "1h"
        file = true
      }

      config {
        command = "patroni"
        args    = ["/secrets/patroni.yml"]

        consul {
          # Patroni cannot use a socket.
          endpoint = "127.0.0.1:${NOMAD_PORT_consul}"

          file {
            destination = "secrets/patroni.yml"
            data        = <<-YAML
              scope: db
              name: "db-${NOMAD_ALLOC_INDEX}"
              consul:
                url: "http://127.0.0.1:${NOMAD_PORT_consul}"
                token: "{{token}}"
                register_service: true
              restapi:
                listen: "${NOMAD_ADDR_api}"
                connect_address: "${NOMAD_ADDR_api}"
              bootstrap:
                dcs:
                  loop_wait: 5
              postgresql:
                listen: "${NOMAD_ADDR_postgres}"
                connect_address: "${NOMAD_ADDR_postgres}"
                data_dir: /alloc/data/postgres
                pgpass: /secrets/pgpass
                parameters:
                  unix_socket_directories: /tmp
                pg_hba:
                  - host all all all scram-sha-256
                  - host replication replicator all scram-sha-256
                authentication:
                  superuser: {username: postgres, password: "${var.password}"}
                  replication: {username: replicator, password: "${var.password}"}
                basebackup:
                  checkpoint: fast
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
