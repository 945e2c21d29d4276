-- An earlier controller would ignore a token's labels, and show that token every branch.
UPDATE format SET oldest_reader = 4;

-- The key with which members prove themselves to each other. The first member to join makes it.
ALTER TABLE fleet ADD COLUMN channel_key TEXT;
-- The id of the last audit entry that was sent to `audit_syslog`.
ALTER TABLE fleet ADD COLUMN audit_sent BIGINT NOT NULL DEFAULT 0;

-- The value as it is compared: in lower case, and with plain single spaces. schema.rs fills it in.
ALTER TABLE labels ADD COLUMN value_key TEXT NOT NULL DEFAULT '';
DROP INDEX listed_labels;
CREATE INDEX labels_by_value ON labels (name, value_key, is_listed, branch_id, value);

-- With these columns, a filtered list is counted and ordered from the index alone.
DROP INDEX listed_by_verdict;
CREATE INDEX listed_by_verdict ON branches (
    verdict, urgency, alarm_since, name_key, is_not_ready, proven_at, proof_ends_at, version_key, is_listed
) WHERE is_listed;

ALTER TABLE tokens ADD COLUMN labels JSON NOT NULL DEFAULT '{}';
-- Who has signed in, if the token is a person's session and not an API token.
ALTER TABLE tokens ADD COLUMN person JSON;

-- The rescue logins.
CREATE TABLE logins (
    id TEXT NOT NULL,
    branch_id BIGINT NOT NULL REFERENCES branches DEFERRABLE INITIALLY DEFERRED,
    entrance TEXT NOT NULL CHECK (entrance IN ('operator', 'key', 'connection')),
    who TEXT NOT NULL,
    origin TEXT NOT NULL,
    started_at TIMESTAMPTZ NOT NULL,
    -- When the login was last known to be open.
    open_until TIMESTAMPTZ NOT NULL,
    has_ended BOOLEAN NOT NULL,
    recording_problem TEXT,
    PRIMARY KEY (id, branch_id)
);
CREATE INDEX logins_by_time ON logins (started_at, id);
CREATE INDEX logins_by_branch ON logins (branch_id, started_at);
CREATE INDEX open_logins ON logins (open_until) WHERE NOT has_ended;

-- The pieces of each login's recording. A piece may arrive before the login's row does.
CREATE TABLE recordings (
    login_id TEXT NOT NULL,
    branch_id BIGINT NOT NULL REFERENCES branches DEFERRABLE INITIALLY DEFERRED,
    -- How many bytes of the recording come before this piece, and how many it has.
    place BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    received_at TIMESTAMPTZ NOT NULL,
    lines TEXT NOT NULL,
    PRIMARY KEY (branch_id, login_id, place)
);
CREATE INDEX recording_sizes ON recordings (branch_id, login_id, received_at, bytes);

-- The keys that images hold. No row is ever deleted, so that no restore brings a revoked key back.
CREATE TABLE join_keys (
    identity TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    labels JSON NOT NULL,
    created_by TEXT NOT NULL,
    created_at TIMESTAMPTZ NOT NULL,
    expires_at TIMESTAMPTZ,
    uses BIGINT,
    used BIGINT NOT NULL,
    revoked_at TIMESTAMPTZ
);

-- The boxes that wait to be approved. Each asks again, so neither a cache nor a backup has them.
CREATE TABLE join_requests (
    public_key TEXT PRIMARY KEY,
    join_key TEXT NOT NULL REFERENCES join_keys DEFERRABLE INITIALLY DEFERRED,
    chassis_id TEXT NOT NULL,
    chassis_key TEXT NOT NULL,
    model TEXT NOT NULL,
    macs JSON NOT NULL,
    disk_of TEXT,
    address TEXT,
    first_seen TIMESTAMPTZ NOT NULL,
    last_seen TIMESTAMPTZ NOT NULL,
    is_rejected BOOLEAN NOT NULL
);
CREATE INDEX join_requests_by_chassis ON join_requests (chassis_key);
CREATE INDEX join_requests_by_key ON join_requests (join_key, last_seen);
