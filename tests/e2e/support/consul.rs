//! One Consul agent, with the root token.

use super::*;

#[derive(Clone)]
pub struct Consul {
    pub address: String,
    pub root_token: String,
}

impl Consul {
    pub fn call(&self, method: &str, path: &str, token: &str, body: Json) -> (u16, Json) {
        let request =
            http().request(method.parse().unwrap(), format!("http://{}:8500/v1/{path}", self.address));
        let request = if body.is_null() { request } else { request.json(&body) };
        match request.header("X-Consul-Token", token).send() {
            Ok(reply) => (reply.status().as_u16(), reply.json().unwrap_or_default()),
            Err(_) => (0, Json::Null),
        }
    }

    /// Tries again while Consul is starting.
    #[track_caller]
    pub fn must(&self, method: &str, path: &str, body: Json) -> Json {
        watch(|| self.call(method, path, &self.root_token, body.clone()), |(status, _)| *status == 200).1
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Json {
        self.must("GET", path, Json::Null)
    }

    /// What Consul knows of a token, if it works.
    pub fn token(&self, secret: &str) -> Option<Json> {
        assert!(!secret.is_empty(), "an empty token");
        // Just after its start Consul gives other errors, and may not have replayed its log.
        let ask = || self.call("GET", "acl/token/self?consistent", secret, Json::Null);
        let (status, token) = watch(ask, |(status, _)| [200, 403].contains(status));
        (status == 200).then_some(token)
    }

    /// The task that keeper logged in for to get this token.
    #[track_caller]
    pub fn owner(&self, secret: &str) -> String {
        let description = string(&self.token(secret).expect("the token works")["Description"]);
        let meta: Json =
            serde_json::from_str(description.trim_start_matches("token created via login: ")).unwrap();
        assert_eq!(meta["requested_by"], "nomad-driver-keeper");
        string(&meta["task"])
    }

    #[track_caller]
    pub fn revoke(&self, secret: &str) {
        let accessor = string(&self.token(secret).expect("the token works")["AccessorID"]);
        self.must("DELETE", &format!("acl/token/{accessor}"), Json::Null);
    }

    /// It may be gone already.
    pub fn delete_token(&self, accessor: &str) {
        self.call("DELETE", &format!("acl/token/{accessor}"), &self.root_token, Json::Null);
    }

    /// The accessors of keeper's tokens.
    pub fn our_tokens(&self) -> Vec<String> {
        let tokens = self.get("acl/tokens");
        let ours =
            items(&tokens).filter(|token| string(&token["Description"]).contains("\"nomad-driver-keeper\""));
        ours.map(|token| string(&token["AccessorID"])).collect()
    }

    pub fn policy(&self, name: &str, rules: &str) -> Json {
        self.must("PUT", "acl/policy", json!({"Name": name, "Rules": rules}));
        json!([{"Name": name}])
    }

    /// Returns the role's id.
    pub fn role(&self, name: &str, policies: &Json) -> String {
        string(&self.must("PUT", "acl/role", json!({"Name": name, "Policies": policies}))["ID"])
    }

    /// Gives the logins that `selector` picks the identity of a service.
    pub fn bind(&self, method: &str, service: &str, selector: &str) {
        let rule =
            json!({"AuthMethod": method, "BindType": "service", "BindName": service, "Selector": selector});
        self.must("PUT", "acl/binding-rule", rule);
    }

    /// What a Nomad client with no token of its own needs.
    pub fn let_anonymous_read(&self) {
        let rules =
            ["agent", "node", "service"].map(|kind| format!("{kind}_prefix \"\" {{ policy = \"read\" }}\n"));
        let token = json!({"Policies": self.policy("read", &rules.concat())});
        self.must("PUT", "acl/token/00000000-0000-0000-0000-000000000002", token);
    }

    pub fn instances(&self, service: &str) -> usize {
        items(&self.get(&format!("catalog/service/{service}"))).count()
    }
}
