//! Links that a task plants for Nomad or for the driver to follow as root.

use std::fs;

use crate::support::*;

/// Each succeeds only if the task can put a link where Nomad later follows one.
const SWAPS: [&str; 9] = [
    "mv /alloc/logs /alloc/old-logs",
    "mv /alloc/data /alloc/old-data",
    "mv /alloc/tmp /alloc/old-tmp",
    "mv local old-local",
    "mv tmp old-tmp",
    "ln -sfT /run/canary alloc",
    "rm -rf dev; ln -sT /run/canary dev",
    "rm -rf proc; ln -sT /run/canary proc",
    "rm secrets/.nomad-mount",
];

/// The swaps that this task can make.
pub fn possible_swaps(alloc: &Alloc, task: &str) -> Vec<&'static str> {
    let is_possible = |swap: &&str| {
        let outcome = alloc.sh(task, &format!("if ({swap}) 2>/dev/null; then echo yes; else echo no; fi"));
        outcome != "no"
    };
    SWAPS.into_iter().filter(is_possible).collect()
}

e2e!(nomad_follows_no_link_of_a_tasks);
fn nomad_follows_no_link_of_a_tasks(setup: Setup) {
    shell("mkdir /run/canary && touch /run/canary/log /run/canary/jwt");
    let is_written = |name: &str| fs::metadata(format!("/run/canary/{name}")).unwrap().len() > 0;
    let cluster = setup.start();
    let flood = "ln -s /run/canary/log /alloc/logs/log.stdout.1; seq 300000 > /dev/stdout; exec sleep 999";
    let logger = Task::script("log", flood).anonymous().with("logs { max_file_size = 1 }");
    let logger = cluster.run("log", &[logger]);
    let planter = Task::script("jwt", "ln -sf /run/canary/jwt secrets/nomad_consul.jwt; exec sleep 999");
    let planter = cluster.run("jwt", &[planter]);
    let swapper = cluster.run("swap", &[Task::script("t", "exec sleep 999").anonymous()]);
    swapper.await_state("t", "running");

    // The guards leave a task its own links, and its renames within a directory that it was given.
    let ordinary = "echo a > secrets/a && ln -s a secrets/b && cat secrets/b && touch /alloc/tmp/f g && \
        /usr/bin/python3 -c \"import os; os.rename('/alloc/tmp/f', '/alloc/data/f'); os.rename('g', 'local/g')\"";
    assert_eq!(swapper.sh("t", ordinary), "a");

    let mut reached = possible_swaps(&swapper, "t");
    until(|| logger.log("log", "stdout").ends_with("300000\n"));
    let is_refusal = |line: &str| line.contains("[ERROR]") && line.contains("nomad_consul.jwt");
    until(|| is_written("jwt") || cluster.log().lines().any(is_refusal));
    reached.extend(["log", "jwt"].into_iter().filter(|name| is_written(name)));
    assert_eq!(reached, [""; 0]);
    assert!(planter.path("jwt/secrets/nomad_consul.jwt").is_symlink());

    // Nomad can still clean up after the guards.
    cluster.stop_job("swap");
    swapper.await_state("t", "dead");
    until(|| {
        let _ = cluster.try_nomad("GET", &format!("client/allocation/{}/gc", swapper.id), Json::Null);
        !swapper.path("").exists()
    });
}

e2e!(a_secrets_directory_that_is_no_mount_is_guarded_too);
fn a_secrets_directory_that_is_no_mount_is_guarded_too(setup: Setup) {
    let cluster = setup.start();
    let alloc = cluster.run("rebooted", &[Task::script("t", "exec sleep 999").anonymous()]);
    alloc.await_state("t", "running");
    // As after a reboot.
    shell(&format!("umount --lazy {0} && chmod 777 {0}", alloc.path("t/secrets").display()));
    alloc.restart("t");
    assert_eq!(
        alloc.sh("t", "ln -s /etc/passwd secrets/link && test -s secrets/link && echo followed"),
        "followed"
    );
    let error = fs::read(alloc.path("t/secrets/link")).map(drop).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::ELOOP));
}

e2e!(a_path_that_is_swapped_after_its_check_is_not_mounted);
fn a_path_that_is_swapped_after_its_check_is_not_mounted(setup: Setup) {
    shell("mkdir -p /run/shared/data");
    let proxy = Proxy::start();
    let options = "unveil_by_task = true\nconsul { address = \"127.0.0.1:8600\" }";
    let cluster = setup.plugin(options).start();
    // The login comes after the check and before the mount.
    proxy.handle(|request| {
        if request.is("acl/login") {
            shell("rm -r /run/shared/data && ln -s /run/c/nomad/alloc /run/shared/data");
        }
        request.forward()
    });
    let task =
        Task::script("t", "ls /run/shared/data/$NOMAD_ALLOC_ID").config("unveil = [\"r:/run/shared/data\"]");
    let alloc = cluster.run("swapped", &[task]);
    let failure = alloc.failure("t");
    assert_eq!(alloc.log("t", "stdout"), "");
    assert_says(&failure, "a link has taken the place of \"/run/shared/data\"");
}
