-- An earlier controller would leave a replaced box its boot key.
UPDATE format SET oldest_reader = 5;

-- The identity and the key of the box's initramfs.
ALTER TABLE branches ADD COLUMN boot_key JSON;
