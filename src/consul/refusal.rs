//! Turns Consul's refusals into a cause and a fix. Each hop between agents adds a prefix, and the
//! wording differs between releases, so everything here matches on fragments.

use reqwest::StatusCode;

use crate::fault::{Cause, Fault};
use crate::state::Owner;

/// A reply that was not a success. `text` has had secrets removed.
#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub text: String,
}

impl Refusal {
    fn says(&self, fragments: &[&str]) -> bool {
        fragments.iter().any(|fragment| self.text.contains(fragment))
    }

    /// Nothing else ever counts against a token.
    pub fn is_token_not_found(&self) -> bool {
        match self.status.as_u16() {
            403 => self.says(&["ACL not found"]) && !self.says(&["must be bootstrapped"]),
            404 => self.says(&["token does not exist"]),
            _ => false,
        }
    }

    pub fn is_unknown_service(&self) -> bool {
        self.says(&["Unknown service"])
    }

    fn explain(&self, cause: Cause, advice: &str) -> Fault {
        cause.because(format!("{advice} (Consul: {} {})", self.status.as_u16(), self.text))
    }

    /// The meaning of a refusal that any endpoint can give.
    pub fn fault(&self) -> Fault {
        let (cause, advice) = match self.status.as_u16() {
            _ if self.says(&["ACL support disabled"]) => (
                Cause::AclsDisabled,
                "Consul's ACLs are off: set acl.enabled on its agents, or remove the task's identity",
            ),
            _ if self.says(&["Token replication is required", "Local tokens are disabled"]) => {
                return no_replication(None);
            }
            _ if self.says(&["Enterprise feature"]) => (
                Cause::BadRequest,
                "this Consul has no namespaces or partitions: remove those options, CONSUL_NAMESPACE and CONSUL_PARTITION",
            ),
            _ if self.says(&["HTTP request to an HTTPS server"]) => {
                (Cause::Tls, "this port speaks TLS: use an https:// address")
            }
            _ if self.says(&["Access is restricted", "Endpoint is blocked"]) => (
                Cause::Denied,
                "the Consul agent blocks this call: see its http_config.allow_write_http_from and block_endpoints",
            ),
            _ if self.says(&["error checking JWKSURL"]) => (
                Cause::Jwks,
                "Consul cannot fetch Nomad's keys: start Nomad, or give --jwks-url and --jwks-ca-file",
            ),
            300..=399 => (
                Cause::BadRequest,
                "the reply is a redirect, which keeper never follows: give Consul's own address",
            ),
            429 => (Cause::RateLimited, "Consul is limiting requests: if this lasts, raise its limits"),
            503 if self.says(&["rate limit"]) => (Cause::RateLimited, "Consul's leader is limiting requests"),
            401 | 403 => (Cause::Denied, "Consul denied the call"),
            400..=499 if self.status != StatusCode::REQUEST_TIMEOUT => {
                (Cause::BadRequest, "Consul refused the call")
            }
            _ => (Cause::Unreachable, "Consul cannot serve the call now"),
        };
        self.explain(cause, advice)
    }

    pub fn login_fault(&self, method: &str, owner: &Owner) -> Fault {
        use Cause::*;
        let no_rule = no_binding_rule(owner);
        let table: &[(&[&str], Cause, &str)] = &[
            (
                &["ACL not found"],
                AuthMethod,
                "does not exist in this datacenter: create it, or correct auth_method",
            ),
            (&["Permission denied"], BindingRule, &no_rule),
            (
                &["bind name"],
                BindingRule,
                "has a binding rule that makes an illegal name for this task: use only a-z, 0-9, - and _",
            ),
            (
                &["bound audience", "no audiences are bound"],
                AuthMethod,
                "does not accept the JWT's audience: make the identity's aud one of the method's BoundAudiences",
            ),
            (
                &["(iss)"],
                AuthMethod,
                "does not accept the JWT's issuer: make BoundIssuer match Nomad's oidc_issuer",
            ),
            (
                &["unsupported algorithm", "unexpected signature algorithm"],
                AuthMethod,
                "does not accept the JWT's algorithm: add RS256 to its JWTSupportedAlgs",
            ),
            (
                &["(exp)"],
                Jwt,
                "says the JWT has expired: Nomad renews it while it can reach its servers; check the clocks too",
            ),
            (
                &["(nbf)", "(iat)"],
                Clock,
                "says the JWT is from the future: synchronise the clocks of Nomad and Consul",
            ),
            (
                &["get keys failed", "fetching keys", "could not be initialized"],
                Jwks,
                "cannot fetch Nomad's keys: Consul's servers must reach its JWKSURL, and trust it through JWKSCACert",
            ),
            (
                &["signature"],
                Jwt,
                "cannot verify the JWT's signature: if this lasts, point its JWKSURL at this Nomad cluster",
            ),
            (
                &["malformed jwt", "error parsing token", "missing jwt"],
                Jwt,
                "cannot parse the JWT: Nomad will write another",
            ),
        ];
        match table.iter().find(|(fragments, ..)| self.says(fragments)) {
            Some((_, cause, advice)) => self.explain(*cause, &format!("auth method {method:?} {advice}")),
            None => self.fault(),
        }
    }

    pub fn registration_fault(&self, service: &str) -> Fault {
        if self.says(&["primary-dc-down"]) || self.is_token_not_found() {
            self.explain(
                Cause::Unconfirmed,
                &format!("the Consul agent cannot resolve the token for service {service:?}"),
            )
        } else if self.says(&["Permission denied"]) {
            let advice =
                format!("the task's token lacks service:write on {service:?}: grant it to the task's role");
            self.explain(Cause::Denied, &advice)
        } else {
            let fault = self.fault();
            fault.cause.because(format!("service {service:?}: {fault}"))
        }
    }
}

/// Consul does not say which role a rule names, and we may not read its rules.
fn no_binding_rule(Owner { namespace, job, task, .. }: &Owner) -> String {
    if let Some(service) = task.strip_prefix("service:") {
        return format!(
            "has no binding rule for the claim nomad_service = {service:?}: add one that binds a service"
        );
    }
    // The claim is that of the parent, for a dispatched or periodic job.
    let parent = ["/dispatch-", "/periodic-"].iter().find_map(|mark| job.split_once(mark));
    let job = parent.map_or(&**job, |(parent, _)| parent);
    let task = task.strip_suffix("/doctor").unwrap_or(task);
    format!(
        "has no binding rule that gives this task anything, or the role that a rule names does not exist. Its claims \
         are nomad_namespace = {namespace:?}, nomad_job_id = {job:?} and nomad_task = {task:?}. With the rules that \
         `setup` or `nomad setup consul` makes, run `consul acl role create -name nomad-{namespace}-tasks -policy-name \
         policy-nomad-tasks`"
    )
}

pub fn no_replication(primary: Option<&str>) -> Fault {
    let primary =
        primary.filter(|name| !name.is_empty()).map(|name| format!(" {name:?}")).unwrap_or_default();
    Cause::Replication.because(format!(
        "this Consul datacenter cannot do logins: set acl.enable_token_replication and a replication token on its \
         servers, or point the plugin's `primary` option at an agent of the primary datacenter{primary}"
    ))
}

pub fn unreachable(address: &str, error: &anyhow::Error) -> Fault {
    let detail = error.root_cause().to_string();
    let says = |fragments: &[&str]| fragments.iter().any(|fragment| detail.contains(fragment));
    let (cause, advice) = if says(&["invalid peer certificate"]) {
        (Cause::Tls, "its certificate is not trusted: check ca_file and tls_server_name")
    } else if says(&["CertificateRequired", "BadCertificate", "UnknownCA"]) {
        (Cause::Tls, "it wants a client certificate from its own CA: check cert_file and key_file")
    } else if says(&["corrupt message"]) {
        (Cause::Tls, "that port does not speak TLS: use http://, or Consul's https port")
    } else {
        (Cause::Unreachable, "check that it runs at that address")
    };
    cause.because(format!("cannot reach Consul at {address}: {advice} ({detail})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(status: u16, text: &str) -> Refusal {
        Refusal {
            status: StatusCode::from_u16(status).unwrap(),
            text: format!("rpc error making call: {text}"),
        }
    }

    #[test]
    fn only_token_not_found_counts_against_a_token() {
        for (status, text, is_dead) in [
            (403, "ACL not found", true),
            (403, "token does not exist: ACL not found", true),
            (403, "token has expired: ACL not found", true),
            (403, "token not found in namespace web: ACL not found", true),
            (404, "Supplied token does not exist", true),
            (404, "404 page not found", false),
            (403, "Permission denied: token with AccessorID 'primary-dc-down'", false),
            (403, "ACL system must be bootstrapped before making any requests: ACL not found", false),
            (500, "No cluster leader", false),
            (401, "ACL support disabled", false),
            (429, "rate limit exceeded", false),
        ] {
            assert_eq!(refusal(status, text).is_token_not_found(), is_dead, "{status} {text}");
        }
    }

    #[test]
    fn each_login_refusal_has_its_cause() {
        use Cause::*;
        for (status, text, cause) in [
            (401, "ACL support disabled", AclsDisabled),
            (403, "ACL not found: auth method \"x\" not found", AuthMethod),
            (403, "Permission denied", BindingRule),
            (403, "Access is restricted", Denied),
            (500, "invalid bind name: \"X\"", BindingRule),
            (500, "error validating claims: aud claim does not match any bound audience", AuthMethod),
            (500, "error validating claims: validation failed, invalid issuer claim (iss)", AuthMethod),
            (500, "error validating claims: validation failed, token is expired (exp)", Jwt),
            (500, "error validating claims: validation field, token issued in the future (iat)", Clock),
            (500, "error verifying token: failed to verify id token signature", Jwt),
            (500, "error verifying token: fetching keys oidc: get keys failed", Jwks),
            (500, "Token replication is required for auth methods to function", Replication),
            (500, "Local tokens are disabled", Replication),
            (500, "The ACL system is currently in legacy mode.", Unreachable),
            (400, "Invalid query parameter: \"ns\" - Namespaces are a Consul Enterprise feature", BadRequest),
            (429, "Your IP is issuing too many concurrent connections", RateLimited),
            (503, "rate limit exceeded for operation that can only be performed by the leader", RateLimited),
            (307, "", BadRequest),
        ] {
            assert_eq!(
                refusal(status, text).login_fault("x", &Owner::default()).cause,
                cause,
                "{status} {text}"
            );
        }
    }
}
