-- Each body is JSON. A name is bytes where a hub may have chosen it, since text cannot hold a NUL.

CREATE TABLE format (version integer NOT NULL, oldest_reader integer NOT NULL);
INSERT INTO format VALUES (0, 1);

-- One row: what the enrolment has beside its branches and revocations.
CREATE TABLE fleet (id bigint NOT NULL, highest text NOT NULL, common text NOT NULL);
INSERT INTO fleet VALUES (uuid_hash_extended(gen_random_uuid(), 0), 'null', '{}');

-- One row for each change of the enrolment.
CREATE TABLE revisions (revision bigint PRIMARY KEY, id bigint NOT NULL);
INSERT INTO revisions VALUES (0, 0);

-- A revoked branch keeps its row, with no address and no body, so that each controller hears of it.
CREATE TABLE branches (
    name bytea PRIMARY KEY,
    revision bigint NOT NULL,
    address text UNIQUE DEFERRABLE INITIALLY DEFERRED,
    body text
);
CREATE INDEX ON branches (revision);

CREATE TABLE revoked (fingerprint bigint PRIMARY KEY, revision bigint NOT NULL);
CREATE INDEX ON revoked (revision);

-- Each branch's alarms and last check-in.
CREATE TABLE records (name bytea PRIMARY KEY, revision bigserial UNIQUE, body text NOT NULL);

-- The events that a consumer has yet to accept.
CREATE TABLE queues (consumer text, key bigint, place bigserial, body text NOT NULL, PRIMARY KEY (consumer, key));

-- A line's key is its fingerprint, so it may be sent twice.
CREATE TABLE history (place bigserial PRIMARY KEY, key bigint UNIQUE, branch bytea NOT NULL, time bigint NOT NULL, body text NOT NULL);
CREATE INDEX ON history (branch);

CREATE TABLE audit (place bigserial PRIMARY KEY, key bigint UNIQUE, branch bytea NOT NULL, time bigint NOT NULL, body text NOT NULL);
CREATE INDEX ON audit (branch);

-- Each controller's latest connection, and the tunnels that it has.
CREATE TABLE sessions (controller text PRIMARY KEY, name text NOT NULL, tunnels_id bigint NOT NULL, tunnels text NOT NULL)
