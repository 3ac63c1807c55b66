//! The test of limits again, in a virtual machine that has no other work. Tests start in the order of their names, so
//! this one is the last, and no other waits for it.

use std::process::Command;

use crate::support::*;

#[test]
fn limits_hold_on_cgroup_v2() {
    // On a share of a core, the emulated machine is too slow for Nomad's timeouts and ours.
    let _alone = CORES.write();
    let scratch = tempfile::tempdir().unwrap();
    let nomad = peer(&["nomad"]);
    let keeper = std::env::var("KEEPER_TEST_BIN").unwrap_or(KEEPER.into());
    let tests = std::env::current_exe().unwrap();
    let test = format!(
        "{INSIDE}=1 KEEPER_BIN={keeper} NOMAD_BIN={nomad} CONSUL_BIN=/none/consul {} limits::limits_hold::default --exact --nocapture",
        tests.display()
    );
    let mut boot = Command::new(project("scripts/virtual-machine"));
    boot.arg(scratch.path()).arg(test).args([&keeper, &nomad, &project("scripts/cluster")]).arg(tests);
    let console = run(boot.args(["bash", "curl", "ip", "jq", "realpath", "ss"]));
    assert_says(&console, "the limits hold on cgroup v2");
    assert_says(&console, "1 passed");
}
