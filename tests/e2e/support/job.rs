//! Jobs, as HCL.

use std::fmt;

/// Nomad renews this about every 10 s.
pub const IDENTITY: &str = "name = \"consul\"\naud = [\"consul.io\"]\nttl = \"20s\"\nfile = true";

/// Prints a line at its start and at each SIGHUP, with the token in its environment and in its file.
const LISTENER: &str = r#"say() { echo "$1 env=$CONSUL_HTTP_TOKEN file=$(cat "$NOMAD_SECRETS_DIR/consul_token")"; }
trap 'say hup' HUP; trap 'exit 0' INT TERM; say start; while :; do sleep 1000 & wait $!; done"#;

#[derive(Clone)]
pub struct Task {
    name: String,
    driver: &'static str,
    identity: Option<String>,
    config: String,
    rest: String,
}

impl Task {
    /// With an identity, and nothing in its `config`.
    pub fn bare(name: &str) -> Self {
        Self {
            name: name.into(),
            driver: "keeper",
            identity: Some(IDENTITY.into()),
            config: String::new(),
            rest: String::new(),
        }
    }

    pub fn program(name: &str, command: &str, args: &[&str]) -> Self {
        Self::bare(name).config(&format!("command = {command:?}\nargs = {args:?}"))
    }

    pub fn script(name: &str, script: &str) -> Self {
        Self::program(name, "/bin/sh", &["-c", script])
    }

    pub fn listener(name: &str) -> Self {
        Self::script(name, LISTENER)
    }

    /// A listener that gets SIGHUP for a new token.
    pub fn signalled(name: &str) -> Self {
        Self::listener(name).on_hup("")
    }

    pub fn companion(serve: &[&str]) -> Self {
        Self::bare("keeper")
            .anonymous()
            .config(&format!("serve = {serve:?}"))
            .lifecycle("prestart", true)
            .with("logs { disabled = true }")
    }

    pub fn on_hup(self, more: &str) -> Self {
        self.consul(&format!("change_mode = \"signal\"\nchange_signal = \"hup\"\n{more}"))
    }

    pub fn consul(self, block: &str) -> Self {
        self.config(&format!("consul {{\n{block}\n}}"))
    }

    pub fn config(mut self, lines: &str) -> Self {
        self.config += &format!("{lines}\n");
        self
    }

    pub fn with(mut self, lines: &str) -> Self {
        self.rest += &format!("{lines}\n");
        self
    }

    pub fn lifecycle(self, hook: &str, sidecar: bool) -> Self {
        self.with(&format!("lifecycle {{\nhook = {hook:?}\nsidecar = {sidecar}\n}}"))
    }

    pub fn identity(self, block: &str) -> Self {
        Self { identity: Some(block.into()), ..self }
    }

    /// With the identity for which Nomad logs in too.
    pub fn consul_default(self) -> Self {
        self.identity(&IDENTITY.replace("\"consul\"", "\"consul_default\""))
    }

    pub fn jwt_ttl(self, ttl: &str) -> Self {
        let identity = self.identity.as_ref().map(|block| block.replace("20s", ttl));
        Self { identity, ..self }
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    pub fn anonymous(self) -> Self {
        Self { identity: None, ..self }
    }

    /// A listener that prints another file of `secrets/`.
    pub fn reading(self, file: &str) -> Self {
        Self { config: self.config.replace("consul_token", file), ..self }
    }

    /// With the companion's template, which has these lines too.
    pub fn served(self, lines: &str) -> Self {
        let paths = "source = \"local/consul.env.tpl\"\ndestination = \"secrets/consul.env\"";
        self.reading("keeper_token").with(&format!("template {{\n{paths}\nsplay = \"0s\"\n{lines}\n}}"))
    }

    pub fn in_docker(self) -> Self {
        self.driver("docker").config("image = \"busybox:keeper\"\nnetwork_mode = \"none\"")
    }

    pub fn driver(self, driver: &'static str) -> Self {
        Self { driver, ..self }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, driver, identity, config, rest } = self;
        let identity = identity.iter().map(|block| format!("identity {{\n{block}\n}}\n")).collect::<String>();
        let resources =
            if rest.contains("resources") { "" } else { "resources {\ncpu = 10\nmemory = 64\n}\n" };
        write!(
            f,
            "task {name:?} {{\ndriver = {driver:?}\n{identity}{resources}{rest}config {{\n{config}}}\n}}\n"
        )
    }
}

/// Unless `more` says otherwise, a failed task stays failed.
pub fn group(name: &str, more: &str, tasks: &[Task]) -> String {
    let restart = if more.contains("restart {") { "" } else { "restart {\nattempts = 0\nmode = \"fail\"\n}" };
    let tasks: String = tasks.iter().map(Task::to_string).collect();
    format!(
        "group {name:?} {{\n{restart}\nreschedule {{\nattempts = 0\nunlimited = false\n}}\nupdate {{ max_parallel = 0 }}\n{more}\n{tasks}}}\n"
    )
}

pub fn job(name: &str, groups: &[String]) -> String {
    format!("job {name:?} {{\n{}}}\n", groups.concat())
}
