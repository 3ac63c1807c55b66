//! `doctor`'s verdict beside what really happens. Each job is broken, and is then mended: by the printed advice
//! where that has lines to paste.

use std::fs;

use super::{Report, examine};
use crate::support::*;

const STRICT: &str = "log_collection = \"driver\"\ndenied_host_uids = \"1\"\ndenied_host_gids = \"2\"";
const UNVEILED: [&str; 3] = ["rx:/run/apps", "rx:/run/noexec", "r:/run/readable"];
const UP: &str = "echo up; exec sleep 999";

struct Case {
    /// The job's name.
    name: &'static str,
    broken: String,
    says: &'static str,
    /// Only the node's own accounts or files show the fault.
    needs_node: bool,
    fix: Fix,
}

enum Fix {
    /// The advice is in words, and leads to this job.
    Job(String),
    /// The same, with this option of the plugin.
    Grant(&'static str),
    /// The printed HCL goes where this puts it.
    Paste(fn(&str) -> String),
    PasteUnveil,
    RunCommands,
}

fn plain() -> Task {
    Task::script("t", UP).anonymous()
}

fn kept() -> Task {
    Task::script("t", UP).jwt_ttl("1h")
}

fn program(path: &str) -> Task {
    Task::program("t", path, &[]).anonymous()
}

fn of(tasks: &[Task]) -> String {
    group("g", "", tasks)
}

fn one(task: Task) -> String {
    of(&[task])
}

fn identity(lines: &str) -> String {
    one(plain().identity(&format!("name = \"consul\"\n{lines}")).consul(""))
}

fn nomads_identity(audience: &str) -> Task {
    plain()
        .with("consul {}")
        .with(&format!("identity {{\nname = \"consul_default\"\n{audience}\nttl = \"8760h\"\n}}"))
}

fn service(audience: &str) -> String {
    group(
        "g",
        &format!("service {{\nname = \"s\"\nidentity {{\n{audience}\nttl = \"8760h\"\n}}\n}}"),
        &[plain()],
    )
}

fn served() -> Task {
    kept().driver("raw_exec").served("env = true")
}

fn mounting(lines: &str) -> String {
    let mount = format!("volume_mount {{\nvolume = \"v\"\ndestination = \"/v\"\n{lines}\n}}");
    group("g", "volume \"v\" {\ntype = \"host\"\nsource = \"v\"\n}", &[plain().with(&mount)])
}

fn cases() -> Vec<Case> {
    use Fix::*;
    let anywhere = |name, broken, says, fix| Case { name, broken, says, needs_node: false, fix };
    let on_node = |name, broken, says, fix| Case { name, broken, says, needs_node: true, fix };
    let user = |name: &str| one(plain().with(&format!("user = {name:?}")));
    let config = |lines: &str| one(plain().config(lines));
    let consul = |lines: &str| one(kept().consul(lines));
    let method = |name: &str| consul(&format!("auth_method = {name:?}"));
    let sound_program = || Job(one(program("/run/apps/sound")));
    let with_port = |lines: &str| {
        let check = "service {\nprovider = \"nomad\"\nport = \"http\"\ncheck {\ntype = \"tcp\"\ninterval = \"9s\"\ntimeout = \"1s\"\n}\n}";
        let task = kept().with(check).consul(&format!("service {{\nname = \"t\"\n{lines}\n}}"));
        group("g", "network {\nport \"http\" {}\n}", &[task])
    };
    let file =
        |destination: &str| consul(&format!("file {{\ndestination = {destination:?}\ndata = \"x\"\n}}"));
    let companion = |name: &str| Task::companion(&[name]);
    vec![
        // What the operator has not granted.
        anywhere("root", user("root"), "allow_root = true", Grant("allow_root = true")),
        anywhere("uid-0", user("0"), "allow_root = true", Job(user("65534"))),
        on_node("no-user", user("nosuchuser"), "has no user", Job(user("nobody"))),
        on_node("denied-uid", user("daemon"), "denied_host_uids", Job(user(" nobody"))),
        on_node("denied-gid", user("bin"), "denied_host_gids", Job(user("sys"))),
        anywhere(
            "unveil",
            config("unveil = [\"r:/run/other\"]"),
            "unveil_by_task = true",
            Grant("unveil_by_task = true"),
        ),
        anywhere("cap", config("cap_add = [\"net_raw\"]"), "allow_caps", Grant("allow_caps = [\"net_raw\"]")),
        anywhere(
            "pid",
            config("pid_mode = \"host\""),
            "remove pid_mode",
            Job(config("pid_mode = \"private\"")),
        ),
        anywhere(
            "ipc",
            config("ipc_mode = \"host\""),
            "remove pid_mode",
            Job(config("unveil = [\"r:/usr/share\"]")),
        ),
        anywhere("endpoint", consul("endpoint = \"socket\""), "allow_endpoint = false", Grant("")),
        anywhere("label", mounting("selinux_label = \"Z\""), "remove selinux_label", Job(mounting(""))),
        anywhere(
            "propagation",
            mounting("propagation_mode = \"bidirectional\""),
            "host-to-task",
            Job(mounting("propagation_mode = \"host-to-task\"")),
        ),
        // The program.
        anywhere("hidden", one(program("/run/hidden/tool")), "\"rx:/run/hidden\"", PasteUnveil),
        anywhere("read-only", one(program("/run/readable/tool")), "\"rx:/run/readable\"", PasteUnveil),
        on_node("link", one(program("/run/apps/link")), "\"rx:/run/linked\"", PasteUnveil),
        on_node("relative", one(program("/run/apps/relative")), "\"rx:/run/beside\"", PasteUnveil),
        on_node("linked-dir", one(program("/run/apps/current/tool")), "\"rx:/run/release\"", PasteUnveil),
        on_node("absent", one(program("/run/apps/absent")), "does not exist", sound_program()),
        on_node(
            "not-on-path",
            one(program("nosuchtool")),
            "on its PATH",
            Job(one(Task::program("t", "sh", &["-c", UP]))),
        ),
        on_node("mode", one(program("/run/apps/private")), "may not run", RunCommands),
        on_node("closed", one(program("/run/apps/closed/tool")), "may not enter", RunCommands),
        on_node("noexec", one(program("/run/noexec/tool")), "mounted with noexec", sound_program()),
        on_node("interpreter", one(program("/run/apps/dos")), "its interpreter", sound_program()),
        on_node("directory", one(program("/run/apps")), "is no file", sound_program()),
        // The options.
        anywhere("nothing", one(Task::bare("t").config("args = []")), "set command", Job(one(kept()))),
        anywhere("both", config("serve = [\"t\"]"), "remove either", Job(one(plain()))),
        anywhere(
            "typo",
            config("work_dri = \"/tmp\""),
            "no option \"work_dri\"",
            Job(config("work_dir = \"/tmp\"")),
        ),
        anywhere(
            "oom",
            config("oom_score_adj = 2000"),
            "from 0 to 1000",
            Job(config("oom_score_adj = \"500\"")),
        ),
        anywhere(
            "no-signal",
            consul("change_mode = \"signal\""),
            "add change_signal",
            Job(one(kept().on_hup(""))),
        ),
        anywhere(
            "signal",
            consul("kill_signal = \"SIGHOP\""),
            "SIGHOP",
            Job(consul("kill_signal = \"term\"")),
        ),
        anywhere("file", file("../x"), "secrets/app.env", Job(file("secrets/app.env"))),
        anywhere(
            "address",
            consul("endpoint = \"0.0.0.0:9\""),
            "loopback",
            Job(consul("endpoint = \"127.0.0.1:9\"")),
        ),
        anywhere("port", with_port("port = \"htp\""), "no port \"htp\"", Job(with_port("port = \"http\""))),
        anywhere(
            "check",
            with_port("check { type = \"tcp\" }"),
            "a check needs a port",
            Job(with_port("port = 80\ncheck { type = \"tcp\" }")),
        ),
        // The identity.
        anywhere(
            "anonymous",
            one(plain().consul("")),
            "no identity",
            Paste(|hcl| one(plain().consul("").with(hcl))),
        ),
        anywhere(
            "no-file",
            identity("aud = [\"consul.io\"]\nttl = \"1h\""),
            "no JWT file",
            Paste(|hcl| identity(&format!("aud = [\"consul.io\"]\nttl = \"1h\"\n{hcl}"))),
        ),
        anywhere(
            "no-ttl",
            identity("aud = [\"consul.io\"]\nfile = true"),
            "never renews",
            Paste(|hcl| identity(&format!("aud = [\"consul.io\"]\nfile = true\n{hcl}"))),
        ),
        anywhere(
            "filepath",
            identity("aud = [\"consul.io\"]\nttl = \"1h\"\nfile = true\nfilepath = \"local/jwt\""),
            "where keeper does not look",
            Job(one(kept())),
        ),
        anywhere(
            "audience",
            identity("aud = [\"consul\"]\nttl = \"1h\"\nfile = true"),
            "does not accept its audience",
            Paste(|hcl| identity(&format!("ttl = \"1h\"\nfile = true\n{hcl}"))),
        ),
        // Consul's side.
        anywhere("Role", method("by-role"), "do not exist: role-t.", RunCommands),
        anywhere("no-rule", method("bare"), "no binding rule", RunCommands),
        anywhere("unselected", method("prod-only"), "no binding rule", RunCommands),
        anywhere("no-method", method("absent"), "does not exist", RunCommands),
        anywhere("illegal.name", one(kept()), "illegal name", Job(method("any"))),
        // Nomad's own logins.
        anywhere("roles", one(plain().with("consul {}")), "do not exist: roles-t.", RunCommands),
        anywhere(
            "task-aud",
            one(nomads_identity("aud = [\"x\"]")),
            "its audience",
            Paste(|hcl| one(nomads_identity(hcl))),
        ),
        anywhere("service-aud", service("aud = [\"x\"]"), "its audience", Paste(service)),
        // The group.
        anywhere(
            "serve",
            of(&[companion("tt"), served()]),
            "no task of its group",
            Job(of(&[companion("t"), served()])),
        ),
        anywhere("unserved", one(served()), "no companion serves it", Job(of(&[companion(" t"), served()]))),
        anywhere(
            "count",
            group("g", "count = -1", &[plain()]),
            "servers refuse it",
            Job(group("g", "count = 1", &[plain()])),
        ),
        anywhere(
            "nowhere",
            format!("datacenters = [\"mars\"]\n{}", one(plain())),
            "none is ready",
            Job(format!("datacenters = [\"dc*\"]\n{}", one(plain()))),
        ),
    ]
}

fn plugin_options(unveiled: &[String], more: &str) -> String {
    format!("{STRICT}\nunveil_paths = {unveiled:?}\n{more}")
}

fn make_programs() {
    shell(&format!(
        "cd /run; mkdir -p apps/closed beside hidden linked release readable noexec other volume
        mount -t tmpfs -o noexec,mode=755 tmpfs noexec
        for file in apps/sound apps/private apps/closed/tool {{beside,hidden,linked,release,readable,noexec}}/tool; do
          printf '#!/bin/sh\\n{UP}\\n' >$file; chmod 755 $file
        done
        chmod 744 apps/private; chmod 700 apps/closed; ln -s /run/linked/tool apps/link
        ln -s ../beside/tool apps/relative; ln -s /run/release apps/current
        printf '#!/bin/sh\\r\\n' >apps/dos; chmod 755 apps/dos"
    ));
}

fn make_auth_methods(cluster: &Cluster) {
    let config = cluster.consul.get("acl/auth-method/nomad-workloads")["Config"].clone();
    for name in ["by-role", "bare", "prod-only", "any"] {
        cluster.consul.must("PUT", "acl/auth-method", json!({"Name": name, "Type": "jwt", "Config": config}));
    }
    let by_role = json!({"AuthMethod": "by-role", "BindType": "role", "BindName": "${value.nomad_job_id}-${value.nomad_task}"});
    cluster.consul.must("PUT", "acl/binding-rule", by_role);
    cluster.consul.bind(
        "prod-only",
        "any",
        "value.nomad_namespace == prod or not (value.nomad_task matches `^t$`)",
    );
    cluster.consul.bind("any", "any", "");
}

/// Submits all, and tells for each whether its task `t` then runs.
fn outcomes(cluster: &Cluster, jobs: &[(&str, String)]) -> Vec<bool> {
    let submit = |hcl: &str| {
        let job = cluster.try_nomad("POST", "jobs/parse", json!({"JobHCL": hcl, "Canonicalize": true}))?;
        cluster.try_nomad("POST", "jobs", json!({"Job": job}))
    };
    let submitted = Vec::from_iter(jobs.iter().map(|(_, hcl)| submit(hcl).ok()));
    let outcome = |name: &str, evaluation: &str| {
        let evaluation = cluster.nomad("GET", &format!("evaluation/{evaluation}"), Json::Null);
        if evaluation["FailedTGAllocs"].is_object() {
            return Some(false);
        }
        let placed = cluster.nomad("GET", &format!("job/{name}/allocations"), Json::Null);
        let placed = items(&placed).find(|alloc| alloc["EvalID"] == evaluation["ID"])?;
        if placed["ClientStatus"] == "failed" {
            return Some(false);
        }
        (Alloc { id: string(&placed["ID"]), cluster }.lines("t") == ["up"]).then_some(true)
    };
    let outcomes = jobs.iter().zip(submitted).map(|((name, _), reply)| {
        let Some(reply) = reply else { return false };
        watch(|| (name, outcome(name, &string(&reply["EvalID"]))), |(_, seen)| seen.is_some()).1.unwrap()
    });
    outcomes.collect()
}

e2e!(the_verdict_is_what_really_happens, v1_11_3);
fn the_verdict_is_what_really_happens(setup: Setup) {
    make_programs();
    let mut unveiled = Vec::from(UNVEILED.map(String::from));
    let cluster = setup
        .file("relay", "")
        .file("nomad.d/trace.hcl", "")
        .file("nomad.d/volume.hcl", "client {\nhost_volume \"v\" { path = \"/run/volume\" }\n}")
        .plugin(&plugin_options(&unveiled, "relay = true\nallow_endpoint = false"))
        .start();
    make_auth_methods(&cluster);
    let cases = cases();
    let both_reports = |hcl: &str| {
        fs::write("/run/job.nomad.hcl", hcl).unwrap();
        [Report::from_client, Report::from_server].map(|report| report(&cluster, "/run/job.nomad.hcl"))
    };

    let broken = Vec::from_iter(
        cases.iter().map(|case| (case.name, job(case.name, std::slice::from_ref(&case.broken)))),
    );
    for ((case, (name, hcl)), runs) in cases.iter().zip(&broken).zip(outcomes(&cluster, &broken)) {
        let [client, server] = both_reports(hcl);
        assert!(!runs && client.failed.contains(case.says), "{name}: {runs}, {client:#?}");
        let is_left_to_node = case.needs_node && server.skipped.contains("run this on the client");
        assert!(server.failed.contains(case.says) || is_left_to_node, "{name}: {server:#?}");
    }

    // A start that fails gives the same reason.
    for case in cases.iter().filter(|case| case.needs_node || matches!(case.fix, Fix::PasteUnveil)) {
        let placed = cluster.nomad("GET", &format!("job/{}/allocations", case.name), Json::Null);
        assert_says(&Alloc { id: string(&placed[0]["ID"]), cluster: &cluster }.failure("t"), case.says);
    }

    let (mut mended, mut grants) = (Vec::new(), String::from("relay = true\n"));
    for (case, (name, hcl)) in cases.iter().zip(&broken) {
        let printed = || examine(&cluster, hcl).lines_to_paste();
        let mut body = case.broken.clone();
        match &case.fix {
            Fix::Job(sound) => body = sound.clone(),
            Fix::Paste(paste) => body = paste(&printed()),
            Fix::Grant(option) => grants += &format!("{option}\n"),
            Fix::PasteUnveil => {
                let list = printed().strip_prefix("unveil_paths = ").unwrap().to_owned();
                unveiled.extend(serde_json::from_str::<Vec<String>>(&list).unwrap());
            }
            Fix::RunCommands => super::run_printed(&cluster, &printed()),
        }
        let _ = cluster.try_nomad("DELETE", &format!("job/{name}?purge=true"), Json::Null);
        mended.push((*name, job(name, &[body])));
    }
    cluster.stop("nomad", "INT");
    cluster.setup().plugin(&plugin_options(&unveiled, &grants));
    cluster.start("nomad");
    until(|| cluster.status()["has_agent"] == true);

    for ((name, hcl), runs) in mended.iter().zip(outcomes(&cluster, &mended)) {
        let [client, server] = both_reports(hcl);
        assert!(
            runs && client.failed.is_empty() && server.failed.is_empty(),
            "{name}: {runs}, {client:#?} {server:#?}"
        );
    }
    assert!(cases.len() >= 40);

    // Jobs may now unveil paths, but not these.
    for path in [cluster.path("keeper"), cluster.path("nomad/alloc")] {
        let hcl = job("secrets", &[one(plain().config(&format!("unveil = [\"r:{path}\"]")))]);
        assert_says(&both_reports(&hcl)[0].failed, "holds other tasks' secrets");
    }
}
