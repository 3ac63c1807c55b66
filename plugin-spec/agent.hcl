# For the configuration of a Nomad client. Every option has a default; plugin-options.md lists them.
plugin "nomad-driver-keeper" {
  config {
    # Saves a logmon process for each task, and most of the time that a start takes.
    log_collection = "driver"

    consul {
      address     = "127.0.0.1:8500"
      auth_method = "nomad-keeper" # made by consul-setup.sh
    }
  }
}
