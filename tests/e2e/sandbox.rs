//! What a task can and cannot reach, and what it can do to the plugin through its own files.

use std::fs;
use std::process::Command;

use crate::links::possible_swaps;
use crate::support::*;

e2e!(a_task_reaches_nothing_of_anothers, v1_7_7, v1_11_3);
fn a_task_reaches_nothing_of_anothers(setup: Setup) {
    let cluster = setup.file("nomad.env", "AGENT_SECRET=s3cret").start();
    let task = |name, user| Task::listener(name).with(user);
    let stranger = cluster.run("stranger", &[task("t", "")]);
    for (job, user) in [("dynamic", ""), ("same", "user = \"nobody\"")] {
        let alloc = cluster.run(job, &[task("t", user), task("sibling", user)]);
        let victims = [(&alloc, "sibling"), (&stranger, "t")];
        alloc.await_state("t", "running");
        alloc.await_lines("t", 1);
        victims.iter().for_each(|(owner, name)| _ = owner.await_state(name, "running"));
        let mut paths = Vec::from_iter(
            shell("ls /run/keeper-*.sock; find /run/c/keeper -not -name '.*'").lines().map(String::from),
        );
        for (owner, name) in victims {
            let pid = shell(&format!("cat /proc/{0}/task/{0}/children", owner.supervisor(name)));
            let files = ["consul_token", "nomad_consul.jwt"]
                .map(|file| owner.path(&format!("{name}/secrets/{file}")));
            paths.extend(
                files
                    .map(|path| path.display().to_string())
                    .into_iter()
                    .chain([format!("/proc/{pid}/environ")]),
            );
        }
        assert!(paths.iter().all(|path| fs::exists(path).unwrap()));
        paths.extend(
            ["../sibling/secrets", "/alloc/../sibling", "/proc/1/root/run", "/proc/1/fd/3/."]
                .map(String::from),
        );
        assert_eq!(
            alloc.sh("t", &format!("for p in {}; do test -e $p && echo $p; done", paths.join(" "))),
            ""
        );

        let environments = alloc.sh("t", "cat /proc/*/environ");
        assert!(environments.contains(&alloc.token("t")) && !environments.contains("s3cret"));
        assert!(victims.iter().all(|(owner, name)| !environments.contains(&owner.token(name))));
        assert_eq!(alloc.sh("t", "ls /proc/self/fd | wc -l"), "4");
        assert_eq!(
            alloc.sh("t", "grep -E '^(Cap|NoNewPrivs)' /proc/self/status | cut -f2 | sort -u"),
            "0000000000000000\n1"
        );
        assert_eq!(alloc.sh("t", "id -u"), alloc.sh("sibling", "id -u"));
        assert_ne!(alloc.sh("t", "id -u"), stranger.sh("t", "id -u"));
        assert_ne!(
            alloc.sh("t", "readlink /proc/self/ns/ipc"),
            alloc.sh("sibling", "readlink /proc/self/ns/ipc")
        );

        alloc.sh("t", "kill -HUP -1");
        until_eq(|| alloc.notices("t"), 1);
        assert!(victims.iter().all(|(owner, name)| owner.notices(name) == 0));
    }
    assert_eq!(cluster.attribute("sandbox"), "full");
    let on_host =
        format!("findmnt -rno TARGET | grep -F {} | xargs -n1 basename | sort | xargs", stranger.id);
    assert_eq!(shell(&on_host), "private secrets", "a sandbox's mounts reach the host");
}

e2e!(planted_files_reach_nothing_and_block_nobody);
fn planted_files_reach_nothing_and_block_nobody(setup: Setup) {
    let proxy = Proxy::start();
    let cluster = setup.proxied("").start();
    let bystander = cluster.run("bystander", &[Task::signalled("t")]);
    // The task's user may write it, since the kernel allows no other hard link.
    let plant = |how: &str, path: &str| match how {
        "symlink" => format!("ln -s /run/canary/file {path}"),
        "parent" => format!("ln -s /run/canary {path}"),
        "hard" => format!("echo CAN''ARY > {path}.twin && ln {path}.twin {path}"),
        "fifo" => format!("mkfifo {path}"),
        _ => format!("truncate -s 100G {path}"),
    };
    shell("mkdir /run/canary && echo CANARY > /run/canary/file");
    let targets = [
        "secrets/consul_token",
        "secrets/consul.env",
        "secrets/nomad_consul.jwt",
        "/alloc/logs/.t.stdout.fifo",
    ];
    let cases =
        targets.into_iter().flat_map(|path| ["symlink", "hard", "fifo", "huge"].map(|how| (path, how)));
    let cases = Vec::from_iter(cases.chain([("local/dir", "parent")]));
    let task = Task::listener("t")
        .jwt_ttl("1h")
        .on_hup("file {\ndestination = \"local/dir/file\"\ndata = \"{{token}}\"\n}");
    let allocs = cluster.run_many("hostile", cases.len(), task);

    for (alloc, (path, how)) in allocs.iter().zip(&cases) {
        alloc.await_state("t", "running");
        let old = alloc.token("t");
        if let Some(name) = path.strip_prefix("/alloc/logs/") {
            // Only a task of another driver can write there, and the test plays one.
            let logs = alloc.path("alloc/logs");
            shell(&format!("cd {} && rm {name} && {}", logs.display(), plant(how, name)));
        } else {
            assert_eq!(alloc.sh("t", &format!("rm -r {path} && {}", plant(how, path))), "");
        }
        cluster.consul.revoke(&old);
    }
    for (alloc, (path, how)) in allocs.iter().zip(&cases) {
        if path.ends_with(".jwt") || *how == "parent" {
            assert_says(&alloc.await_event("t", "degraded"), "remove it");
        } else if path.ends_with(".fifo") {
            // A FIFO of its own is as good as Nomad's; anything else is refused at the next start.
            cluster.nomad("POST", &format!("client/allocation/{}/restart", alloc.id), json!({}));
            if *how == "fifo" {
                until_eq(|| alloc.count_events("t", "type=Started"), 2);
            } else {
                assert_says(&alloc.failure("t"), ".t.stdout.fifo\" is not a FIFO of its own");
            }
        } else {
            until_eq(|| alloc.notices("t"), 1);
            assert_eq!(cluster.consul.owner(&alloc.token("t")), "t");
        }
        if *how == "hard" && path.starts_with("secrets") {
            assert_eq!(alloc.read(&format!("t/{path}.twin")), "CANARY\n");
        }
    }
    bystander.revoke("t");
    until_eq(|| bystander.notices("t"), 1);
    assert_eq!(shell("ls -A /run/canary; cat /run/canary/file"), "file\nCANARY");
    assert!(!format!("{}{:?}", cluster.log(), proxy.seen("")).contains("CANARY"));
}

e2e!(ordinary_programs_run_under_the_defaults);
fn ordinary_programs_run_under_the_defaults(setup: Setup) {
    let volumes =
        ["rw", "ro"].map(|name| format!("host_volume {name:?} {{ path = \"/run/volume\" }}\n")).concat();
    shell("mkdir -m 777 /run/volume && echo kept > /run/volume/file && cp $CONSUL_BIN /run/volume/consul");
    // A pinned mount namespace, as snapd has. The kernel pins only one that it numbered after ours, and it numbers by core.
    shell(
        "mkdir /run/volume/ns && cd /run/volume && mount --bind --make-private ns ns && touch ns/mnt
        for core in $(seq 0 $(($(nproc --all) - 1))); do taskset -c $core unshare --mount=ns/mnt true && exit; done; false",
    );
    let cluster = setup.file("nomad.d/volumes.hcl", &format!("client {{\n{volumes}}}")).start();

    let python = "import socket, ssl, getpass; getpass.getuser(); open('/etc/resolv.conf'); socket.getaddrinfo('localhost', 1); \
        print(ssl.create_default_context().cert_store_stats()['x509_ca'] > 0)";
    let mounts = ["rw", "ro"].map(|name| {
        format!(
            "volume_mount {{\nvolume = {name:?}\ndestination = \"/{name}\"\nread_only = {}\n}}\n",
            name == "ro"
        )
    });
    let volumes =
        ["rw", "ro"].map(|name| format!("volume {name:?} {{\ntype = \"host\"\nsource = {name:?}\n}}\n"));
    let script = "service {\nname = \"checked\"\ncheck {\ntype = \"script\"\ncommand = \"/bin/sh\"\nargs = [\"-c\", \"id -un; test -s $CONSUL_HTTP_TOKEN_FILE\"]\ninterval = \"1s\"\ntimeout = \"9s\"\n}\n}";
    let template = "template {\ndata = \"{{ with nomadVar `nomad/jobs/runs` }}{{ .a }}{{ end }}\"\ndestination = \"local/t\"\nsplay = \"0s\"\nchange_mode = \"script\"\nchange_script {\ncommand = \"/bin/sh\"\nargs = [\"-c\", \"id -un > /local/changed\"]\n}\n}";
    let task = Task::listener("t")
        .with(&mounts.concat())
        .with(script)
        .with(template)
        .with("resources { memory = 512 }");
    cluster.nomad("PUT", "var/nomad/jobs/runs", json!({"Items": {"a": "first"}}));
    let alloc = cluster.run_group("runs", &volumes.concat(), &[task]);
    alloc.await_state("t", "running");
    assert_eq!(alloc.sh("t", "bash -c 'cat <(echo ok) > /tmp/x; cat $TMPDIR/x'"), "ok");
    assert_eq!(alloc.sh("t", &format!("/usr/bin/python3 -c \"{python}\"")), "True");
    assert_says(
        &alloc.sh("t", "java -XshowSettings:security -version 2>&1 || java -version"),
        "Runtime Environment",
    );
    assert_says(&alloc.sh("t", "/ro/consul acl token read -self"), "nomad-driver-keeper");
    assert_eq!(alloc.sh("t", "echo new > /rw/new; cat /ro/file /ro/new"), "kept\nnew");
    assert_says(&alloc.sh("t", "touch /ro/other"), "Read-only file system");

    let user = alloc.sh("t", "id -un") + "\n";
    watch(
        || cluster.consul.get("health/checks/checked")[0].clone(),
        |check| check["Status"] == "passing" && check["Output"] == user,
    );
    cluster.nomad("PUT", "var/nomad/jobs/runs", json!({"Items": {"a": "b"}}));
    until_eq(|| alloc.read("t/local/changed"), user);

    // The bridge's ports are mapped on the node's address, which has to be routable.
    for (mode, port, dns) in [("host", 8080, ""), ("bridge", 8081, "dns { servers = [\"192.0.2.53\"] }")] {
        let network = format!("network {{\nmode = {mode:?}\nport \"http\" {{ static = {port} }}\n{dns}\n}}");
        let web = Task::script("t", "cd /etc && exec busybox httpd -f -p $NOMAD_PORT_http");
        let _alloc = cluster.run_group(mode, &network, &[web]);
        let page = until_some(|| {
            http().get(format!("http://127.0.0.1:{port}/resolv.conf")).send().ok()?.text().ok()
        });
        assert_eq!(page.contains("nameserver 192.0.2.53"), mode == "bridge");
    }
}

e2e!(more_is_the_operators_to_grant);
fn more_is_the_operators_to_grant(setup: Setup) {
    shell("mkdir /run/data && echo shown > /run/data/file");
    let cluster = setup.start();
    let task = |script| Task::script("t", script).anonymous();
    let requests = [
        (task("id -u").with("user = \"root\""), "allow_root = true", "0"),
        (
            task("grep CapEff /proc/self/status").config("cap_add = [\"NET_BIND_SERVICE\"]"),
            "allow_caps",
            "CapEff:\t0000000000000400",
        ),
        (task("cat /run/data/file").config("unveil = [\"r:/run/data\"]"), "unveil_by_task = true", "shown"),
        (
            task("cat file /proc/self/oom_score_adj")
                .config("work_dir = \"/run/data\"\noom_score_adj = 7\nunveil = [\"r:/run\"]"),
            "unveil_paths",
            "shown\n7",
        ),
        (
            task("ls -A /run/c/keeper /run/c/nomad/alloc | wc -l").config("unveil = [\"r:/run\"]"),
            "unveil_paths",
            "3",
        ),
    ];
    let groups = Vec::from_iter(
        requests
            .iter()
            .enumerate()
            .map(|(n, (task, ..))| group(&format!("g{n}"), "", std::slice::from_ref(task))),
    );
    for (alloc, (_, fix, _)) in
        cluster.allocs(&cluster.submit(&job("asks", &groups)), groups.len()).iter().zip(&requests)
    {
        assert_says(&alloc.failure("t"), fix);
    }
    assert_says(
        &cluster.run("host", &[task("true").config("pid_mode = \"host\"")]).failure("t"),
        "sandbox = false",
    );

    cluster.stop("nomad", "INT");
    shell("chmod 755 /run/c/nomad");
    cluster.setup().plugin("allow_root = true\nallow_caps = [\"net_bind_service\"]\nunveil_by_task = true");
    cluster.start("nomad");
    for (alloc, (.., output)) in
        cluster.allocs(&cluster.submit(&job("gets", &groups)), groups.len()).iter().zip(&requests)
    {
        assert_eq!(alloc.await_lines("t", output.lines().count()).join("\n"), *output);
    }
}

e2e!(no_grant_covers_a_denied_user_or_a_hidden_directory);
fn no_grant_covers_a_denied_user_or_a_hidden_directory(setup: Setup) {
    shell("ln -s /run/c/nomad/alloc /run/innocent");
    let cluster = setup.plugin("unveil_by_task = true\ndenied_host_uids = \"60000-65534\"").start();
    let task = |name| Task::script(name, "true").anonymous();
    let denied = cluster.run("denied", &[task("t").with("user = \"nobody\"")]);
    let allowed = cluster.run("allowed", &[task("t").with("user = \"daemon\"")]);
    let hidden = ["/run/c/keeper", "/run/c/keeper/tokens", "/run/c/nomad/alloc", "/run/innocent"];
    let mut unveilers = Vec::new();
    for (n, path) in hidden.iter().enumerate() {
        unveilers.push(
            cluster.run(&format!("unveil{n}"), &[task("t").config(&format!("unveil = [\"r:{path}\"]"))]),
        );
    }

    assert_says(&denied.failure("t"), "user \"nobody\" is in the plugin's denied_host_uids");
    assert_eq!(allowed.exit("t")["exit_code"], "0");
    for (alloc, path) in unveilers.iter().zip(hidden) {
        assert_says(&alloc.failure("t"), &format!("{path:?} holds other tasks' secrets"));
    }
}

/// Runs its arguments under a seccomp filter that answers 1 when asked for Landlock's version. A program
/// then makes the rules of that version, and the kernel applies those as Linux 5.13 does.
const WITH_LANDLOCK_ABI_1: &str = r#"
import ctypes, fcntl, os, struct, sys
LOAD, JUMP_IF_EQUAL, RETURN, NOTIFY, ALLOW = 0x20, 0x15, 6, 0x7FC00000, 0x7FFF0000
SECCOMP, CREATE_RULESET, ASK_VERSION, RECEIVE, SEND = 317, 444, 1, 0xC0502100, 0xC0182101
steps = [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 3, CREATE_RULESET), (LOAD, 0, 0, 32), (JUMP_IF_EQUAL, 0, 1, ASK_VERSION),
         (RETURN, 0, 0, NOTIFY), (RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
listener = ctypes.CDLL(None).syscall(SECCOMP, 1, 8, struct.pack("HP", len(steps), ctypes.addressof(code)))
assert listener >= 0
if os.fork():
    os.execv(sys.argv[1], sys.argv[1:])
os.closerange(0, 3)
while True:
    try:
        call = bytearray(80)
        fcntl.ioctl(listener, RECEIVE, call)
        fcntl.ioctl(listener, SEND, bytes(call[:8]) + struct.pack("qiI", 1, 0, 0))
    except (FileNotFoundError, InterruptedError):
        pass"#;

e2e!(on_landlock_abi_1_a_task_can_rename_and_stays_confined);
fn on_landlock_abi_1_a_task_can_rename_and_stays_confined(setup: Setup) {
    let cluster = setup.plugin("allow_root = true").empty();
    let mut start = Command::new("/usr/bin/python3");
    run(start.args([
        "-c",
        WITH_LANDLOCK_ABI_1,
        &project("scripts/cluster"),
        "start",
        &cluster.path(""),
        "nomad",
    ]));
    let task = |name| Task::script(name, "echo up > /dev/stdout; exec sleep 999").anonymous();
    let alloc =
        cluster.run("old", &[task("t").config("oom_score_adj = 7"), task("root").with("user = \"root\"")]);
    for name in ["t", "root"] {
        alloc.await_state(name, "running");
        alloc.await_lines(name, 1);
    }
    let rename = "mkdir local/a local/b && touch local/a/f && /usr/bin/python3 -c \"import os; os.rename('local/a/f', 'local/b/f')\"";
    assert_eq!(alloc.sh("t", rename), "");
    assert_eq!(alloc.sh("t", "cat /proc/self/oom_score_adj; ls -d alloc/data"), "7\nalloc/data");

    assert_eq!(possible_swaps(&alloc, "t"), [""; 0]);
    assert_says(&alloc.sh("t", "unshare --user true"), "Operation not permitted");
    assert_says(&alloc.sh("t", "ls /../run/c"), "No such file");
    assert_says(&alloc.sh("root", "echo 1 > /proc/sys/kernel/shm_rmid_forced"), "Read-only file system");
    assert_eq!(alloc.sh("root", "grep CapEff /proc/self/status | cut -f2"), "0000000000000000");
}

e2e!(a_token_restart_leaves_no_shared_memory);
fn a_token_restart_leaves_no_shared_memory(setup: Setup) {
    let cluster = setup.start();
    // It says what it finds, then leaves a file, a segment and a queue. Twice that would not fit in its 64 MB.
    let script = "import ctypes, errno, os, time
libc = ctypes.CDLL(None, use_errno=True)
def make_queue():
    # Landlock may refuse to open a queue, but only after the kernel has made it.
    failed = libc.mq_open(b'/queue', os.O_CREAT | os.O_EXCL, 0o600, None) < 0
    return 'old' if failed and ctypes.get_errno() == errno.EEXIST else 'new'
libc.shmat.restype = ctypes.c_void_p
found = [os.listdir('/dev/shm') + os.listdir('/run'), libc.shmget(7, 0, 0) >= 0, make_queue()]
own = '/dev/shm/' + os.urandom(4).hex()
os.mkdir(own)
os.mkdir('/run/app')
os.posix_fallocate(os.open(own + '/file', os.O_CREAT | os.O_RDWR), 0, 20 << 20)
ctypes.memset(libc.shmat(libc.shmget(7, 20 << 20, 0o1600), None, 0), 1, 20 << 20)
assert make_queue() == 'old'
print(found, flush=True)
time.sleep(999)";
    let task = Task::program("t", "/usr/bin/python3", &["-c", script]).consul("splay = \"0s\"").jwt_ttl("1h");
    let alloc = cluster.run("shares", &[task]);
    alloc.await_state("t", "running");
    alloc.await_lines("t", 1);
    alloc.revoke("t");
    assert_eq!(alloc.await_lines("t", 2), ["[[], False, 'new']"; 2]);
    assert_eq!(alloc.events_of("t", "Terminated"), [""; 0]);
}

e2e!(an_agent_that_is_not_root_still_confines_its_tasks);
fn an_agent_that_is_not_root_still_confines_its_tasks(setup: Setup) {
    let cluster = setup.empty();
    cluster.start("consul");
    cluster.install(&std::env::var("KEEPER_BIN").unwrap());
    shell("cp $NOMAD_BIN /run/nomad && chown -R nobody /run/c && chmod 1777 /run");
    fs::write(
        "/run/as-nobody",
        "#!/bin/sh\nexec setpriv --reuid nobody --regid nogroup --clear-groups /run/nomad \"$@\"",
    )
    .unwrap();
    shell("chmod +x /run/as-nobody");
    run(Command::new(project("scripts/cluster"))
        .args(["start", &cluster.path(""), "nomad"])
        .env("NOMAD_BIN", "/run/as-nobody"));
    cluster.auth_method("nomad-workloads", json!({}));

    let alloc = cluster.run("modest", &[Task::signalled("t"), Task::signalled("sibling")]);
    ["t", "sibling"].iter().for_each(|task| _ = alloc.await_state(task, "running"));
    assert_says(&alloc.sh("t", "cat ../sibling/secrets/consul_token"), "Permission denied");
    assert_says(&alloc.sh("t", "ls /run/c/keeper"), "Permission denied");
    // The agent would follow these, and write where the task cannot.
    for plant in [
        "ln -s /run/x secrets/x",
        "ln -s /run/x ../alloc/logs/x",
        "mv secrets x",
        "mv ../alloc/logs ../alloc/x",
    ] {
        assert_says(&alloc.sh("t", plant), "Permission denied");
    }
    let ordinary = "for dir in local tmp ../alloc/data ../alloc/tmp; do mkdir $dir/d && ln -s x $dir/d/l && rm -r $dir/d; done";
    assert_eq!(alloc.sh("t", ordinary), "");
    alloc.revoke("t");
    until_eq(|| alloc.notices("t"), 1);
    assert_eq!(cluster.attribute("sandbox"), "landlock");
    assert!(cluster.attribute("sandbox.enforced").starts_with("files"));
    cluster.stop_job("modest");
    cluster.await_clean();
}

e2e!(exec_carries_terminals_and_bulk_and_leaves_nothing);
fn exec_carries_terminals_and_bulk_and_leaves_nothing(setup: Setup) {
    let cluster = setup.file("nomad.d/trace.hcl", "").start();
    let alloc = cluster.run("shell", &[Task::listener("t").consul("splay = \"0s\"").jwt_ttl("1h")]);
    alloc.await_state("t", "running");
    alloc.await_lines("t", 1);
    let token = alloc.revoke("t");
    alloc.await_lines("t", 2);
    assert_eq!(alloc.sh("t", "echo $CONSUL_HTTP_TOKEN"), token);

    let mut bulk = vec![0; 100_000_000];
    fastrand::Rng::with_seed(1).fill(&mut bulk);
    let output = feed(alloc.exec("t").args(["/bin/sh", "-c", "cat; echo done >&2; exit 7"]), &bulk);
    assert!(output.stdout == bulk, "{} bytes came back", output.stdout.len());
    assert_eq!((output.status.code(), &*output.stderr), (Some(7), &b"done\n"[..]));

    // A daemon that keeps the output open and full holds up neither the session nor the plugin.
    let flood = "setsid yes & until grep -qx yes /proc/$!/comm; do :; done; exit 3";
    assert_eq!(feed(alloc.exec("t").args(["/bin/sh", "-c", flood]), b"").status.code(), Some(3));

    let sleepers = || processes(|line| line == "sleep 4242").len();
    let mut client = alloc
        .exec("t")
        .args(["/bin/sh", "-c", "sleep 4242 & sleep 4242"])
        .stdin(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    until_eq(sleepers, 2);
    client.kill().and_then(|()| client.wait()).unwrap();
    until_eq(sleepers, 0);

    let mut terminal = Terminal::open(cluster.cli("nomad").args([
        "alloc",
        "exec",
        "-t",
        "-task",
        "t",
        &alloc.id,
        "/bin/bash",
    ]));
    terminal.resize(31, 97);
    until(|| terminal.type_in("stty size\n").contains("31 97"));
    terminal.type_in("sleep 4242\n");
    until_eq(sleepers, 1);
    terminal.type_in("\x03");
    until_eq(sleepers, 0);
    terminal.type_in("exit 5\n");
    assert_eq!(terminal.exit_code(), Some(5));
}
