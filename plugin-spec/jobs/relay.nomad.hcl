# Nomad's own service and template, on a client with the relay. The job says nothing about tokens: the servers'
# service_identity and task_identity give it JWTs, and the relay keeps the tokens that Nomad gets for them.
# The driver plays no part in that. The task's role needs key:read on "greeting".

job "relayed" {
  group "app" {
    service {
      name = "greeter"

      check {
        type     = "script"
        task     = "greeter"
        command  = "/bin/sh"
        args     = ["-c", "grep -q hello local/greeting || exit 2"]
        interval = "2s"
        timeout  = "10s"
      }
    }

    task "greeter" {
      driver = "keeper"

      consul {}

      template {
        data          = "{{ keyOrDefault \"greeting\" \"hello\" }}"
        destination   = "local/greeting"
        change_mode   = "signal"
        change_signal = "SIGHUP"
        splay         = "0s"
      }

      config {
        command = "/bin/sh"
        args    = ["-c", "greet() { echo \"greeting: $(cat local/greeting)\"; }; trap greet HUP; greet; while :; do sleep 60 & wait; done"]
      }
    }
  }
}
