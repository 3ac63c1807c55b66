//! The same jobs under Nomad's `exec` driver and under this one.

use std::fs;

use crate::support::storage::{deploy, host_volumes, mount, template, volume};
use crate::support::*;

/// `exec` would copy gigabytes for each task. BusyBox's shell has all that the cases run built in.
const SMALL_CHROOT: &str = r#"chroot_env {
"/usr/bin/busybox" = "/usr/bin/busybox"
"/etc/passwd" = "/etc/passwd"
"/etc/hosts" = "/etc/hosts"
"/etc/mtab" = "/etc/mtab"
"/run/www/app" = "/run"
"/run/www/empty" = "/var/tmp"
}"#;
const DRIVERS: [&str; 2] = ["exec", "keeper"];

/// In `group`, DRIVER and LOW_PORT stand for a volume and a port that differ between the drivers.
#[derive(Default)]
struct Case {
    name: &'static str,
    group: String,
    task: String,
    prestart: Option<&'static str>,
    script: &'static str,
    prints: &'static str,
    /// Run by a second version of the job, with what that prints.
    update: Option<(&'static str, &'static str)>,
}

fn file_cases() -> Vec<Case> {
    vec![
        Case {
            name: "private-data-on-a-volume",
            group: volume("DRIVER"),
            task: mount("/data", ""),
            script: "mkdir -m 700 /data/db && echo one > /data/db/file",
            update: Some(("echo two >> /data/db/file; cat /data/db/file", "one two")),
            ..Case::default()
        },
        Case {
            name: "sticky-disk",
            group: "ephemeral_disk { sticky = true }".into(),
            script: "echo one | tee /alloc/data/state > /local/state",
            update: Some((
                "for f in /alloc/data/state /local/state; do echo two >> $f; cat $f; done",
                "one two one two",
            )),
            ..Case::default()
        },
        Case {
            name: "directory-of-a-prestart-task",
            prestart: Some("mkdir /alloc/data/db"),
            script: "echo written > /alloc/data/db/file; cat /alloc/data/db/file",
            prints: "written",
            ..Case::default()
        },
        Case {
            name: "private-templates",
            task: template("local/app/conf", "600", "read\n")
                + &template("secrets/key", "400", "secret\n")
                + &template("local/run", "700", "#!/usr/bin/busybox sh\necho ran\n"),
            script: "cat /local/app/conf /secrets/key; /local/run; touch /local/app/new; chmod 640 /local/app/conf",
            prints: "read secret ran",
            ..Case::default()
        },
        Case {
            name: "artifacts",
            task: "artifact {\nsource = \"http://127.0.0.1:8099/app.tar.gz\"\nchown = true\n}\n\
                artifact {\nsource = \"http://127.0.0.1:8099/app.tar.gz\"\ndestination = \"local/plain\"\n}"
                .into(),
            script: "for d in /local/app /local/plain/app; do cat $d/file; mv $d/file $d/moved; done",
            prints: "packed packed",
            ..Case::default()
        },
    ]
}

fn root_cases() -> Vec<Case> {
    let volume_at = |name, destination, script| Case {
        name,
        group: volume("files"),
        task: mount(destination, "read_only = true"),
        script,
        prints: "mounted",
        ..Case::default()
    };
    let listens = "httpd -p 127.0.0.1:$NOMAD_PORT_http && echo listening";
    vec![
        volume_at("volume-in-usr", "/usr/local/app-data", "cat /usr/local/app-data/file"),
        volume_at("volume-at-etc", "/etc", "cat /etc/file"),
        volume_at("volume-in-var-run", "/var/run/app", "cat /var/run/app/file"),
        Case {
            name: "templates-at-absolute-paths",
            task: template("etc/app.conf", "600", "conf\n")
                + &template("etc/hosts", "644", "hosts\n")
                + &template("opt/app/conf", "644", "opt\n")
                + &template("usr/local/bin/x", "755", "#!/usr/bin/busybox sh\necho ran\n"),
            script: "cat /etc/app.conf /etc/hosts /opt/app/conf; /usr/local/bin/x; grep -c ^root: /etc/passwd",
            prints: "conf hosts opt ran 1",
            ..Case::default()
        },
        Case {
            name: "standard-paths",
            script: "cat /sys/class/net/lo/type; ls -d /sys/devices/system/cpu/online; touch /var/tmp/x /run/x.pid; grep -cm1 ' /proc ' /etc/mtab",
            prints: "772 /sys/devices/system/cpu/online 1",
            ..Case::default()
        },
        Case {
            name: "low-port",
            group: "network {\nport \"http\" { static = LOW_PORT }\n}".into(),
            script: listens,
            prints: "listening",
            ..Case::default()
        },
        Case {
            name: "low-port-in-a-bridge",
            group: "network {\nmode = \"bridge\"\nport \"http\" { to = 80 }\n}".into(),
            script: listens,
            prints: "listening",
            ..Case::default()
        },
        Case {
            name: "terminals-memory-and-streams",
            script: "echo a > /dev/shm/x; cat /dev/shm/x; ls /dev/pts/ptmx; echo b | cat /dev/fd/0; head -c3 /dev/urandom | wc -c",
            prints: "a /dev/pts/ptmx b 3",
            ..Case::default()
        },
        Case {
            name: "dns-block",
            group: "network {\ndns {\nservers = [\"192.0.2.53\"]\nsearches = [\"example\"]\n}\n}".into(),
            script: "grep -E '^(nameserver|search)' /etc/resolv.conf | sort",
            prints: "nameserver 192.0.2.53 search example",
            ..Case::default()
        },
        Case {
            name: "named-user",
            task: template("secrets/key", "600", "secret\n") + "user = \"daemon\"",
            script: "id -un; cat /secrets/key",
            prints: "daemon secret",
            ..Case::default()
        },
    ]
}

impl Case {
    fn deploy<'a>(&self, cluster: &'a Cluster, driver: &'static str, script: &str) -> Alloc<'a> {
        let task = |name, script: &str| {
            let task =
                Task::program(name, "/usr/bin/busybox", &["sh", "-c", script]).anonymous().driver(driver);
            task.with("resources {\ncpu = 1000\nmemory = 64\n}\nkill_signal = \"SIGKILL\"")
        };
        // To a file, so that no case depends on when logs are flushed.
        let main =
            format!("({script}) > /alloc/tmp/draft 2>&1; mv /alloc/tmp/draft /alloc/tmp/out; exec sleep 999");
        let mut tasks = vec![task("t", &main).with(&self.task)];
        if let Some(script) = self.prestart {
            tasks.push(task("first", script).lifecycle("prestart", false));
        }
        let low_port = if driver == "exec" { "81" } else { "80" };
        let more = self.group.replace("DRIVER", driver).replace("LOW_PORT", low_port);
        deploy(cluster, &format!("{}-{driver}", self.name), &more, &tasks)
    }
}

/// The words that the script printed, or why the task did not run.
fn outcome(alloc: &Alloc) -> String {
    until(|| alloc.path("alloc/tmp/out").exists() || alloc.state("t")["State"] == "dead");
    match fs::read_to_string(alloc.path("alloc/tmp/out")) {
        Ok(output) => Vec::from_iter(output.split_whitespace()).join(" "),
        Err(_) => alloc.failure("t"),
    }
}

e2e!(a_job_does_what_it_does_under_exec);
fn a_job_does_what_it_does_under_exec(setup: Setup) {
    let volumes = host_volumes(&["exec", "keeper", "files"]);
    shell(
        "mkdir -p /run/www/{app,empty} && cd /run/www && echo packed > app/file && chmod 600 app/file && tar czf app.tar.gz app
        echo mounted > /run/volumes/files/file; busybox httpd -p 127.0.0.1:8099 >/dev/null 2>&1",
    );
    let cluster = setup
        .driver_logs()
        .file("nomad.d/volumes.hcl", &volumes)
        .file("nomad.d/chroot.hcl", &format!("client {{\n{SMALL_CHROOT}\n}}"))
        .start();

    let mut cases = file_cases();
    cases.extend(root_cases());
    let mut differences = Vec::new();
    // One case at a time: many starts of `exec` at once hold up all others on a small machine.
    for case in &cases {
        let mut versions = vec![(case.script, case.prints)];
        versions.extend(case.update);
        for (script, expected) in versions {
            for (driver, alloc) in DRIVERS.map(|driver| (driver, case.deploy(&cluster, driver, script))) {
                let seen = outcome(&alloc);
                if seen != expected {
                    differences
                        .push(format!("{} on {driver}: expected {expected:?}, but got {seen:?}", case.name));
                }
            }
        }
    }
    assert!(differences.is_empty(), "{differences:#?}");
}
