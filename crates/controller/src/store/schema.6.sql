-- An earlier controller would leave `heartbeat_seconds` as it is, and as the leader would know no beat.
UPDATE format SET oldest_reader = 6;

-- What the last check-in has promised of the heartbeat. The beats themselves are not stored.
ALTER TABLE statuses ADD COLUMN heartbeat_seconds BIGINT;
ALTER TABLE statuses ADD COLUMN summoned_until TIMESTAMPTZ;

DROP INDEX checking_in;
CREATE INDEX checking_in ON statuses (heard_at) WHERE checked_in_at IS NOT NULL AND heartbeat_seconds IS NULL;
CREATE INDEX beating ON statuses (branch_id, heartbeat_seconds) WHERE heartbeat_seconds IS NOT NULL;
CREATE INDEX summoned ON statuses (branch_id) WHERE summons IS NOT NULL;
