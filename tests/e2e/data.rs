//! Files that outlive a task, and the limits of what is done to keep them usable.

use std::process::Command;

use crate::support::storage::{deploy, host_volumes, mount, volume};
use crate::support::*;

/// Adds its version to a table, and prints all that are there.
fn postgres(data_dir: &str, version: usize) -> Task {
    let script = format!(
        "set -e; export PATH=/run/programs/postgresql/bin:$PATH PGDATA={data_dir} PGHOST=/tmp
        test -e $PGDATA || initdb --no-sync >&2
        pg_ctl start -o \"-k /tmp -c listen_addresses= -c fsync=off\" >&2
        trap 'pg_ctl stop >&2; exit' INT TERM
        psql postgres -Atq -c 'create table if not exists t (v int); insert into t values ({version})' \\
          -c \"select string_agg(v::text, ' ' order by v) from t\"
        sleep 999 & wait"
    );
    Task::script("t", &script).anonymous().with("resources { memory = 512 }\nkill_timeout = \"30s\"")
}

e2e!(postgres_keeps_its_data_from_the_last_release_on);
fn postgres_keeps_its_data_from_the_last_release_on(setup: Setup) {
    let programs = run(Command::new(project("scripts/programs")).arg("postgresql"));
    shell(&format!("mkdir -p /run/programs/postgresql && mount --bind {programs} /run/programs/postgresql"));
    let cluster = setup
        .plugin("unveil_paths = [\"rx:/run/programs/postgresql\"]")
        .file("nomad.d/volumes.hcl", &host_volumes(&["old", "new"]))
        .empty();
    cluster.install(&last_release());
    cluster.script("up", &[]);
    let on_volume = |name: &str, version| {
        deploy(&cluster, name, &volume(name), &[postgres("/data/db", version).with(&mount("/data", ""))])
    };
    let on_sticky_disk = |version| {
        deploy(&cluster, "sticky", "ephemeral_disk { sticky = true }", &[postgres("/alloc/data/db", version)])
    };
    let rows =
        |allocs: &[Alloc]| Vec::from_iter(allocs.iter().map(|alloc| alloc.await_lines("t", 1).concat()));
    assert_eq!(rows(&[on_volume("old", 0), on_sticky_disk(0)]), ["0", "0"]);
    let owners = "find /run/volumes/old -maxdepth 1 -printf '%U %m '";
    let before = shell(owners);

    cluster.stop("nomad", "INT");
    cluster.install(&std::env::var("KEEPER_BIN").unwrap());
    cluster.start("nomad");
    assert_eq!(rows(&[on_volume("new", 1), on_volume("old", 1), on_sticky_disk(1)]), ["1", "0 1", "0 1"]);
    assert_eq!(
        rows(&[on_volume("new", 2), on_volume("old", 2), on_sticky_disk(2)]),
        ["1 2", "0 1 2", "0 1 2"]
    );

    // By now the node has forgotten the job.
    let last = cluster.allocs("new", 1).remove(0);
    cluster.stop_job("new");
    last.await_state("t", "dead");
    until(|| {
        let _ = cluster.try_nomad("GET", &format!("client/allocation/{}/gc", last.id), Json::Null);
        !last.path("").exists()
    });
    assert_eq!(rows(&[on_volume("new", 3)]), ["1 2 3"]);
    assert_eq!(shell(owners), before);
}

e2e!(a_task_gets_its_own_files_and_no_others);
fn a_task_gets_its_own_files_and_no_others(setup: Setup) {
    let volumes = host_volumes(&["operators", "from-exec", "read-only", "mixed"]);
    shell(
        "cd /run/volumes; private() { mkdir -m 700 $1; echo data > $1/file; chown -R $2:$2 $1; }
        private operators/root 0; private operators/daemon 1; private from-exec/db 65534; private read-only/db 80001
        private mixed/a 80002; private mixed/b 80003; echo host > /run/canary; chmod 600 /run/canary",
    );
    let cluster = setup.driver_logs().file("nomad.d/volumes.hcl", &volumes).start();
    let on_volumes = || shell("find /run/volumes -printf '%p %U:%G %m\\n' | sort");
    let before = on_volumes();
    let idle = |name| Task::script(name, "exec sleep 999").anonymous().with("kill_signal = \"SIGKILL\"");
    let with_volume =
        |name, more| cluster.run_group(name, &volume(name), &[idle("t").with(&mount("local/v", more))]);
    let operators = with_volume("operators", "");
    let read_only = with_volume("read-only", "read_only = true");
    let mixed = with_volume("mixed", "");
    let from_exec = cluster.run_group(
        "from-exec",
        &volume("from-exec"),
        &[
            Task::script("first", "mkdir /alloc/data/db").anonymous().lifecycle("prestart", false),
            idle("t").with(&mount("local/v", "")),
        ],
    );
    cluster.nomad("PUT", "var/nomad/jobs/own", json!({"Items": {"a": "first"}}));
    let template = "template {\ndata = \"{{ with nomadVar `nomad/jobs/own` }}{{ .a }}{{ end }}\"\n\
        destination = \"local/conf\"\nperms = \"600\"\nchange_mode = \"noop\"\n}";
    let own = cluster.run("own", &[idle("t").with(template)]);
    for alloc in [&operators, &read_only, &mixed, &from_exec, &own] {
        alloc.await_state("t", "running");
    }

    for path in ["root", "daemon"] {
        assert_says(&operators.sh("t", &format!("cat local/v/{path}/file")), "Permission denied");
    }
    assert_says(&read_only.sh("t", "cat local/v/db/file"), "Permission denied");
    assert_eq!(from_exec.sh("t", "id -un; cat local/v/db/file; touch /alloc/data/db/new"), "nobody\ndata");
    assert_eq!(mixed.sh("t", "cat local/v/a/file"), "data");
    mixed.await_event("t", "set user = \"nomad-80003\"");
    assert_eq!(on_volumes(), before);

    cluster.nomad("PUT", "var/nomad/jobs/own", json!({"Items": {"a": "second"}}));
    until_eq(|| own.read("t/local/conf"), "second".into());
    assert_eq!(own.sh("t", "cat local/conf"), "second");

    let owner = own.sh("t", "id -u");
    let claim = format!("template {{\ndata = \"x\"\ndestination = \"../alloc/data/x\"\nuid = {owner}\n}}");
    let claimant =
        cluster.run("claimant", &[idle("t").with(&claim).with(&format!("user = \"nomad-{owner}\""))]);
    claimant.await_state("t", "running");
    assert_ne!(claimant.sh("t", "id -u"), owner);
    assert_eq!(claimant.sh("t", "echo y >> /alloc/data/x; cat /alloc/data/x"), "xy");

    // The test plays Nomad, and a sibling that runs as root.
    let in_alloc = |script: &str| shell(&format!("cd {} && {script}", own.path("").display()));
    in_alloc(
        "ln /run/canary t/local/hard; ln -s /run/canary t/local/soft; ln -s /run/volumes t/local/dir
        install -m 6755 /bin/true t/local/set-uid; touch alloc/data/siblings t/private/vault_token",
    );
    own.restart("t");
    assert_eq!(in_alloc("stat -c %u /run/canary alloc/data/siblings t/private/vault_token | xargs"), "0 0 0");
    assert_eq!(in_alloc("stat -c '%u %a' t/local/set-uid"), own.sh("t", "echo $(id -u) 755"));
    assert_says(&own.sh("t", "chown 0 local/set-uid"), "Operation not permitted");
    assert_eq!(on_volumes(), before);
}
