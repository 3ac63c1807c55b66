//! What a task's root takes from the host, and where that ends.

use crate::support::storage::{host_volumes, mount, template, volume};
use crate::support::*;

fn idle() -> Task {
    Task::script("t", "exec sleep 999").anonymous()
}

/// Gives the test an `/etc` that it may change, as on a host with systemd-resolved and no user 101.
fn use_own_etc() {
    shell(
        "cp -a /etc /run/etc && mount --bind /run/etc /etc && mkdir -p /run/systemd/resolve && cd /run/systemd/resolve
        echo nameserver 127.0.0.53 > stub-resolv.conf; echo nameserver 192.0.2.1 > resolv.conf
        ln -sf $PWD/stub-resolv.conf /etc/resolv.conf; ln -sf ../usr/share/zoneinfo/Europe/Oslo /etc/localtime
        sed -i '/^[^:]*:[^:]*:101:/d' /etc/passwd",
    );
}

e2e!(a_task_follows_the_hosts_files_and_changes_none);
fn a_task_follows_the_hosts_files_and_changes_none(setup: Setup) {
    use_own_etc();
    shell(
        "mount -t tmpfs -o mode=755 tmpfs /usr/share/zoneinfo; install -D -m 644 /dev/null /usr/share/zoneinfo/Europe/Oslo",
    );
    let volumes = host_volumes(&["v"]);
    shell("mkdir /run/volumes/v/later /run/shown; chmod 777 /run/shown");
    let cluster = setup
        .plugin("log_collection = \"driver\"\nallow_root = true\nunveil_by_task = true")
        .file("nomad.d/volumes.hcl", &volumes)
        .start();
    let with_volume = |name, task: Task| cluster.run_group(name, &volume("v"), &[task]);
    let own_files = template("usr/bin/env", "755", "#!/bin/sh\necho own\n")
        + &template("usr/share/a/b", "644", "b")
        + &template("usr/c", "644", "c");
    let root = with_volume(
        "root",
        idle().with(&mount("/usr/keeper-data", "")).with(&own_files).with("user = \"root\""),
    );
    let follows = with_volume("follows", idle().with(&mount("/v", "propagation_mode = \"host-to-task\"")));
    let both_ways =
        with_volume("both-ways", idle().with(&mount("/v", "propagation_mode = \"bidirectional\"")));
    let labelled = with_volume("labelled", idle().with(&mount("/v", "selinux_label = \"Z\"")));
    let bridged =
        cluster.run_group("bridged", "network { mode = \"bridge\" }", &[idle().with("user = \"101\"")]);
    let low_port = "network {\nport \"http\" { static = 80 }\n}";
    let dropped = idle().named("dropped").config("cap_drop = [\"all\"]\nunveil = [\"r:/run/shown\"]");
    let listener = cluster.run_group("listener", low_port, &[idle(), dropped]);
    for alloc in [&root, &follows, &bridged, &listener] {
        alloc.await_state("t", "running");
    }
    listener.await_state("dropped", "running");
    assert_says(&both_ways.failure("t"), "set propagation_mode = \"host-to-task\"");
    assert_says(&labelled.failure("t"), "remove selinux_label");

    shell("mount -t tmpfs tmpfs /run/volumes/v/later && touch /run/volumes/v/later/file");
    assert_eq!(follows.sh("t", "ls /v/later"), "file");
    assert_eq!(root.sh("t", "ls /usr/keeper-data/later; /usr/bin/env; /usr/bin/id -u"), "own\n0");
    for path in [
        "/usr/new",
        "/usr/bin/new",
        "/usr/bin/id",
        "/usr/lib/new",
        "/usr/share/new",
        "/etc/hosts",
        "/sys/class/net/lo/mtu",
    ] {
        assert_says(&root.sh("t", &format!("touch {path}")), "Read-only file system");
    }
    assert_eq!(root.sh("t", "touch /usr/keeper-data/new"), "");
    assert_eq!(shell("test -e /usr/keeper-data || /usr/bin/env echo untouched"), "untouched");
    assert_eq!(
        root.sh("t", "find /sys/firmware /sys/kernel/debug /run /var/tmp -mindepth 1 2>/dev/null"),
        ""
    );
    assert_says(&listener.sh("dropped", "touch /run/shown/new"), "Read-only file system");

    let capabilities = "grep CapEff /proc/self/status | cut -f2";
    assert_eq!(listener.sh("t", capabilities), "0000000000000400");
    assert_eq!(listener.sh("dropped", capabilities), "0000000000000000");
    assert_eq!(bridged.sh("t", "id -u; ls /sys/class/net | grep -x -e eth0 -e nomad"), "101\neth0");
    assert_eq!(follows.sh("t", "readlink /etc/localtime"), "/usr/share/zoneinfo/Europe/Oslo");

    let names = "cat /etc/resolv.conf; grep -c renamed /etc/hosts";
    assert_eq!(follows.sh("t", names), "nameserver 127.0.0.53\n0");
    assert_eq!(bridged.sh("t", names), "nameserver 192.0.2.1\n0");
    shell(
        "replace() { echo \"$2\" > $1.new; mv $1.new $1; }; replace /etc/hosts \"$(cat /etc/hosts) renamed\"
        replace /etc/resolv.conf 'nameserver 127.0.0.54'; replace /run/systemd/resolve/resolv.conf 'nameserver 192.0.2.2'",
    );
    until_eq(|| follows.sh("t", names), "nameserver 127.0.0.54\n1".into());
    until_eq(|| bridged.sh("t", names), "nameserver 192.0.2.2\n1".into());

    let daemon = cluster.freeze_daemon();
    shell("echo nameserver 127.0.0.55 > /etc/resolv.conf");
    cluster.kill_daemon_now(daemon);
    until_eq(|| follows.sh("t", names), "nameserver 127.0.0.55\n1".into());
}
