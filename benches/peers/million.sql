-- Enrols M1 to M1000000 as boxes that have joined and checked in, each with two labels. The
-- controller checks each row's checksum, so it refuses a row that it would not have written.
SET search_path = vsup;
SET maintenance_work_mem = '1GB';
SET work_mem = '1GB';
SET session_replication_role = replica;

CREATE TEMPORARY TABLE made_up AS
SELECT id, name, chassis_id, identity, address, customer, region,
    encode(convert_to('ed25519:public:' || md5(name) || md5(chassis_id) || ' ' || identity, 'UTF8'), 'hex') AS secret
FROM generate_series(1, 1000000) AS n,
    LATERAL (SELECT
        ('x' || left(md5(n::text), 16))::bit(64)::bigint & x'7fffffffffffffff'::bigint AS id,
        'M' || n AS name,
        'SN-M' || n AS chassis_id,
        'm' || n || '+0a1b2c3d@example.net' AS identity,
        '10.65.0.0'::inet + n AS address,
        'c' || n % 100 AS customer,
        'r' || n % 12 AS region) AS branch;

INSERT INTO branches (
    id, kind, name, name_key, former_names, chassis_id, chassis_key, management_ip, address_key, is_hub,
    wans, identity, secret, is_listed, search_text, checksum, enrolled_revision, revision, verdict,
    proven_at, proof_ends_at, seen_at, version, version_key
)
SELECT id, 'enrolled', name, lower(name), '[]', chassis_id, lower(chassis_id), host(address),
    '4' || lpad(to_hex(address - '0.0.0.0'), 8, '0'), FALSE, '[]', identity, secret, TRUE,
    lower(concat_ws(' ', name, chassis_id, customer, region, host(address))),
    ('x' || left(encode(sha256(convert_to(format(
        '[%s,["%s","%s",null,null],["%s",[],"%s",{"customer":"%s","region":"%s"}],["%s",[],false],null,null]',
        id, identity, secret, name, chassis_id, customer, region, host(address)
    ), 'UTF8')), 'hex'), 16))::bit(64)::bigint,
    1, 1, 'proven', now(), now() + '12h', now(), '0.1.0', '010011010'
FROM made_up;

INSERT INTO labels (branch_id, name, value, value_key, is_listed)
SELECT id, label, value, value, TRUE
FROM made_up, LATERAL (VALUES ('customer', customer), ('region', region)) AS labels (label, value);

INSERT INTO statuses (
    branch_id, checked_in_at, report, heartbeat_seconds, series, seen, last_drill, last_seen, dismissed,
    is_restored, heard_at, got_in_at, boxes
)
SELECT id, now(),
    '{"version": "0.1.0", "interval": "4h", "heartbeat": "1m", "login": "proven",
      "services": {"dataplane": "running", "frr": "running"}}',
    60, '[]', '[]', now(), now(), '[]', FALSE, now(), now(), '[]'
FROM made_up;
