//! The commands of `docs/install.md`, as printed, for each way to get the binary.

use std::fs;

use crate::support::*;

/// The test is root already, has no systemd, and keeps what it installs in its own mounts.
const PREAMBLE: &str = r#"
sudo() { "$@"; }
systemctl() { [[ $* == 'restart nomad' ]] && $CLUSTER stop /run/c nomad && $CLUSTER start /run/c nomad; }
export DPKG_ROOT=/run/root DPKG_DEB_COMPRESSOR_LEVEL=0 PATH=$PATH:/run/root/usr/bin:/usr/local/bin:/usr/sbin:/sbin
"#;

/// The one block of commands that has this text.
fn printed(text: &str) -> String {
    let manual = fs::read_to_string(project("docs/install.md")).unwrap();
    let blocks = manual.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let found = Vec::from_iter(blocks.filter(|block| block.contains(text)));
    assert_eq!(found.len(), 1, "{text}");
    found[0].into()
}

#[track_caller]
fn run_in(cluster: &Cluster, dir: &str, commands: &str) -> String {
    let mut bash = cluster.cli("bash");
    bash.current_dir(dir).env("CLUSTER", project("scripts/cluster"));
    for name in ["NOMAD_BIN", "CONSUL_BIN", "KEEPER_BIN"] {
        bash.env(name, std::env::var(name).unwrap());
    }
    run(bash.args(["-ec", &format!("{PREAMBLE}{commands}")]))
}

/// A Consul and a Nomad that know nothing of keeper, at the manual's paths.
fn bare_cluster(setup: Setup) -> Cluster {
    let cluster = setup.file("nomad.d/keeper.hcl", "").empty();
    shell(&format!(
        "mkdir -p /run/c/plugins /run/root/var/lib/dpkg {dist} /run/elsewhere
        for dir in /opt /usr/local/bin {dist}; do mount -t tmpfs -o mode=755 tmpfs $dir; done
        mkdir -p /opt/nomad/data && ln -s /run/c/plugins /opt/nomad/data
        cp -a /etc /run/etc && mount --bind /run/etc /etc && ln -sfT /run/c/nomad.d /etc/nomad.d",
        dist = project("target/dist")
    ));
    for agent in ["consul", "nomad"] {
        cluster.start(agent);
    }
    cluster
}

/// From `setup` on. `dir` has the examples, and is outside the checkout.
fn follow_the_manual(cluster: &Cluster, dir: &str) {
    let run = |commands: &str| run_in(cluster, dir, commands);
    cluster.add_printed_blocks(&run(&printed("keeper setup")));
    cluster.stop("nomad-server", "INT");
    assert_says(&run(&printed("systemctl")), "the plugin takes these options");

    let example = printed("nomad job run");
    let (submit, rest) = example.split_once('\n').unwrap();
    run(submit);
    let alloc = cluster.allocs("processes", 1).remove(0);
    for task in ["web", "worker"] {
        alloc.await_lines(task, 1);
    }
    assert_says(&run(&rest.replace("ALLOC_ID", &alloc.id)), "replaced; the new accessor");

    // The demo's main path, after an upgrade to the same file.
    let daemon = cluster.daemon_pid();
    run(&printed("# On each client"));
    until(|| cluster.daemon_pid() != daemon);
    let token = alloc.revoke("web");
    let signalled = "rereading /secrets/consul_token";
    assert_eq!(alloc.await_lines("web", 3), ["started", signalled, signalled]);
    assert_eq!(alloc.lines("worker"), ["started"]);
    assert_eq!(cluster.consul.token(&token).unwrap()["ExpirationTime"], Json::Null);
    cluster.stop_job("processes");
    cluster.await_clean();
}

e2e!(the_deb_leads_to_a_kept_token);
fn the_deb_leads_to_a_kept_token(setup: Setup) {
    let cluster = bare_cluster(setup);
    run_in(&cluster, &project(""), &printed("dpkg"));
    run_in(&cluster, &project("target/dist"), "sha256sum -c SHA256SUMS");
    follow_the_manual(&cluster, "/run/root/usr/share/doc/nomad-driver-keeper");
}

e2e!(the_tarball_leads_to_a_kept_token);
fn the_tarball_leads_to_a_kept_token(setup: Setup) {
    let cluster = bare_cluster(setup);
    run_in(&cluster, &project(""), "scripts/package /run/elsewhere");
    run_in(&cluster, "/run/elsewhere", &printed("tar xf"));
    follow_the_manual(&cluster, &shell("ls -d /run/elsewhere/*/"));
}

mod cargo_install_leads_to_a_kept_token {
    #[test]
    #[ignore = "scripts/test --full runs it"]
    fn default() {
        crate::support::isolated("default", super::cargo_install_leads_to_a_kept_token);
    }
}
fn cargo_install_leads_to_a_kept_token(setup: Setup) {
    let cluster = bare_cluster(setup);
    // Cargo needs the network, so `scripts/test` has run the first line.
    let home = std::env::var("KEEPER_INSTALL_HOME").unwrap();
    let commands = printed("cargo install");
    run_in(&cluster, "/run", &format!("HOME={home}\n{}", commands.split_once('\n').unwrap().1));
    shell(&format!("cp -r {} /run/elsewhere", project("plugin-spec")));
    follow_the_manual(&cluster, "/run/elsewhere");
}
