# For the configuration of a Nomad client. Every option has a default; plugin-options.md lists them.

# Nomad's own block, which leads to the relay. Keep its token, and move its TLS options to the plugin's block.
consul {
  address      = "unix:///var/lib/nomad-driver-keeper/relay/http.sock"
  grpc_address = "unix:///var/lib/nomad-driver-keeper/relay/grpc.sock"
}

plugin "nomad-driver-keeper" {
  config {
    # Keeps Nomad's own tokens working. docs/relay.md has the settings that the servers need.
    relay = true

    # Saves a logmon process for each task on this driver, and most of the time that its start takes.
    log_collection = "driver"

    # The Consul agent.
    consul {
      address      = "127.0.0.1:8500"
      grpc_address = "127.0.0.1:8502"
    }
  }
}
