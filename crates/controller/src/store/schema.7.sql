-- An earlier controller would page during a mute.
UPDATE format SET oldest_reader = 7;

-- policy/mute.rs describes the columns. A row stays until a day after `ends_at`, even if it is ended
-- early, so that no restore brings the mute back.
CREATE TABLE mutes (
    id TEXT PRIMARY KEY,
    who TEXT NOT NULL,
    note TEXT NOT NULL,
    starts_at TIMESTAMPTZ NOT NULL,
    ends_at TIMESTAMPTZ NOT NULL,
    unmuted_at TIMESTAMPTZ,
    cover JSON NOT NULL,
    reach JSON NOT NULL,
    scope JSON NOT NULL,
    target TEXT NOT NULL,
    branches BIGINT NOT NULL
);

-- The latest times in which no controller took check-ins.
CREATE TABLE downtimes (began_at TIMESTAMPTZ PRIMARY KEY, ended_at TIMESTAMPTZ NOT NULL);
ALTER TABLE fleet ADD COLUMN listened_at TIMESTAMPTZ;

ALTER TABLE members ADD COLUMN ack_takers JSON NOT NULL DEFAULT '[]';

ALTER TABLE statuses ADD COLUMN release TEXT;
ALTER TABLE statuses ADD COLUMN addresses JSON NOT NULL DEFAULT '[]';
ALTER TABLE statuses ADD COLUMN networks JSON NOT NULL DEFAULT '[]';
ALTER TABLE statuses ADD COLUMN mutes JSON NOT NULL DEFAULT '[]';

-- schema.rs fills in the columns below.
ALTER TABLE alarms ADD COLUMN is_muted BOOLEAN NOT NULL DEFAULT FALSE;
ALTER TABLE alarms ADD COLUMN incident TEXT;
ALTER TABLE alarms ADD COLUMN fell_at TIMESTAMPTZ;
CREATE INDEX raised_by_incident ON alarms (incident, branch_id) WHERE is_raised;
CREATE INDEX silences ON alarms (since) WHERE is_raised AND alarm = 'branch-silent';

ALTER TABLE branches ADD COLUMN release TEXT NOT NULL DEFAULT '';
ALTER TABLE branches ADD COLUMN network TEXT NOT NULL DEFAULT '';

ALTER TABLE audit ADD COLUMN search_text TEXT NOT NULL DEFAULT '';
