groups:
  - name: nomad-driver-keeper
    rules:
      - alert: KeeperTokenDegraded
        expr: keeper_tokens{state="degraded"} > 0
        for: 5m
        annotations:
          summary: "Tokens on {{ $labels.instance }} cannot be kept. Run `nomad-driver-keeper status` there."

      # A token is replaced with a third of its life left. This suits a MaxTokenTTL of an hour or more.
      - alert: KeeperTokenAboutToExpire
        expr: keeper_token_expires_in_seconds < 600
        for: 1m
        annotations:
          summary: "The token of {{ $labels.nomad_job }}/{{ $labels.task }} expires within 10 minutes and has not been replaced."

      # Once its JWT has ended, the relay cannot replace a token. The threshold is 30 days.
      - alert: KeeperJwtAboutToExpire
        expr: keeper_jwt_expires_in_seconds < 2592000
        for: 10m
        annotations:
          summary: "The JWT of {{ $labels.nomad_job }}/{{ $labels.task }} ends within 30 days. Give its identity a long ttl, and replace the allocation."

      - alert: KeeperStateDirFaulty
        expr: keeper_state_dir_ok == 0
        for: 2m
        annotations:
          summary: "state_dir on {{ $labels.instance }} is full, read-only or was deleted. Run `nomad-driver-keeper status` there."

      - alert: KeeperConsulUnreachable
        expr: keeper_consul_reachable == 0
        for: 2m
        annotations:
          summary: "Consul does not answer on {{ $labels.instance }}. Tasks keep their tokens, but new ones cannot start."

      - alert: KeeperLoginsFailing
        expr: increase(keeper_login_failures_total[10m]) > 10
        annotations:
          summary: "Logins on {{ $labels.instance }} fail ({{ $labels.cause }}). Run `nomad-driver-keeper doctor` there."

      - alert: KeeperTokensKeepBeingDeleted
        expr: increase(keeper_rotations_total{reason="revoked"}[1h]) > 20
        annotations:
          summary: "Something deletes tokens on {{ $labels.instance }}. To cut a task off, remove its role first."

      - alert: KeeperCleanupStuck
        expr: keeper_tokens{state="cleanup"} > 0 and on (instance) keeper_pending_logouts + keeper_pending_deregistrations > 0
        for: 30m
        annotations:
          summary: "Stopped tasks on {{ $labels.instance }} still have tokens or services in Consul."
