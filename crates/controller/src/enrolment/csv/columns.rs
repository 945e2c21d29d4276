//! What each column of a spreadsheet is, by its heading.

use std::collections::{BTreeMap, BTreeSet};

use vsup_model::label::Assignment;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Column {
    Branch,
    ChassisId,
    /// A field of the WAN with this number.
    Wan(u8, WanField),
    Label(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WanField {
    Interface,
    Address,
    Netmask,
    Vlan,
    Gateway,
    Dns,
    SecondDns,
    Proxy,
    PppoeUser,
    PppoePassword,
    Metered,
}

/// How well a heading matches a column, the best first. If two headings match the same column, the
/// better match is used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Exact,
    Usual,
    Possible,
    /// Used only if no other heading names the column.
    Remote,
}

pub struct Columns {
    pub places: BTreeMap<Column, usize>,
    pub heading: Vec<String>,
    /// Whether the `address` column may hold street addresses, and not IP addresses. That is so if
    /// its heading is just `address`, and the sheet has no interface column for the first WAN.
    pub may_be_street: bool,
    /// The positions of the unused columns that might hold a WAN's IP address: all except those
    /// whose headings suggest a LAN, loopback or management address. Empty if an address column
    /// exists.
    pub may_hold_address: Vec<usize>,
}

/// The headings by which NetBox's export of devices is known. Its `Site` is no branch's name, and its
/// addresses are not the WAN's.
const NETBOX: [&str; 6] = ["Name", "Status", "Site", "Role", "Type", "Serial number"];

/// The columns that the operator has named, each with its heading. An empty heading means none.
#[derive(Default)]
pub struct Chosen(Vec<(Column, String)>);

impl Chosen {
    pub fn new(headings: &BTreeMap<String, String>) -> Result<Self, String> {
        let choice = |(field, heading): (&String, &String)| match column(field) {
            Some((column, Fit::Exact | Fit::Possible)) => Ok((column, heading.trim().to_owned())),
            _ => Err(format!(
                "--column: `{field}` is no field; name one such as branch, chassis_id or label_region"
            )),
        };
        headings.iter().map(choice).collect::<Result<_, _>>().map(Self)
    }

    pub fn is_heading(&self, cells: &[String]) -> bool {
        let found = Vec::from_iter(self.identify(cells).map(|((column, _), _)| column));
        let named =
            self.0.iter().filter(|(_, heading)| !heading.is_empty()).map(|(column, _)| column);
        named.chain(&[Column::Branch, Column::ChassisId]).all(|wanted| found.contains(wanted))
    }

    /// What to say of a file in which no row is the heading.
    pub fn advice(&self) -> String {
        let named = self.0.iter().filter(|(_, heading)| !heading.is_empty());
        let named =
            String::from_iter(named.map(|(_, heading)| format!(", and a heading `{heading}`")));
        format!(
            "no row names the columns; branch and chassis_id are needed{named}. `--column branch=HEADING` names one"
        )
    }

    /// Yields what each known heading stands for, and its position.
    fn identify(&self, heading: &[String]) -> impl Iterator<Item = ((Column, Fit), usize)> {
        let is_netbox = is_netbox(heading);
        heading.iter().zip(0..).flat_map(move |(title, at)| {
            let is_named = |(_, wanted): &&(Column, String)| {
                !wanted.is_empty() && wanted.to_lowercase() == title.trim().to_lowercase()
            };
            let named = Vec::from_iter(
                self.0.iter().filter(is_named).map(|(column, _)| (column.clone(), Fit::Exact)),
            );
            let is_open =
                |(column, _): &(Column, Fit)| self.0.iter().all(|(chosen, _)| chosen != column);
            let may_guess =
                !is_netbox || ["name", "serial number"].contains(&&*title.trim().to_lowercase());
            let guess =
                column(title).filter(|(column, _)| may_guess || matches!(column, Column::Label(_)));
            let guess = guess.filter(is_open).filter(|_| named.is_empty());
            named.into_iter().chain(guess).map(move |meaning| (meaning, at))
        })
    }
}

impl Columns {
    /// Identifies the columns from the heading row. Also returns a warning for each unused column.
    pub fn of(heading: Vec<String>, chosen: &Chosen) -> Result<(Self, Vec<String>), String> {
        let titles = || heading.iter().zip(0..).filter(|(title, _)| !title.is_empty());
        let mut known = Vec::from_iter(chosen.identify(&heading));
        known.sort();
        let mut best: BTreeMap<Column, (Fit, usize)> = BTreeMap::new();
        for ((column, fit), at) in known {
            if let Column::Label(name) = &column {
                Assignment::new(name, "")?;
            }
            let (best_fit, first) = *best.entry(column).or_insert((fit, at));
            if best_fit == fit && first != at {
                let first = &heading[first];
                let second = &heading[at];
                return Err(format!(
                    "there are two columns for one thing, `{first}` and `{second}`; keep one, or choose with --column"
                ));
            }
        }
        let used: BTreeSet<_> = best.values().map(|(_, at)| *at).collect();
        let unused = titles().filter(|(_, at)| !used.contains(at));
        let has_address =
            best.keys().any(|column| matches!(column, Column::Wan(_, WanField::Address)));
        let is_address_settled = is_netbox(&heading)
            || chosen
                .0
                .iter()
                .any(|(column, _)| matches!(column, Column::Wan(_, WanField::Address)));
        let is_inner = |title: &str| {
            let title = title.to_lowercase().replace("vlan", "");
            ["lan", "loopback", "management", "mgmt"].iter().any(|word| title.contains(word))
        };
        let may_hold_address = unused
            .clone()
            .filter(|(title, _)| !has_address && !is_address_settled && !is_inner(title))
            .map(|(_, at)| at)
            .collect();
        let warnings =
            unused.map(|(title, _)| format!("the column `{title}` is not used")).collect();
        let may_be_street = !best.contains_key(&Column::Wan(1, WanField::Interface))
            && best
                .get(&Column::Wan(1, WanField::Address))
                .is_some_and(|(fit, _)| *fit == Fit::Possible);
        let places = best.into_iter().map(|(column, (_, at))| (column, at)).collect();
        Ok((Self { places, heading, may_be_street, may_hold_address }, warnings))
    }

    pub fn cell<'a>(&self, cells: &'a [impl AsRef<str>], column: &Column) -> &'a str {
        self.places
            .get(column)
            .and_then(|at| cells.get(*at))
            .map_or("", |cell| cell.as_ref().trim())
    }

    /// Whether another heading row has the same columns as this one, in the same positions.
    pub fn are_those_of(&self, heading: Vec<String>, chosen: &Chosen) -> bool {
        Self::of(heading, chosen).is_ok_and(|(other, _)| other.places == self.places)
    }
}

fn is_netbox(heading: &[String]) -> bool {
    NETBOX
        .iter()
        .all(|wanted| heading.iter().any(|title| title.trim().eq_ignore_ascii_case(wanted)))
}

fn column(title: &str) -> Option<(Column, Fit)> {
    use WanField::*;
    let title = title.to_lowercase();
    let words: Vec<_> =
        title.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    if let ["label", name @ ..] = &words[..] {
        return (!name.is_empty()).then(|| (Column::Label(name.join("_")), Fit::Exact));
    }
    let is_number = title.contains('#');
    let title = words.concat();
    let (is_wan, field) = title.strip_prefix("wan").map_or((false, &*title), |rest| (true, rest));
    let (number, field) = match field.as_bytes() {
        [digit @ b'0'..=b'9', ..] if is_wan => (digit - b'0', &field[1..]),
        _ => (1, field),
    };
    let wan = |field| Some((Column::Wan(number, field), Fit::Exact));
    match (is_wan, field) {
        (false, "branch" | "site" | "store" | "office") if is_number => {
            Some((Column::Branch, Fit::Remote))
        }
        (false, "branchid" | "siteid" | "storeid") => Some((Column::Branch, Fit::Remote)),
        (false, "branch" | "branchname") => Some((Column::Branch, Fit::Exact)),
        (false, "site" | "sitename") => Some((Column::Branch, Fit::Usual)),
        (false, "store" | "storename" | "office" | "officename" | "location" | "locationname")
        | (false, "name" | "hostname" | "devicename" | "appliancename") => {
            Some((Column::Branch, Fit::Possible))
        }
        (false, "chassisid") => Some((Column::ChassisId, Fit::Exact)),
        (false, "chassis") => Some((Column::ChassisId, Fit::Possible)),
        (false, _) if is_serial(field) => Some((Column::ChassisId, Fit::Usual)),
        (_, "interface" | "interfacename") | (true, "port") => wan(Interface),
        (false, "address") => Some((Column::Wan(1, Address), Fit::Possible)),
        (_, "address" | "ip" | "ipaddress" | "staticip") => wan(Address),
        (_, "netmask" | "mask" | "subnet" | "subnetmask" | "prefixlength") | (true, "prefix") => {
            wan(Netmask)
        }
        (_, "vlan" | "vlanid" | "vlantag" | "vlanno" | "vlannumber") => wan(Vlan),
        (_, "gateway" | "defaultgateway" | "gatewayip" | "gw" | "nexthop") => wan(Gateway),
        (_, "dns" | "dnsserver" | "dnsservers" | "dns1" | "primarydns") => wan(Dns),
        (_, "dns2" | "secondarydns") => wan(SecondDns),
        (_, "proxy") => wan(Proxy),
        (_, "pppoeuser" | "pppoeusername" | "pppoelogin" | "pppuser" | "pppusername") => {
            wan(PppoeUser)
        }
        (_, "pppoepassword" | "pppoepass" | "ppppassword") => wan(PppoePassword),
        (_, "metered") => wan(Metered),
        _ => None,
    }
}

pub fn is_serial(title: &str) -> bool {
    let prefixes = ["chassis", "device", "appliance"];
    let rest = prefixes.iter().find_map(|prefix| title.strip_prefix(prefix)).unwrap_or(title);
    matches!(
        rest,
        "serial" | "serialnumber" | "serialno" | "serialnum" | "serialnr" | "sn" | "servicetag"
    )
}
