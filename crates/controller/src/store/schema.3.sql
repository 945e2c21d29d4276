-- The schema of the store, for PostgreSQL. store/schema.rs adapts a few words for SQLite.
-- A JSON column holds a value that is only ever read and written whole.

CREATE TABLE format (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    version INTEGER NOT NULL,
    -- A controller whose own version is lower must not use this database.
    oldest_reader INTEGER NOT NULL
);
INSERT INTO format VALUES (1, 3, 3);

CREATE TABLE fleet (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    -- Random. A cache belongs to the database that has its fleet_id.
    fleet_id BIGINT NOT NULL,
    revision BIGINT NOT NULL DEFAULT 0,
    -- The last id that was given to a line of history or to a delivery.
    last_id BIGINT NOT NULL DEFAULT 0,
    highest_address TEXT,
    -- The pool and the reserved addresses that every branch is known to fit.
    fitted_to TEXT NOT NULL DEFAULT '',
    authority JSON
);

-- The latest revisions. After a failover or a restore, another change may get the same number, and
-- the random nonce tells the two apart.
CREATE TABLE revisions (revision BIGINT PRIMARY KEY, nonce BIGINT NOT NULL);

-- The stores that `migrate` has moved into this database.
CREATE TABLE moved_stores (fleet_id BIGINT PRIMARY KEY);

-- No row is ever deleted. `relayed` is a hub's branch, and `group` stands for many silent branches.
CREATE TABLE branches (
    id BIGINT PRIMARY KEY,
    kind TEXT NOT NULL CHECK (kind IN ('enrolled', 'relayed', 'group')),
    hub_id BIGINT REFERENCES branches DEFERRABLE INITIALLY DEFERRED,
    name TEXT NOT NULL,
    name_key TEXT COLLATE "C" NOT NULL,
    former_names JSON NOT NULL,
    chassis_id TEXT NOT NULL,
    chassis_key TEXT NOT NULL,
    key_made_for TEXT,
    management_ip TEXT,
    address_key TEXT COLLATE "C" NOT NULL,
    is_hub BOOLEAN NOT NULL,
    wans JSON NOT NULL,
    identity TEXT,
    secret TEXT,
    next_identity TEXT,
    next_secret TEXT,
    changed_at TIMESTAMPTZ,
    replaced_at TIMESTAMPTZ,
    revoked_at TIMESTAMPTZ,
    is_listed BOOLEAN NOT NULL,
    search_text TEXT NOT NULL,
    -- A hash of what the branch's snapshot is made from, because SQLite has no checksums.
    checksum BIGINT NOT NULL,
    -- The revision of the last change to the columns above.
    enrolled_revision BIGINT NOT NULL,
    -- The revision of the last change that a cache must copy, which includes a change of an alarm.
    revision BIGINT NOT NULL,

    -- A summary of the branch's rows in statuses and alarms, by which lists are filtered and sorted.
    urgency INTEGER NOT NULL DEFAULT 30,
    alarm_since TIMESTAMPTZ NOT NULL DEFAULT '1970-01-01T00:00:00.000Z',
    cause_text TEXT NOT NULL DEFAULT '',
    needs_someone BOOLEAN NOT NULL DEFAULT FALSE,
    is_acknowledged BOOLEAN NOT NULL DEFAULT FALSE,
    is_not_ready BOOLEAN NOT NULL DEFAULT FALSE,
    verdict TEXT NOT NULL DEFAULT 'unproven' CHECK (verdict IN ('proven', 'unproven', 'blocked', 'lost')),
    proven_at TIMESTAMPTZ NOT NULL DEFAULT '1970-01-01T00:00:00.000Z',
    proof_ends_at TIMESTAMPTZ NOT NULL DEFAULT '1970-01-01T00:00:00.000Z',
    seen_at TIMESTAMPTZ NOT NULL DEFAULT '1970-01-01T00:00:00.000Z',
    version TEXT NOT NULL DEFAULT '',
    version_key TEXT COLLATE "C" NOT NULL DEFAULT '',

    CHECK ((secret IS NOT NULL) = (kind = 'enrolled' AND revoked_at IS NULL)),
    CHECK ((secret IS NULL) = (identity IS NULL) AND (next_secret IS NULL) = (next_identity IS NULL)),
    CHECK ((hub_id IS NOT NULL) = (kind = 'relayed')),
    CHECK (is_listed = (kind <> 'group' AND revoked_at IS NULL))
);
CREATE UNIQUE INDEX one_branch_for_a_name ON branches (name_key) WHERE secret IS NOT NULL;
CREATE UNIQUE INDEX one_branch_for_an_address ON branches (address_key) WHERE secret IS NOT NULL;
CREATE INDEX branches_by_name ON branches (name_key, id, is_listed);
CREATE INDEX branches_by_chassis ON branches (chassis_key);
CREATE INDEX branches_by_identity ON branches (identity);
CREATE INDEX branches_by_hub ON branches (hub_id) WHERE hub_id IS NOT NULL;
CREATE INDEX branches_by_revision ON branches (revision);
CREATE INDEX listed_by_urgency ON branches (urgency, alarm_since, name_key) WHERE is_listed;
CREATE INDEX listed_by_address ON branches (address_key, name_key) WHERE is_listed;
CREATE INDEX listed_by_version ON branches (version_key, name_key) WHERE is_listed;
CREATE INDEX listed_by_seen ON branches (seen_at, name_key) WHERE is_listed;
CREATE INDEX listed_by_verdict ON branches (verdict, is_not_ready, proven_at, proof_ends_at) WHERE is_listed;
-- Only in SQLite: CREATE INDEX listed_texts ON branches (search_text, cause_text) WHERE is_listed;

CREATE TABLE labels (
    branch_id BIGINT NOT NULL REFERENCES branches DEFERRABLE INITIALLY DEFERRED,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    is_listed BOOLEAN NOT NULL,
    PRIMARY KEY (branch_id, name)
);
CREATE INDEX listed_labels ON labels (name, value, branch_id) WHERE is_listed;

-- The identities of each branch's latest withdrawn keys, to name a box that still calls with one.
CREATE TABLE old_keys (
    branch_id BIGINT NOT NULL REFERENCES branches DEFERRABLE INITIALLY DEFERRED,
    place INTEGER NOT NULL,
    id TEXT NOT NULL,
    chassis_id TEXT NOT NULL,
    withdrawn_at TIMESTAMPTZ NOT NULL,
    withdrawn_by TEXT NOT NULL CHECK (withdrawn_by IN ('revoke', 'replace', 'rotate')),
    PRIMARY KEY (branch_id, place)
);
CREATE INDEX old_keys_by_identity ON old_keys (id);

-- The fingerprint of every key and every box that has ended, so that nothing brings one back.
CREATE TABLE ended (fingerprint BIGINT PRIMARY KEY, revision BIGINT NOT NULL);
CREATE INDEX ended_by_revision ON ended (revision);

-- What a branch has last reported. policy/record.rs describes the columns.
CREATE TABLE statuses (
    branch_id BIGINT PRIMARY KEY REFERENCES branches DEFERRABLE INITIALLY DEFERRED,
    checked_in_at TIMESTAMPTZ,
    report JSON,
    series JSON NOT NULL,
    seen JSON NOT NULL,
    last_drill TIMESTAMPTZ,
    last_seen TIMESTAMPTZ,
    login JSON,
    summons JSON,
    dismissed JSON NOT NULL,
    carrier TEXT,
    old_key_calls JSON,
    is_restored BOOLEAN NOT NULL,
    heard_at TIMESTAMPTZ NOT NULL,
    got_in_at TIMESTAMPTZ NOT NULL,
    wrong_key_at TIMESTAMPTZ,
    boxes JSON NOT NULL,
    last_tunnel BIGINT,
    box_returned_at TIMESTAMPTZ
);
CREATE INDEX checking_in ON statuses (heard_at) WHERE checked_in_at IS NOT NULL;
CREATE INDEX refused ON statuses (branch_id) WHERE wrong_key_at IS NOT NULL OR old_key_calls IS NOT NULL;

-- The latest event of each alarm of each branch.
CREATE TABLE alarms (
    branch_id BIGINT NOT NULL REFERENCES branches DEFERRABLE INITIALLY DEFERRED,
    alarm TEXT NOT NULL,
    is_raised BOOLEAN NOT NULL,
    is_withheld BOOLEAN NOT NULL,
    since TIMESTAMPTZ NOT NULL,
    taken TIMESTAMPTZ NOT NULL,
    repeated_since TIMESTAMPTZ,
    ack JSON,
    event JSON NOT NULL,
    PRIMARY KEY (branch_id, alarm)
);
CREATE INDEX raised_alarms ON alarms (alarm, branch_id) WHERE is_raised;

CREATE TABLE history (
    id BIGINT PRIMARY KEY,
    branch_id BIGINT NOT NULL REFERENCES branches DEFERRABLE INITIALLY DEFERRED,
    time TIMESTAMPTZ NOT NULL,
    text TEXT NOT NULL,
    event JSON,
    output JSON NOT NULL
);
CREATE INDEX history_by_branch ON history (branch_id, id);

-- The events that a consumer has yet to accept. Each controller's alarm log is a consumer too.
CREATE TABLE deliveries (
    id BIGINT PRIMARY KEY,
    consumer TEXT NOT NULL,
    key BIGINT NOT NULL,
    queued_at TIMESTAMPTZ NOT NULL,
    event JSON NOT NULL,
    UNIQUE (consumer, key)
);
CREATE INDEX deliveries_in_order ON deliveries (consumer, id);

CREATE TABLE audit (
    id BIGINT PRIMARY KEY,
    -- An entry has the same key in every copy of the store, so that no copy adds it twice.
    key BIGINT NOT NULL UNIQUE,
    time TIMESTAMPTZ NOT NULL,
    who TEXT NOT NULL,
    what TEXT NOT NULL,
    -- The branch's name at that time. It is empty if the entry is about the whole fleet.
    branch TEXT NOT NULL,
    branch_id BIGINT,
    -- The name in lower case, for a branch that was revoked before revoked branches kept a row.
    orphan_key TEXT
);
CREATE INDEX audit_by_branch ON audit (branch_id, id);
CREATE INDEX audit_of_orphans ON audit (orphan_key) WHERE orphan_key IS NOT NULL;

CREATE TABLE members (
    address TEXT PRIMARY KEY,
    controller JSON NOT NULL,
    consumers JSON NOT NULL,
    settings JSON NOT NULL,
    changed_at TIMESTAMPTZ NOT NULL,
    is_retired BOOLEAN NOT NULL
);

-- A row counts only while its member is running.
CREATE TABLE tunnels (
    branch_id BIGINT NOT NULL,
    member TEXT NOT NULL,
    since TIMESTAMPTZ NOT NULL,
    carrier TEXT,
    address TEXT,
    PRIMARY KEY (branch_id, member)
);

CREATE TABLE tokens (
    hash TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    role TEXT NOT NULL CHECK (role IN ('viewer', 'operator', 'admin')),
    created_by TEXT NOT NULL,
    created_at TIMESTAMPTZ NOT NULL,
    expires_at TIMESTAMPTZ NOT NULL,
    revoked_at TIMESTAMPTZ
);
