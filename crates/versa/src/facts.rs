//! Picks out of a Versa configuration's statements the values that a tunnel needs, and discards
//! everything else.

use std::collections::BTreeMap;

use vsup_model::config::snapshot_rules::MAX_ENTRIES;

/// The most values kept for one setting. It is one more than a snapshot may list, so that a setting
/// with too many values is refused instead of silently cut short.
const MAX_VALUES: usize = MAX_ENTRIES + 1;

#[derive(Default)]
pub struct Devices {
    /// The devices in the file, by name. Statements with no `devices device NAME config` prefix
    /// belong to the device with the empty name.
    pub by_name: BTreeMap<String, Device>,
    /// The total number of named entries held, such as devices, profiles and units.
    pub entries: usize,
}

#[derive(Default)]
pub struct Device {
    pub name: Values,
    /// The device's chassis ids, keyed by the name of the organisation (`org`) that sets them.
    pub chassis_ids: BTreeMap<String, Values>,
    /// The vpn-profiles, by org and profile name.
    pub profiles: BTreeMap<(String, String), Profile>,
    /// The logical interfaces, which Versa calls units, keyed by a name such as `vni-0/0.0`.
    pub units: BTreeMap<String, Unit>,
    pub instances: BTreeMap<String, Instance>,
}

#[derive(Default)]
pub struct Profile {
    pub vpn_type: Values,
    pub routing_instance: Values,
    pub local_auth: Auth,
    pub peer_auth: Auth,
    pub local_address: Values,
    pub local_interface: Values,
    pub peer_address: Values,
    pub ike_group: Values,
    pub ike_transform: Values,
    pub esp_group: Values,
    pub esp_transform: Values,
}

#[derive(Default)]
pub struct Auth {
    pub auth_type: Values,
    pub id_type: Values,
    pub id: Values,
    pub key: Values,
}

#[derive(Default)]
pub struct Unit {
    pub vlan: Values,
    /// The unit's static addresses, and the word `dhcp` if it uses DHCP.
    pub addresses: Values,
}

#[derive(Default)]
pub struct Instance {
    pub interfaces: Values,
    pub gateways: Values,
}

/// The distinct values that the configuration gives for one setting. The type does not implement
/// `Debug`, because some values are secret keys.
#[derive(Default)]
pub struct Values(pub Vec<Value>);

pub struct Value {
    pub text: String,
    pub line: usize,
}

/// Whether any value of a statement was kept, and whether the statement's last word was. The reader
/// uses this to tell whether a line that may be cut off matters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Taken {
    Nothing,
    Something,
    LastWord,
}

impl Values {
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|value| value.text.as_str())
    }

    pub fn has(&self, text: &str) -> bool {
        self.texts().any(|other| other == text)
    }

    fn add(&mut self, text: &str, line: usize) {
        if self.0.len() < MAX_VALUES && !self.has(text) {
            self.0.push(Value { text: text.into(), line });
        }
    }
}

/// The words of a statement that are still to be read.
struct Cursor<'a> {
    rest: &'a [&'a str],
    line: usize,
    taken: Taken,
}

impl<'a> Cursor<'a> {
    fn word(&mut self) -> Option<&'a str> {
        self.rest.split_off_first().copied()
    }

    /// Consumes the next value, and returns its words: a single word, or all the words of a
    /// `[ ... ]` list.
    fn value(&mut self) -> &'a [&'a str] {
        if let ["[", items @ ..] = self.rest
            && let Some(end) = items.iter().position(|word| *word == "]")
        {
            self.rest = &items[end + 1..];
            return &items[..end];
        }
        self.rest.split_off(..1).unwrap_or_default()
    }

    fn keep(&mut self, values: &mut Values) {
        for text in self.value() {
            values.add(text, self.line);
            self.taken = if self.rest.is_empty() { Taken::LastWord } else { Taken::Something };
        }
    }

    fn keep_setting(&mut self, wanted: &str, values: &mut Values) {
        while let Some(key) = self.word() {
            if key == wanted {
                self.keep(values);
            } else {
                self.value();
            }
        }
    }
}

impl Devices {
    pub fn take(&mut self, path: &[String], line: usize) -> Taken {
        let words: Vec<&str> = path.iter().map(String::as_str).collect();
        if words.contains(&"inactive:") {
            return Taken::Nothing;
        }
        let (name, words) = match words.as_slice() {
            ["devices", "device", name, "config", rest @ ..] => (*name, rest),
            all => ("", all),
        };
        let mut cursor = Cursor { rest: &[], line, taken: Taken::Nothing };
        let entries = |all: &BTreeMap<String, Device>| all.get(name).map_or(0, Device::entries);
        let before = entries(&self.by_name);
        route(words, || self.by_name.entry(name.into()).or_default(), &mut cursor);
        self.entries += entries(&self.by_name) - before;
        cursor.taken
    }
}

impl Device {
    fn entries(&self) -> usize {
        1 + self.chassis_ids.len() + self.profiles.len() + self.units.len() + self.instances.len()
    }
}

fn route<'a, 'd>(
    words: &'a [&'a str],
    device: impl FnOnce() -> &'d mut Device,
    cursor: &mut Cursor<'a>,
) {
    match words {
        ["system", "identification", rest @ ..] => {
            cursor.rest = rest;
            cursor.keep_setting("name", &mut device().name);
        }
        ["orgs", "org", org, "sd-wan", "site", rest @ ..] => {
            cursor.rest = rest;
            cursor
                .keep_setting("chassis-id", device().chassis_ids.entry((*org).into()).or_default());
        }
        ["orgs", "org-services", org, "ipsec", "vpn-profile", name, rest @ ..] => {
            cursor.rest = rest;
            device().profiles.entry(((*org).into(), (*name).into())).or_default().read(cursor);
        }
        ["interfaces", port, "unit", unit, rest @ ..] if port.starts_with("vni-") => {
            cursor.rest = rest;
            device().units.entry(format!("{port}.{unit}")).or_default().read(cursor);
        }
        [
            "routing-instances",
            name,
            "routing-options",
            "static",
            "route",
            "0.0.0.0/0" | "::/0",
            next_hop @ ..,
        ] => {
            cursor.rest = next_hop;
            cursor.keep(&mut device().instances.entry((*name).into()).or_default().gateways);
        }
        ["routing-instances", name, rest @ ..]
            if matches!(rest, ["interfaces" | "instance-type" | "description", ..]) =>
        {
            cursor.rest = rest;
            let instance = device().instances.entry((*name).into()).or_default();
            cursor.keep_setting("interfaces", &mut instance.interfaces);
        }
        _ => {}
    }
}

impl Profile {
    const SECTIONS: [&str; 6] =
        ["local-auth-info", "peer-auth-info", "local", "peer", "ike", "ipsec"];

    fn read(&mut self, cursor: &mut Cursor) {
        let mut section = "";
        while let Some(key) = cursor.word() {
            match (section, key) {
                _ if Self::SECTIONS.contains(&key) => section = key,
                // Ignore the rest of a `rule` or `remote-auth-client` statement. It holds addresses
                // and keys of its own, which must not be taken for the profile's.
                (_, "rule" | "remote-auth-client") => return,
                (_, "vpn-type") => cursor.keep(&mut self.vpn_type),
                (_, "routing-instance") => cursor.keep(&mut self.routing_instance),
                ("local-auth-info", _) => self.local_auth.read(key, cursor),
                ("peer-auth-info", _) => self.peer_auth.read(key, cursor),
                ("local", "inet" | "inet6") => cursor.keep(&mut self.local_address),
                ("local", "interface-name") => cursor.keep(&mut self.local_interface),
                ("peer", "inet" | "inet6" | "address" | "hostname" | "fqdn") => {
                    cursor.keep(&mut self.peer_address);
                }
                ("ike", "group") => cursor.keep(&mut self.ike_group),
                ("ike", "transform") => cursor.keep(&mut self.ike_transform),
                ("ipsec", "pfs-group") => cursor.keep(&mut self.esp_group),
                ("ipsec", "transform") => cursor.keep(&mut self.esp_transform),
                _ => _ = cursor.value(),
            }
        }
    }
}

impl Auth {
    fn read(&mut self, key: &str, cursor: &mut Cursor) {
        match key {
            "auth-type" => cursor.keep(&mut self.auth_type),
            "id-type" => cursor.keep(&mut self.id_type),
            "id-string" => cursor.keep(&mut self.id),
            "key" => {
                cursor.keep(&mut self.key);
                // An unquoted key that has spaces would be read as only its first word. So unless
                // the next word looks like a comment or another setting, keep it as a second value,
                // which makes the import refuse the key.
                let may_follow =
                    |word: &str| word.starts_with(['#', '/']) || Profile::SECTIONS.contains(&word);
                match cursor.rest {
                    [next, ..] if may_follow(next) => {}
                    [setting, _, ..] if setting.contains('-') => {}
                    _ => cursor.keep(&mut self.key),
                }
            }
            _ => _ = cursor.value(),
        }
    }
}

impl Unit {
    fn read(&mut self, cursor: &mut Cursor) {
        while let Some(key) = cursor.word() {
            match key {
                "family" | "inet" | "inet6" => {}
                "vlan-id" => cursor.keep(&mut self.vlan),
                "address" => cursor.keep(&mut self.addresses),
                "dhcp" if cursor.rest.first() != Some(&"false") => {
                    return self.addresses.add("dhcp", cursor.line);
                }
                "description" | "enable" | "mtu" => _ = cursor.value(),
                _ => return,
            }
        }
    }
}
