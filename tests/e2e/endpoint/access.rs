//! What the key opens, and that the real token stays outside the task.

use std::fs;

use super::fixtures::*;
use crate::support::*;

const GREETING: &str = "kv/t/greeting?raw";

e2e!(only_the_tasks_own_key_opens_its_endpoint);
fn only_the_tasks_own_key_opens_its_endpoint(setup: Setup) {
    let cluster = setup.start();
    let alloc = run_idle(&cluster, "t", SOCKET);
    let neighbour = run_idle(&cluster, "neighbour", SOCKET);
    let endpoint = Endpoint::of(&alloc, "t");
    let key = &endpoint.key;
    let keyless = endpoint.caller().with_token("");

    let in_each_way = |token: &str| {
        let requests = [
            keyless.request("GET", GREETING).header("X-Consul-Token", token),
            keyless.request("GET", GREETING).bearer_auth(token),
            keyless.request("GET", &format!("{GREETING}&token={token}")),
        ];
        requests.map(|request| Answer::to(request).status)
    };
    assert_eq!(in_each_way(key), [200; 3]);
    let made_up = "11111111-2222-4333-8444-555555555555";
    for other in [made_up, &neighbour.token("neighbour"), &alloc.live_token("t"), &cluster.consul.root_token]
    {
        assert_eq!(in_each_way(other), [403; 3]);
    }

    // Consul itself tells this to anyone.
    assert_eq!(Caller::direct("").get("status/leader").status, 200);
    assert_eq!(keyless.get("status/leader").status, 403);
    assert_eq!(endpoint.caller().get("kv/neighbour/greeting").status, 403);
    assert_eq!(cluster.consul.token(key), None);
}

e2e!(of_the_acl_api_only_token_self_passes);
fn of_the_acl_api_only_token_self_passes(setup: Setup) {
    let cluster = setup.start();
    // With these rights Consul would answer every request below.
    let rules = "acl = \"write\"\nkey_prefix \"\" { policy = \"write\" }";
    cluster.consul.role("admin-t", &cluster.consul.policy("admin", rules));
    let alloc = cluster.run("admin", &[idle("t", SOCKET)]);
    alloc.await_lines("t", 1);
    let endpoint = Endpoint::of(&alloc, "t");
    let accessor = string(&alloc.status("t")["accessor"]);
    assert_eq!(Caller::direct(&alloc.live_token("t")).get("acl/tokens").status, 200);

    let own = endpoint.caller().get("acl/token/self").json();
    assert_eq!([string(&own["SecretID"]), string(&own["AccessorID"])], [&*endpoint.key, &accessor]);
    let refused = [
        ("GET", "/v1/acl/tokens".to_owned()),
        ("GET", format!("/v1/acl/token/{accessor}")),
        ("PUT", format!("/v1/acl/token/{accessor}/clone")),
        ("POST", "/v1/acl/login".into()),
        ("POST", "/v1/acl/logout".into()),
        ("GET", format!("/v1/%61cl/token/{accessor}")),
        ("GET", format!("/v1/acl%2Ftoken/{accessor}")),
        ("GET", format!("/v1//acl/token/{accessor}")),
        ("GET", format!("/v1/kv/../acl/token/{accessor}")),
        ("GET", format!("/v1/acl/token/self/../{accessor}")),
        ("GET", "/v1/kv/_keeper/token".into()),
    ];
    for (method, target) in refused {
        let (status, body) = read_reply(endpoint.send(method, &target, ""));
        assert_eq!(status, 403, "{method} {target}: {body}");
    }
    assert_eq!(alloc.status("t")["accessor"], accessor);
}

e2e!(a_task_holds_a_key_that_never_changes_and_no_real_token);
fn a_task_holds_a_key_that_never_changes_and_no_real_token(setup: Setup) {
    let cluster = setup.start_with_docker();
    let options =
        format!("{SOCKET}\nfile {{\ndestination = \"secrets/app.conf\"\ndata = \"{{{{token}}}}\"\n}}");
    let tasks = [Task::companion(&["served"]).consul(&options), container("served"), idle("own", &options)];
    let alloc = cluster.run_group("app", "network { mode = \"bridge\" }", &tasks);

    for task in ["own", "served"] {
        alloc.await_lines(task, 1);
        let endpoint = Endpoint::of(&alloc, task);
        let key = &endpoint.key;
        assert_eq!(Vec::from_iter(key.split('-').map(str::len)), [8, 4, 4, 4, 12]);
        let first_token = alloc.live_token(task);
        revoke(&alloc, task);

        let script = "test -S /secrets/consul.sock && echo $CONSUL_HTTP_ADDR $CONSUL_HTTP_TOKEN \
            $(cat /secrets/consul_token) $(cat /secrets/app.conf)";
        assert_eq!(
            run_inside(&alloc, task, script),
            format!("unix:///secrets/consul.sock {key} {key} {key}")
        );

        // Consul compresses a reply if it is asked to, and a token in that could not be replaced by a search.
        let caller = endpoint.caller();
        let own =
            Answer::to(caller.request("GET", "acl/token/self?pretty").header("Accept-Encoding", "gzip"));
        assert_eq!(own.json()["SecretID"], **key);
        let replies = [own, caller.get("agent/self"), caller.get("kv/_keeper/token?raw")];
        let mut seen = String::from_iter(replies.map(|reply| format!("{:?}{}", reply.headers, reply.text())));
        seen += &shell(&format!("find {} -type f -exec cat {{}} +", alloc.path("").display()));
        for pid in processes(|line| line.contains("say start")) {
            seen += &fs::read_to_string(format!("/proc/{pid}/environ")).unwrap_or_default();
        }
        assert_says(&seen, &format!("CONSUL_HTTP_TOKEN={key}\0"));
        for token in [first_token, alloc.live_token(task)] {
            assert!(!seen.contains(&token), "{task} can see a real token");
        }
        assert_eq!(alloc.lines(task), [format!("start env={key} file={key}")]);
    }
}

e2e!(at_a_shared_address_each_key_gives_its_own_tasks_rights);
fn at_a_shared_address_each_key_gives_its_own_tasks_rights(setup: Setup) {
    let cluster = setup.start_with_docker();
    let names = ["a", "b", "c", "d"];
    for task in names {
        grant_keys(&cluster, "app", task);
    }
    let address = at_port(8500);
    let companion = Task::companion(&["a", "b"]).consul(&address);
    let tasks = [companion, container("a"), container("b"), idle("c", &address), idle("d", &address)];
    let alloc = cluster.run_group("app", "network { mode = \"bridge\" }", &tasks);

    for task in names {
        alloc.await_lines(task, 1);
        for owner in names {
            let reply =
                run_inside(&alloc, task, &wget("$CONSUL_HTTP_TOKEN", &format!("kv/{owner}/greeting?raw")));
            assert_says(&reply, if owner == task { "hello" } else { "403" });
        }
    }
    // In a file, because Nomad logs the command.
    fs::write(alloc.path("a/local/root-token"), &cluster.consul.root_token).unwrap();
    assert_says(&run_inside(&alloc, "a", &wget("$(cat /local/root-token)", "kv/a/greeting?raw")), "403");
}
