#!/usr/bin/env bash
# Creates an auth method that only keeper logs in to. A task gets the Consul
# role nomad-NAMESPACE-JOB-TASK, and cannot log in while there is no such role.
#
#   CONSUL_HTTP_TOKEN=... ./consul-setup.sh https://nomad.example:4646/.well-known/jwks.json
#
# METHOD and TOKEN_LOCALITY change the defaults below. With MAX_TOKEN_TTL, such as 12h, tokens expire
# after that time. JWKS_CA_FILE names the CA of Nomad's certificate. It needs `consul` and `jq`.
set -euo pipefail
jwks_url=${1:?give the URL at which Consul servers can fetch the keys of Nomad}
method=${METHOD:-nomad-keeper}

config=$(jq -n --arg url "$jwks_url" --rawfile ca "${JWKS_CA_FILE:-/dev/null}" '{
  JWKSURL: $url, JWKSCACert: $ca, JWTSupportedAlgs: ["RS256"], BoundAudiences: ["consul.io"],
  ClaimMappings: {nomad_namespace: "nomad_namespace", nomad_job_id: "nomad_job_id", nomad_task: "nomad_task"}
}')
consul acl auth-method create -name "$method" -type jwt -config "$config" \
  -max-token-ttl "${MAX_TOKEN_TTL:-0s}" -token-locality "${TOKEN_LOCALITY:-local}"

# shellcheck disable=SC2016 # Consul fills these in
consul acl binding-rule create -method "$method" -selector 'value.nomad_task != ""' \
  -bind-type role -bind-name 'nomad-${value.nomad_namespace}-${value.nomad_job_id}-${value.nomad_task}'
